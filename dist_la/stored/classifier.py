"""A classifier's folder: an encoder, an estimator of its features, and the examples that it was given.

classifier.json           marks the folder, and has the latest cross-validation
encoder.safetensors       an export
classifier.safetensors    the estimator and the list of examples. Renaming it into place commits a change.
examples-*.npy            the examples' features
evaluation.json           the latest result of `classifier eval`
estimator.safetensors     in a folder of format 1, the estimator as it was stored. It is never changed.
"""

import os
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from dist_la.classifiers.preparation import Preparation, Prepared, wants_root
from dist_la.classifiers.rows import LazyRows
from dist_la.config.classifier import MIN_PROBABILITY
from dist_la.data.sources.scan import fingerprint_of
from dist_la.encoders.encoder import Encoder
from dist_la.encoders.loading import open_encoder
from dist_la.encoders.saved import SavedEncoder
from dist_la.errors import UsageError
from dist_la.models.backbone import POOLED
from dist_la.models.whitening import FeatureWhitening
from dist_la.runtime.importing import importing
from dist_la.runtime.world import World
from dist_la.storage import files, outputs
from dist_la.stored.examples import KnownExamples

if TYPE_CHECKING:
    from dist_la.classifiers.estimators import MeanClassifier

ABOUT, ENCODER, STATE = "classifier.json", "encoder.safetensors", "classifier.safetensors"
EVALUATION, FORMAT_1_ESTIMATOR = "evaluation.json", "estimator.safetensors"


class Judgement(NamedTuple):
    probabilities: np.ndarray  # [n, C] in the order of the classes
    distance: np.ndarray  # [n] to the nearest class, where 1 is typical of that class's images
    unsure: np.ndarray  # [n] whether no class is probable enough
    unfamiliar: np.ndarray  # [n] whether the distance is greater than that of about 99% of the classes' images


class Preparing(NamedTuple):
    """How a layer's features become the estimator's. See `Preparation`."""

    root: bool
    head: bool
    embedding_width: int

    @classmethod
    def suiting(
        cls, encoder: SavedEncoder, layer: str, vectors: np.ndarray, layer_was_named: bool = False
    ) -> "Preparing":
        """For that `layer`'s features `vectors` [N, D]. A layer that the user has named is taken alone."""
        with_embedding = layer == POOLED and encoder.model.head != "none" and not layer_was_named
        needs_head = with_embedding and encoder.model.features == "backbone"  # all other kinds begin with the embedding
        return cls(wants_root(vectors), needs_head, encoder.model.dim * with_embedding)

    def module(self, encoder: SavedEncoder) -> nn.Module:
        return Preparation(self.root, _HeadOfPooled(encoder.network) if self.head else None, self.embedding_width)


