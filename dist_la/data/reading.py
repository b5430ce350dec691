"""The settings that say how to read a source."""

from typing import Annotated

from pydantic import PositiveFloat, PositiveInt

from dist_la.config import IfNotStored, Location, Settings


class ReadingSettings(Settings):
    """Every section of settings that names a source has these, and hands itself to `open_index`."""

    member: str | None = None
    """Which image to use where a sample in a tar shard has several: the end of its name (`left.jpg`), or `all`."""
    label_field: str | None = None
    """Where a sample in a tar shard has its label: a field of its .json (`meta.class`), or a file (`fine.cls`)."""
    image_column: str | None = None
    """The column of a Parquet file that holds the images, if it has several."""
    label_column: str | None = None
    """The column of a list or a Parquet file that holds the labels, if it has several."""
    trust_labels: bool = False
    """Accept class names that look like mistakes, such as `train` beside `val`, or `River` beside `river`."""
    cache_dir: Location | None = None
    """A folder on each node's own disk in which to keep remote data, so that it is fetched only once."""
    cache_gb: PositiveFloat = 100
    """The most gigabytes that `cache_dir` may hold."""
    block_size: Annotated[PositiveInt | None, IfNotStored(32)] = None
    """Neighbouring images of a tar or zip file that are read together. By default 32 on a disk, and more remotely."""
    open_blocks: Annotated[PositiveInt | None, IfNotStored(16)] = None
    """Blocks that each loader process reads in turn, to mix them. By default 16 on a disk, and fewer remotely."""
