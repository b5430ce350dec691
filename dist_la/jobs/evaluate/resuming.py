"""Checkpoints of the evaluations that train something."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from dist_la.errors import UsageError
from dist_la.jobs.evaluate.results import SCRATCH
from dist_la.optim.optimizer import optimizer_tensors, restore_optimizer
from dist_la.runtime.world import World
from dist_la.storage import files
from dist_la.storage.checkpoints import STATE, find_resumable, prune_checkpoints, save_checkpoint

log = logging.getLogger(__name__)
_WEIGHTS, _OPTIMIZER = "weights.safetensors", "optimizer.safetensors"


@dataclass(frozen=True)
class Saver:
    """Every rank calls both methods."""

    folder: Path
    module: nn.Module
    optimizer: torch.optim.Optimizer
    world: World

    def restore(self) -> dict[str, Any] | None:
        """Load the newest checkpoint, if there is one, and return its state."""
        if not (checkpoint := find_resumable(self.folder / SCRATCH, self.world)):
            return None
        log.info("resuming from %s", checkpoint)
        self.module.load_state_dict(files.read_tensors(checkpoint / _WEIGHTS)[0])
        restore_optimizer(self.optimizer, files.read_tensors(checkpoint / _OPTIMIZER)[0])
        return files.read_json(checkpoint / STATE)

    def save(self, state: Mapping[str, Any]) -> None:
        """`state` holds the `step`."""
        weights = self.module.state_dict()
        if not all(tensor.isfinite().all() for tensor in weights.values()):
            raise UsageError(f"training has diverged by step {state['step']}. Lower the learning rate")
        parts = {_WEIGHTS: (weights, state), _OPTIMIZER: (optimizer_tensors(self.optimizer), state)}
        save_checkpoint(self.folder / SCRATCH, state["step"], state, parts if self.world.is_main else {}, self.world)
        if self.world.is_main:
            prune_checkpoints(self.folder / SCRATCH, keep=2)
