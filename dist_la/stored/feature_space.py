"""What `suggest`, `neighbours`, `clusters` and `duplicates` start from: an encoder, one of its layers, and images."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dist_la.config import read_yaml
from dist_la.config.data import LoaderSettings
from dist_la.config.explore import FeatureSpaceSettings, GivenOrTrainingData
from dist_la.config.locations import from_storage
from dist_la.config.model import EMBEDDING
from dist_la.encoders.extractor import Extractor
from dist_la.encoders.loading import locate
from dist_la.encoders.saved import SavedEncoder
from dist_la.errors import UsageError
from dist_la.features.of_images import Features
from dist_la.models.backbone import POOLED
from dist_la.runtime.world import World
from dist_la.storage.run_folder import RunFolder
from dist_la.stored.classifier import StoredClassifier
from dist_la.stored.feature_folder import StoredFeatures
from dist_la.stored.given_data import Data, encoder_for, features_of, open_data
from dist_la.stored.run import StoredRun, reading_of_run


@dataclass(frozen=True)
class FeatureSpace:
    """An encoder and one of its layers, whose features say how alike two images are."""

    encoder: SavedEncoder
    extractor: Extractor  # which runs `encoder`
    layer: str
    classifier: StoredClassifier | None

    @classmethod
    def open(
        cls,
        settings: FeatureSpaceSettings,
        loader: LoaderSettings,
        sets: Sequence[Data],
        world: World,
        layer: str = POOLED,
    ) -> "FeatureSpace":
        """Load the encoder as the stored features among `sets` need it. `layer` holds if nothing else names one."""
        stored = [data for data in sets if isinstance(data, StoredFeatures)]
        if classifier := _open_classifier(settings.encoder, world):
            if settings.image.model_dump(exclude_none=True) or settings.layer:
                raise UsageError("a classifier has its own layer and preprocessing, so leave out `layer` and `image`")
            encoder, layer = classifier.encoder, classifier.layer
        else:
            encoder, _ = encoder_for(settings, sets, world)
            usual = POOLED if encoder.model.head == "none" else layer
            layer = settings.layer or (stored[0].layer if stored else usual)
        encoder.check_layers([layer])
        for data in stored:
            data.check(encoder, layer)
        extractor = Extractor(encoder, world, loader, settings.precision, settings.batch_size)
        return cls(encoder, extractor, layer, classifier)

    def features(self, data: Data, ids: np.ndarray | None = None) -> Features:
        if self.classifier and self.classifier.preparing is None and not isinstance(data, StoredFeatures):
            self.extractor.settle_range(data, unmeasured=True)  # as this classifier of format 1 was fitted
        return features_of(self.extractor, data, self.layer, ids=ids)


def open_given_or_training(
    settings: FeatureSpaceSettings, given: GivenOrTrainingData, world: World
) -> tuple[FeatureSpace, Data, StoredRun | None]:
    """The space and the images. The run is returned too if the rows of its bank can stand for their features."""
    if given.source:
        data = open_data(given.source, world, given)
        return FeatureSpace.open(settings, given, [data], world), data, None
    origin = None if _open_classifier(settings.encoder, world) else locate(settings.encoder)
    run = StoredRun(origin.checkpoint, given, world) if origin and origin.checkpoint else None
    if run and run.has_bank:
        data = run.train
    elif origin and origin.run:
        stored, run = read_yaml(origin.run.config)["data"], None
        reading = given.model_copy(update=reading_of_run(stored).model_dump(exclude_defaults=True))
        data = open_data(given.train or from_storage(stored["train"], "data.train"), world, reading)
    else:
        raise UsageError(f"{settings.encoder} is not a run, so it has no training images. Name some: data=FOLDER")
    # Training has accepted these images, and those that have gone since are named and left out.
    space = FeatureSpace.open(settings, given.model_copy(update={"max_unreadable": 1}), [data], world, EMBEDDING)
    return space, data, run if space.layer == EMBEDDING and not settings.image.model_dump(exclude_none=True) else None


def _open_classifier(name: str, world: World) -> StoredClassifier | None:
    is_classifier = StoredClassifier.lies_in(name) and not RunFolder(Path(name).expanduser()).record.exists()
    return StoredClassifier.open(name, world.device) if is_classifier else None
