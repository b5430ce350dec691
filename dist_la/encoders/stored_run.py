"""A run as it lies on the disk: its weights, its bank, and the images that the bank's rows stand for."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dist_la.bank.memory import MemoryBank
from dist_la.bank.storage import load_bank
from dist_la.config import Settings
from dist_la.data.gallery import choose_gallery
from dist_la.data.index import Index, open_index
from dist_la.data.locations import Source, from_storage
from dist_la.encoders.encoder import Encoder
from dist_la.encoders.loading import load_encoder, locate
from dist_la.errors import UsageError
from dist_la.runtime.world import World
from dist_la.storage import files
from dist_la.storage.checkpoints import STATE, require_sound


class MovedData(Settings):
    train: Source | None = None
    """The run's training images, if they have moved or their source holds a secret."""
    val: Source | None = None
    """Labelled images; by default the run's data.val."""
    gallery: Source | None = None
    """Likewise, its data.gallery."""


@dataclass
class StoredRun:
    """Each part is loaded on first use, in one process, and raises `UsageError` if the run lacks it."""

    path: Path  # a run folder, or one of its checkpoints
    data: MovedData = field(default_factory=MovedData)
    world: World = field(default_factory=World)

    @cached_property
    def checkpoint(self) -> Path:
        if not (checkpoint := locate(self.path).checkpoint):
            raise UsageError(f"{self.path} is not a checkpoint or a run with one. An export holds no bank")
        return checkpoint

    @cached_property
    def state(self) -> dict[str, Any]:
        return files.read_json(self.checkpoint / STATE)

    @cached_property
    def encoder(self) -> Encoder:
        return load_encoder(self.checkpoint).place(self.world.device)

    @cached_property
    def train(self) -> Index:
        index = open_index(self.data.train or from_storage(self.state["settings"]["data"]["train"], "data.train"))
        if index.fingerprint != self.state.get("fingerprint"):
            raise UsageError(f"{index.source} does not hold the images that {self.path} was trained on")
        return index

    @cached_property
    def val(self) -> Index | None:
        return self._open_optional("val")

    @cached_property
    def labelled(self) -> Index | None:
        """The images that vote in kNN, as during training."""
        return choose_gallery(self.train, self.val, self._open_optional("gallery"))

    def _open_optional(self, name: str) -> Index | None:
        given, stored = getattr(self.data, name), self.state["settings"]["data"][name]
        return open_index(given or from_storage(stored, f"data.{name}")) if given or stored else None

    @cached_property
    def _bank_and_clusters(self) -> tuple[MemoryBank, Tensor | None]:
        require_sound(self.checkpoint, "bank", self.world)
        bank, clusters = load_bank(self.checkpoint, self.world)
        settings = self.state["settings"]
        if self.state["step"] * settings["batch_size"] < bank.size and not settings["init_from"]:
            raise UsageError(f"{self.path} has not finished its first epoch, so part of its bank is still random")
        return bank, clusters

    @property
    def bank(self) -> MemoryBank:
        return self._bank_and_clusters[0]

    @property
    def clusters(self) -> Tensor | None:
        """[N] the labels of the first of its latest clusterings."""
        clusters = self._bank_and_clusters[1]
        return None if clusters is None else clusters[0]

    def nearest(self, vectors: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """Cosines and ids [B, min(k, N)] of the rows that are nearest to unit `vectors` [B, D], the nearest first."""
        parts = []
        for queries in vectors.split(128):
            found = self.bank.nearest(queries, k)
            cosines, order = found.cosine.view(len(queries), -1).sort(descending=True)
            parts.append((cosines, found.row.view(len(queries), -1).gather(1, order)))
        cosines, ids = (torch.cat(column).cpu() for column in zip(*parts, strict=True))
        return cosines, ids

    def rows(self, ids: Iterable[int]) -> Tensor:
        return self.bank.rows[torch.from_numpy(np.fromiter(ids, np.int64)).to(self.world.device)]
