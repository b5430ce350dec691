"""The kinds of source, and how their images are found. Each kind has a subclass of `shard.Shard`."""
