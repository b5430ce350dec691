"""Read values from a GPU without making the host wait for work that it has only just queued."""

import torch
from torch import Tensor


class Readback:
    """A few scalars on their way to the host. Once the next step is queued, `values` costs the device no time."""

    def __init__(self, scalars: dict[str, Tensor]) -> None:
        self._names, stacked = list(scalars), torch.stack([value.float() for value in scalars.values()])
        self._host = stacked.to("cpu", non_blocking=True)  # from a GPU, this copies into pinned memory
        self._copied = torch.cuda.current_stream().record_event() if stacked.is_cuda else None

    def values(self) -> dict[str, float]:
        if self._copied:
            self._copied.synchronize()
        return dict(zip(self._names, self._host.tolist(), strict=True))
