"""What the benchmarks share."""

import ctypes
from pathlib import Path

import torch


def working_memory(step, device):
    """Peak bytes above what was held before the step."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        return torch.cuda.max_memory_allocated() - before

    def resident(field):
        status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
        return int(status[field].split()[0]) * 1024

    ctypes.CDLL(None).malloc_trim(0)  # or the step could reuse freed memory unseen
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = resident("VmRSS")
    step()
    return resident("VmHWM") - before
