"""The settings of `suggest`, `neighbours`, `clusters` and `duplicates`."""

import unicodedata
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, PositiveInt, model_validator

from dist_la.config import Location, Many
from dist_la.config.data import LoaderSettings, SourceSettings
from dist_la.config.images import EncoderJobSettings
from dist_la.config.locations import Source


class FeatureSpaceSettings(EncoderJobSettings):
    encoder: str
    """Any encoder (a run folder, a checkpoint, an export, timm:<name>), or a classifier's folder."""
    layer: str | None = None
    """The layer whose features are compared. By default the one that a classifier or `embed`'s folder was made with,
    `embedding` when `data` is left out, and otherwise `pooled`."""


class GivenOrTrainingData(LoaderSettings):
    train: Source | None = None
    """The run's training images, if they have moved or their source holds a secret."""
    source: Source | None = None
    """The images, or the folder in which `embed` has stored their features; by default the run's training images.
    `data=` is short for this setting."""


class SuggestSettings(FeatureSpaceSettings):
    sees_whole_images = True
    out: Location
    """The folder for this round: label.html to label on, and labels.csv with the images' keys."""
    purpose: Literal["learn", "test", "mistakes", "find"] = "learn"
    """`learn`: the images that teach most. `test`: a fair random sample. `mistakes`: those whose labels in `data` are
    likeliest to be wrong. `find`: those most like the class `label`. The last two need a classifier."""
    label: Annotated[str, AfterValidator(lambda name: unicodedata.normalize("NFC", name.strip()))] | None = None
    """The class that purpose=find looks for."""
    count: int = Field(30, ge=1, le=2000)
    """How many images to suggest. Two or three for each class that you expect make a good first round. For
    purpose=test the default is 200."""
    data: SourceSettings
    exclude: Many[Location] = ()
    """Earlier rounds' folders, or lists of labels. None of their images is suggested again, not even a skipped one.
    The images that a classifier has learned from are left out anyway, and so are those of a test."""
    ignore_labels: bool | None = None
    """Whether the labels that `data` has are mere folder names, such as 2019/ and 2020/, so that any image may be
    suggested. By default they are if every image has one and they do not come from a list."""
    pictures: Source | None = None
    """Where the images lie, if `data` is the folder of `embed` and they have moved since."""

    @model_validator(mode="before")
    @classmethod
    def _a_test_is_larger(cls, given: Any) -> Any:
        return {"count": 200} | given if isinstance(given, dict) and given.get("purpose") == "test" else given

    @model_validator(mode="after")
    def _settings_suit_the_purpose(self) -> Self:
        if bool(self.label) != (self.purpose == "find"):
            raise ValueError("purpose=find and label=CLASS go together")
        if self.ignore_labels is not None and self.purpose == "mistakes":
            raise ValueError("purpose=mistakes checks the labels of `data`, so leave out ignore_labels")
        return self


class NeighbourSettings(FeatureSpaceSettings):
    query: tuple[Location, ...] = Field(min_length=1)
    """The image files to find neighbours for."""
    top: int = Field(10, ge=1, le=10_000)
    """How many neighbours to list for each of the given image files."""
    out: Location | None = None
    """A CSV file to write the neighbours to. They are printed in any case."""
    data: GivenOrTrainingData


class ClusterSettings(FeatureSpaceSettings):
    out: Location | None = None
    """The CSV file to write; by default clusters.csv in the run folder, or in the working folder if there is no run."""
    num_clusters: PositiveInt | None = None
    """How many groups to make. By default a run's training images keep the run's latest clusters, and other images
    get as many as the square root of their number."""
    data: GivenOrTrainingData


class DuplicateSettings(FeatureSpaceSettings):
    sees_whole_images = True
    data: SourceSettings
    against: Source | None = None
    """Other images, or their features, in which to look for copies of `data`. By default it looks within `data`."""
    out: Location | None = None
    """The CSV file to write. A page that shows each group of copies goes beside it, with the suffix .html."""
    min_cosine: float | None = Field(None, ge=-1, le=1)
    """List the pairs whose features have at least this cosine, without comparing pixels. That also finds crops and
    similar shots, so it is no list of files to delete.
    By default only copies are listed: the same picture, maybe resized or compressed again."""
