"""`dist-la classifier fit`: make a classifier's folder from labelled images."""

from pathlib import Path

import torch

from dist_la.classifiers.settings import EstimatorSettings, Method
from dist_la.config import Location
from dist_la.data.labels import require_labels
from dist_la.encoders.extractor import EncoderJobSettings, Extractor, SourceSettings
from dist_la.encoders.features import Data, encoder_for, features_of, open_data
from dist_la.encoders.known_examples import KnownExamples
from dist_la.encoders.saved import SavedEncoder
from dist_la.encoders.stored_classifier import ABOUT, ENCODER, STATE, Preparing, StoredClassifier
from dist_la.encoders.stored_features import StoredFeatures
from dist_la.errors import UsageError
from dist_la.jobs.classifier.inputs import Distinct, require_all_classes
from dist_la.jobs.classifier.learning import Folds, Outcome, changing, holdings, refitted
from dist_la.models.backbone import POOLED
from dist_la.runtime.context import Context
from dist_la.runtime.watchdog import enter_phase
from dist_la.storage import outputs

COMMAND = "classifier fit"


class FitSettings(EncoderJobSettings):
    out: Location
    """The classifier's folder, which gets its own copy of the encoder."""
    method: Method = "ncmml"
    """How to classify: ncmml (class means in a learned metric), ncm (plain class means), ncmc (several centroids
    a class) or lmnn (a vote of the nearest examples)."""
    layer: str | None = None
    """Use only this layer's features: pooled, backbone, embedding, or a feature map (conv1, ...), which is averaged.
    By default the pooled features together with the trained embedding, or the layer that `embed` stored."""
    folds: Folds = 5
    """How many parts the cross-validation tests in turn. 0 skips it."""
    data: SourceSettings
    estimator: EstimatorSettings


def check(settings: FitSettings, context: Context) -> tuple[SavedEncoder, Data, str]:
    _check_folder(settings)
    data = open_data(settings.data.source, context.world, settings.data)
    if not data.classes:
        require_labels(data)
    layer = settings.layer or (data.layer if isinstance(data, StoredFeatures) else POOLED)
    encoder, _ = encoder_for(settings, [data], context.world)
    encoder.check_layers([layer])
    return encoder, data, layer


def run(settings: FitSettings, context: Context) -> Outcome:
    (encoder, data, layer), out = check(settings, context), settings.out
    extractor = Extractor(encoder, context.world, settings.data, settings.precision, settings.batch_size)
    found = features_of(extractor, data, layer, labelled_only=True)
    enter_phase("fitting the classifier", unbounded=True)
    estimator = settings.estimator.build(settings.method, context.world.device, settings.seed)
    preparing = Preparing.suiting(encoder, layer, found.vectors, layer_was_named=settings.layer is not None)
    classifier = StoredClassifier(out, encoder, layer, preparing, estimator, KnownExamples.none(out))
    given = Distinct.of(found, classifier)
    require_all_classes(data, given.batch)
    with changing(out):
        _check_folder(settings)
        examples = classifier.examples.extended(given.batch)
        _refuse_to_forget(out, examples)
        classifier, checked = refitted(classifier, examples, settings.folds, settings.seed)
        with outputs.writing(out / ENCODER, COMMAND) as path:
            encoder.save(path)
        classifier.save(checked, COMMAND)
    return Outcome(out, " ".join([*given.remarks(), holdings(classifier)]), checked)


def _refuse_to_forget(out: Path, examples: KnownExamples) -> None:
    """The images of an earlier fit may be gone by now, so a new fit replaces it only if it has them all."""
    earlier = StoredClassifier.open(out, torch.device("cpu")).examples if StoredClassifier.lies_in(out) else None
    if earlier and len(lost := earlier.keys[examples.find(earlier.digests) < 0]):
        raise UsageError(
            f"{out} already holds a classifier, with {len(lost)} examples that this fit lacks, such as {lost[0]}. "
            "Use `classifier add`, delete the folder, or choose another `out`"
        )


def _check_folder(settings: FitSettings) -> None:
    try:
        outputs.require_free(settings.out, [STATE, ABOUT, ENCODER], COMMAND)
    except UsageError:
        if not StoredClassifier.lies_in(settings.out):
            raise
        raise UsageError(
            f"{settings.out} already holds a classifier, which may know more than a new fit would. "
            "Use `classifier add`, delete the folder, or choose another `out`"
        ) from None