@dataclass(frozen=True)
class StoredClassifier:
    folder: Path
    encoder: SavedEncoder
    layer: str
    preparing: Preparing | None  # None in a folder that began in format 1, which takes the features as they are
    estimator: "MeanClassifier"
    examples: KnownExamples
    changes: int = 0  # examples added, corrected or removed since the last whole fit
    inherited: tuple[str, ...] = ()  # classes that hold examples of format 1, which are not among `examples`

    @staticmethod
    def lies_in(folder: str | Path) -> bool:
        return os.path.isfile(Path(folder).expanduser() / ABOUT)  # noqa: PTH113 (pathlib raises on a long URL)

    @classmethod
    def require(cls, folder: Path) -> None:
        if not cls.lies_in(folder):
            raise UsageError(f"{folder} is not a classifier. Make one with `dist-la classifier fit`")

    @classmethod
    def open(cls, folder: str | Path, device: torch.device | str = "cpu") -> "StoredClassifier":
        cls.require(folder := Path(folder).expanduser().absolute())
        with importing():
            from dist_la.classifiers import storage  # which loads scikit-learn
        about = files.read_json(folder / ABOUT)
        encoder, _ = open_encoder(folder / ENCODER, {}, World(device=torch.device(device)))
        if about["format"] == 1 and not (folder / STATE).exists():
            estimator = storage.load_estimator(folder / FORMAT_1_ESTIMATOR, device)
            classes = tuple(estimator.classes_.tolist())
            return cls(folder, encoder, about["layer"], None, estimator, KnownExamples.none(folder), 0, classes)
        tensors, state = files.read_tensors(folder / STATE)
        estimator = storage.from_tensors(tensors, state, folder / STATE, device)
        try:
            if state["weights"] != encoder.fingerprint():
                raise UsageError(f"{folder / ENCODER} is not the encoder that was fitted. Run `classifier fit` again")
            preparing = Preparing(**state["preparing"]) if state["preparing"] else None
            examples = KnownExamples.from_tensors(folder, tensors, estimator.classes_, state["parts"])
            inherited = tuple(state["inherited"])
            return cls(folder, encoder, state["layer"], preparing, estimator, examples, state["changes"], inherited)
        except (KeyError, IndexError, TypeError, UnicodeDecodeError) as error:
            raise UsageError(f"{folder / STATE} is damaged: {error!r}") from None

    def save(self, cross_validation: Mapping[str, Any] | None, command: str | None = None) -> None:
        """Write all but the encoder. With a `command`, that command alone may replace these files while unchanged."""
        from dist_la.classifiers import storage

        tensors, about = storage.as_tensors(self.estimator)
        about |= {
            "weights": self.encoder.fingerprint(),
            "layer": self.layer,
            "preparing": self.preparing._asdict() if self.preparing else None,
            "parts": self.examples.parts,
            "changes": self.changes,
            "inherited": self.inherited,
        }
        state, summary = self.folder / STATE, self.folder / ABOUT
        with outputs.writing(state, command) if command else nullcontext(state) as path:
            files.write_tensors(path, tensors | self.examples.as_tensors(self.estimator.classes_), **about)
        with outputs.writing(summary, command) if command else nullcontext(summary) as path:
            files.write_json(path, {"layer": self.layer, "cross_validation": cross_validation})

    @property
    def classes(self) -> list[str]:
        names: list[str] = self.estimator.classes_.tolist()
        return names

    @property
    def device(self) -> torch.device:
        return self.encoder.device

    @property
    def fingerprint(self) -> str:
        """Changes whenever the predictions may."""
        return fingerprint_of([self.classes, self.layer], self.estimator.means_, self.estimator.components_)

    @property
    def cross_validation(self) -> dict[str, Any] | None:
        """That of the latest `fit` or `add`, as `classifiers.scores.score` gives it. Format 1 has no intervals."""
        return files.read_json(self.folder / ABOUT).get("cross_validation")

    @property
    def evaluation(self) -> dict[str, Any] | None:
        """The latest result of `classifier eval`, unless the classifier has changed since."""
        found = files.read_json(self.folder / EVALUATION) if (self.folder / EVALUATION).exists() else {}
        return found if found.get("classifier") == self.fingerprint else None

    @cached_property
    def preparation(self) -> nn.Module:
        return self.preparing.module(self.encoder) if self.preparing else nn.Identity()

    def prepared(self, vectors: np.ndarray) -> LazyRows:
        """What the estimator takes, from the `layer`'s features [N, D]. Rows are computed as they are read."""
        return LazyRows.of(Prepared(vectors, self.preparation, self.device))

    def judge(self, vectors: np.ndarray, min_probability: float = MIN_PROBABILITY) -> Judgement:
        """From the `layer`'s features [n, D]. Give many in pieces, since the result holds n × C numbers."""
        x = self.prepared(vectors).read()
        probabilities, distance = self.estimator.predict_proba(x), self.estimator.nearest_mean_distance(x)
        return Judgement(
            probabilities, distance, probabilities.max(1) < min_probability, distance > self.estimator.reach_
        )

    def as_module(self) -> nn.Module:
        """A torch module from the `layer`'s features [B, D] to the probabilities [B, C]."""
        return nn.Sequential(self.preparation, self.estimator.as_module()).eval()


class _HeadOfPooled(nn.Module):
    """The head's output from the pooled features, so that those are all that is computed, cached and stored."""

    def __init__(self, encoder: Encoder) -> None:
        super().__init__()
        self.head, self.is_whitened = encoder.head, isinstance(encoder.whitening, FeatureWhitening)
        if isinstance(encoder.whitening, FeatureWhitening):  # the head was trained on the features before that
            self.centre = nn.Buffer(encoder.whitening.centre)
            self.inverse = nn.Buffer(encoder.whitening.matrix.double().inverse().float())

    def forward(self, pooled: Tensor) -> Tensor:
        output: Tensor = self.head(pooled @ self.inverse + self.centre if self.is_whitened else pooled)
        return output
