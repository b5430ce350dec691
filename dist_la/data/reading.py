"""The settings that say how to read a source."""

from dist_la.config import Settings


class ReadingSettings(Settings):
    """Every section of settings that names a source has these, and hands itself to `open_index`."""
