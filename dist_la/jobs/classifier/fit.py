"""`dist-la classifier fit`: make a classifier's folder from labelled images."""

from pathlib import Path

import torch

from dist_la.classifiers.estimators import build_estimator
from dist_la.config.classifier import FitSettings
from dist_la.data.labels.matching import require_labels
from dist_la.encoders.extractor import Extractor
from dist_la.encoders.saved import SavedEncoder
from dist_la.errors import UsageError
from dist_la.jobs.classifier.inputs import Distinct, require_all_classes
from dist_la.jobs.classifier.learning import Outcome, changing, holdings, refitted
from dist_la.models.backbone import POOLED
from dist_la.runtime.context import Context
from dist_la.runtime.watchdog import enter_phase
from dist_la.storage import outputs
from dist_la.stored.classifier import ABOUT, ENCODER, STATE, Preparing, StoredClassifier
from dist_la.stored.examples import KnownExamples
from dist_la.stored.feature_folder import StoredFeatures
from dist_la.stored.given_data import Data, encoder_for, features_of, open_data

COMMAND = "classifier fit"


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
    estimator = build_estimator(settings.estimator, settings.method, context.world.device, settings.seed)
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
