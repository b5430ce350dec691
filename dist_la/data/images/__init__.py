"""From a file's bytes to pixels, crops and augmented views."""
