"""An optimiser's state as flat tensors, for a safetensors file."""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor


def optimizer_tensors(optimizer: torch.optim.Optimizer) -> dict[str, Tensor]:
    state = optimizer.state_dict()["state"]
    return {f"{number}.{name}": value for number in state for name, value in state[number].items() if value is not None}


def restore_optimizer(optimizer: torch.optim.Optimizer, tensors: Mapping[str, Tensor]) -> None:
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    state: dict[int, dict[str, Tensor]] = defaultdict(dict)
    for key, value in tensors.items():
        number, name = key.split(".")
        parameter = parameters[int(number)]
        # Fused optimisers walk raw memory, so the state must be laid out like its parameter (channels last).
        laid_out = torch.empty_like(parameter).copy_(value) if value.shape == parameter.shape else value.clone()
        state[int(number)][name] = laid_out
    optimizer.load_state_dict({**optimizer.state_dict(), "state": state})
