"""An optimiser's state in a checkpoint."""

from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor

from dist_la.storage.checkpointer import Draft
from dist_la.storage.checkpoints import Checkpoint


@dataclass(frozen=True)
class OptimizerState:
    """Stored as flat tensors, each named by its parameter's number and its own name, such as `3.momentum`."""

    optimizer: torch.optim.Optimizer

    def save(self, name: str, draft: Draft) -> None:
        state = self.optimizer.state_dict()["state"]
        flat = {
            f"{number}.{key}": value for number in state for key, value in state[number].items() if value is not None
        }
        draft.add_replicated(name, (flat, {}))

    def restore(self, name: str, checkpoint: Checkpoint) -> None:
        parameters = [parameter for group in self.optimizer.param_groups for parameter in group["params"]]
        state: dict[int, dict[str, Tensor]] = defaultdict(dict)
        for stored_name, value in checkpoint.tensors(name).items():
            number, key = stored_name.split(".")
            parameter = parameters[int(number)]
            # Fused optimisers walk raw memory, so the state must be laid out like its parameter (channels last).
            laid_out = torch.empty_like(parameter).copy_(value) if value.shape == parameter.shape else value.clone()
            state[int(number)][key] = laid_out
        self.optimizer.load_state_dict({**self.optimizer.state_dict(), "state": state})
