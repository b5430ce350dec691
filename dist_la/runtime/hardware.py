"""What this machine offers."""

import ctypes
import os
import platform
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dist_la.errors import UsageError

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def choose_device(wanted: str) -> torch.device:
    if wanted == "cpu" or (wanted == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    count, local_rank = torch.cuda.device_count(), int(os.environ.get("LOCAL_RANK", 0))
    if count == 1 and "SLURM_LOCALID" in os.environ and "TORCHELASTIC_RUN_ID" not in os.environ:
        local_rank = 0  # SLURM has bound one GPU to each task
    if local_rank >= count:
        raise UsageError(f"local rank {local_rank} needs a GPU, and torch sees {count}. Start fewer, or set device=cpu")
    return torch.device("cuda", local_rank)


def keep_freed_memory() -> None:
    """Tell glibc to reuse a step's freed tensors, rather than unmap them and fault their pages in again."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # the most that it allows
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 1 << 30)


@cache
def has_bf16(device: torch.device) -> bool:
    """Whether bf16 runs in hardware. Emulated, it is slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()


def precision_of_training(device: torch.device, precision: str) -> str:
    return ("bf16" if has_bf16(device) else "fp32") if precision == "auto" else precision


def autocast(device: torch.device, precision: str) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=precision_of_training(device, precision) == "bf16")


def send(values: np.ndarray, device: torch.device) -> Tensor:
    """To the device, without waiting for the work that is queued there."""
    tensor = torch.from_numpy(values)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def cores_per_rank() -> int:
    if "SLURM_CPUS_PER_TASK" in os.environ and "TORCHELASTIC_RUN_ID" not in os.environ:
        return int(os.environ["SLURM_CPUS_PER_TASK"])
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def describe(device: torch.device) -> dict[str, Any]:
    return {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine(),
        "cpu_capability": torch.backends.cpu.get_cpu_capability(),
        "bf16": has_bf16(device),
        "threads": torch.get_num_threads(),
    }
