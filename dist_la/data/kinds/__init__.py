"""The kinds of source. Each is one module with a subclass of `shard.Shard`, which lists its samples and reads them."""
