"""The images that the `classifier` commands are given."""

import logging
from dataclasses import dataclass

import numpy as np

from dist_la.config.classifier import UseSettings
from dist_la.data.digests import NO_DIGEST, digest_of
from dist_la.data.labels.class_names import some
from dist_la.encoders.extractor import Extractor
from dist_la.errors import UsageError
from dist_la.features import of_images
from dist_la.runtime.watchdog import enter_phase
from dist_la.runtime.world import World
from dist_la.stored.classifier import StoredClassifier
from dist_la.stored.examples import Batch
from dist_la.stored.feature_folder import StoredFeatures
from dist_la.stored.given_data import Data, features_of

log = logging.getLogger(__name__)


def embed(
    classifier: StoredClassifier, data: Data, settings: UseSettings, world: World, labelled_only: bool
) -> of_images.Features:
    """The features of `data`, from the classifier's own encoder."""
    extractor = Extractor(classifier.encoder, world, settings.data, settings.precision, settings.batch_size)
    if classifier.preparing is None and not isinstance(data, StoredFeatures):
        extractor.settle_range(data, unmeasured=True)
    found = features_of(extractor, data, classifier.layer, labelled_only)
    enter_phase("classifying", unbounded=True)
    return found


@dataclass(frozen=True)
class Distinct:
    """Labelled images, with each one's copies left out."""

    batch: Batch  # in the order of the digests
    copies: int  # images that repeat another and its label
    contradicted: int  # images whose copies have other labels, of which none is kept

    @classmethod
    def of(cls, found: of_images.Features, classifier: StoredClassifier, label: str | None = None) -> "Distinct":
        """`label` is the class of all the images, in place of their own."""
        if not len(found):
            raise UsageError(f"no labelled image of {found.source} can be read")
        labels, digests = np.full(len(found), label) if label else found.class_names(), found.digests.copy()
        for row in np.flatnonzero(digests == NO_DIGEST):  # stored features of format 1 do not know their files
            digests[row] = digest_of(found.vectors[row].tobytes())
        _, first, image = np.unique(digests, return_index=True, return_inverse=True)
        contradicted = np.isin(image, image[labels != labels[first][image]])
        if contradicted.any():
            rows = np.flatnonzero(contradicted)[np.argsort(image[contradicted], kind="stable")]
            named = some([f"{found.keys[row]} ({labels[row]})" for row in rows[:9]])
            if contradicted.all():
                raise UsageError(f"every image of {found.source} has a copy with another label: {named}")
            log.warning("leaving out %d images whose copies have other labels: %s", len(rows), named)
        kept = first[~contradicted[first]]
        batch = Batch(digests, np.array(found.keys, object), labels, classifier.prepared(found.vectors))
        return cls(batch.select(kept), int((~contradicted).sum()) - len(kept), int(contradicted.sum()))

    def remarks(self) -> list[str]:
        return [f"Copies count once, which leaves out {self.copies:,} of the images."] if self.copies else []


def require_all_classes(data: Data, batch: Batch) -> None:
    """Refuse to go on without a class that the user has named."""
    if lost := sorted(set(data.classes) - set(batch.labels.tolist())):
        raise UsageError(f"no image can be read of {some(lost)}, or each has a copy with another label")
