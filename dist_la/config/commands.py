"""The settings of the commands that have only a few."""

from pathlib import Path
from typing import Literal

from pydantic import Field, NonNegativeInt

from dist_la.config import JobSettings, Location, Many, Settings
from dist_la.config.data import LoaderSettings, MovedData, SourceSettings
from dist_la.config.images import EncoderJobSettings, ImageChanges
from dist_la.config.locations import Source
from dist_la.config.model import Layer


class PackSettings(LoaderSettings):
    source: Source
    """The images to pack: a folder, a list, shards, Parquet files or a URL."""
    out: Location
    """The folder for the shards."""
    shard_size: int = Field(1250, ge=1, le=1_000_000)
    """Images per shard."""
    max_side: int | None = Field(None, ge=8)
    """Shrink images whose longer side exceeds this. All others keep their own bytes."""
    quality: int = Field(95, ge=1, le=100)
    """The JPEG quality of shrunk images."""
    seed: int = Field(0, ge=0, lt=2**31)
    """The seed of the order in which the images are shuffled."""
    workers: int | None = Field(None, ge=0, le=256)
    """Processes that write shards; by default one per core."""


class EmbedSettings(EncoderJobSettings):
    out: Location
    """The folder for the features. Repeating the command brings it up to date with the images."""
    layer: Layer = "pooled"
    data: SourceSettings


class ExportSettings(Settings):
    encoder: str
    """Any encoder that `embed` takes, such as a run folder. With format=onnx, also a classifier or a learner."""
    image: ImageChanges
    out: Location
    """The file to write, ending in .onnx for that format and otherwise in .safetensors."""
    format: Literal["dist_la", "torchvision", "timm", "onnx"] = "dist_la"
    """`dist_la` holds the whole encoder. `torchvision` and `timm` hold the backbone under that library's names.
    `onnx` is a model that takes pictures of any size, and runs without Python."""
    precision: Literal["fp32", "int8"] = "fp32"
    """With format=onnx, int8 gives a transformer 8-bit weights: a third of the size, and quicker on a CPU."""


class ReportSettings(JobSettings):
    run: tuple[Location, ...]
    """Folders of `train`, `online`, evaluations or classifiers."""
    out: Location | None = None
    """The page, or a folder for report.html; by default the first of the given folders. The figures go beside it."""
    classes: Many[str] = Field((), max_length=8)
    """The classes to show on the maps, up to eight; by default five."""
    images: NonNegativeInt = 1000
    """The most labelled images on which a run is tested before and after its training, and as many again to learn
    from. 0 skips that test."""
    data: MovedData


class DemoSettings(Settings):
    out: Location = Path("runs/demo")
    """The folder for the shards, the runs and the report."""


class SubmitSettings(Settings):
    profile: str
    """A YAML file that says where the job runs and what it asks for. The folder launch/ has examples."""
    job: tuple[str, ...]
    """Any other command, as it would follow `dist-la`."""


class StatusSettings(Settings):
    run: Location
    """A run folder, or the `out` of any other submitted job."""
