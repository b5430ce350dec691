"""What the classification protocols start from: an encoder, and two labelled sets whose classes match."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

import numpy as np
import torch

from dist_la.config import read_yaml
from dist_la.data.cursor import StreamSettings
from dist_la.data.index import Index, open_index
from dist_la.data.labels import match_labels
from dist_la.data.locations import Source, for_storage, from_storage
from dist_la.encoders.extractor import Extractor
from dist_la.encoders.knn import Points
from dist_la.encoders.loading import Origin, load_shared, locate
from dist_la.encoders.stored_features import StoredFeatures
from dist_la.errors import UsageError
from dist_la.jobs.evaluate.results import EvalSettings, Subject, run_of
from dist_la.runtime.world import World

Data = Index | StoredFeatures


class LabelledData(StreamSettings):
    train: Source | None = None
    """Labelled images, or their features from `embed`; by default the run's data.gallery or data.train."""
    val: Source | None = None
    """Likewise; by default the run's data.val."""


class LabelledSettings(EvalSettings):
    data: LabelledData

    def protocol(self) -> dict[str, Any]:
        return {name: value for name, value in super().protocol().items() if name not in ("data", "batch_size")}


@dataclass(frozen=True)
class Task:
    subject: Subject
    extractor: Extractor
    train: Data
    val: Data
    val_labels: np.ndarray  # as positions in the training set's classes

    @classmethod
    def open(cls, settings: LabelledSettings, layers: Sequence[str], world: World) -> "Task":
        """Check all that can be checked before the long work. Every rank calls this."""
        origin = locate(settings.encoder)
        run_of(settings, origin)
        sources, data_name = choose_sources(settings.data, origin)
        train, val = (open_data(source, world, settings.data) for source in sources)
        val_labels = match_labels(train, val)

        stored = [data for data in (train, val) if isinstance(data, StoredFeatures)]
        image = (stored[0].about["image"] if stored else {}) | settings.image.model_dump(exclude_none=True)
        encoder, origin = load_shared(settings.encoder, image, world)
        encoder.check_layers(layers)
        for data in stored:
            for layer in layers:
                data.check(encoder, layer)
        about = {
            name: {"source": for_storage(data.source), "fingerprint": data.fingerprint, "images": len(data)}
            for name, data in (("train", train), ("val", val))
        }
        extractor = Extractor(encoder, world, settings.data, settings.precision, settings.batch_size)
        return cls(Subject(encoder, origin, about, data_name), extractor, train, val, val_labels)

    @property
    def num_classes(self) -> int:
        return len(self.train.classes)

    def train_points(self, layers: Sequence[str]) -> dict[str, Points]:
        """This rank's share of each layer's features. Every rank calls this."""
        return self._points(self.train, self.train.labels, layers)

    def val_points(self, layers: Sequence[str]) -> dict[str, Points]:
        return self._points(self.val, self.val_labels, layers)

    def _points(self, data: Data, labels: np.ndarray, layers: Sequence[str]) -> dict[str, Points]:
        world = self.extractor.world
        if isinstance(data, Index):
            ids, vectors = self.extractor.extract(data, layers)
        else:
            start, stop = (len(data) * rank // world.size for rank in (world.rank, world.rank + 1))
            ids = torch.arange(start, stop, device=world.device)
            vectors = dict.fromkeys(
                layers, torch.tensor(data.vectors[start:stop], dtype=torch.float32).to(world.device)
            )
        if world.any(not all(each.sum().isfinite() for each in vectors.values())):
            raise UsageError(f"the features of {data.source} hold NaN or infinity")
        own_labels = torch.from_numpy(labels[ids.cpu().numpy()]).to(ids)
        return {layer: Points(each, own_labels, ids) for layer, each in vectors.items()}


def open_data(source: str, world: World, reading: LabelledData) -> Data:
    return StoredFeatures.open(source) if StoredFeatures.lie_in(source) else open_index(source, world, reading)


def choose_sources(given: LabelledData, origin: Origin) -> tuple[list[str], str | None]:
    """The training and validation sources, and a name for them unless they are the run's own."""
    stored = read_yaml(origin.run.config).get("data", {}) if origin.run else {}
    defaults = {"train": stored.get("gallery") or stored.get("train"), "val": stored.get("val")}
    sources, name = [], None
    for key, default in defaults.items():
        if source := getattr(given, key):
            if default and for_storage(source) != default:
                name = "-".join(PurePosixPath(for_storage(source)).parts[-2:])[-40:]
        elif default:
            source = from_storage(str(default), f"data.{key}")
        else:
            raise UsageError(f"this evaluation needs labelled images: add data.{key}=...")
        sources.append(source)
    return sources, name
