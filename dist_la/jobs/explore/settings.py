"""What `neighbours` and `clusters` share."""

from dist_la.config import JobSettings, Location
from dist_la.encoders.stored_run import MovedData


class RunSettings(JobSettings):
    run: Location
    """A run folder of `train`, or one of its checkpoints."""
    data: MovedData
