"""Get the bytes of a file, whether it lies on a disk, on a server or in a store, or comes from a command."""
