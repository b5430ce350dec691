"""The sharded memory bank, its neighbour search and its clustering."""
