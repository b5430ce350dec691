"""DistributedDataParallel, set up so that a resumed run repeats an unbroken one."""

import functools
import warnings

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from dist_la.runtime.world import World


def data_parallel(module: nn.Module, world: World) -> nn.Module:
    """Wrap `module` in DDP. Its buffers stay each rank's own, until a caller broadcasts the main rank's."""
    if world.size == 1:
        return module
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*broadcast_buffers")  # its successor is not in torch 2.11
        parallel = DistributedDataParallel(module, broadcast_buffers=False, gradient_as_bucket_view=True)
    if world.device.type == "cpu" and world.size > 2:
        parallel.register_comm_hook(world, _average_in_rank_order)
    return parallel


def _average_in_rank_order(world: World, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """An all-reduce that adds every element's terms in the same order.

    gloo's order depends on where an element lies in its bucket, and DDP rearranges the buckets after
    a process's first step. From three ranks on, a resumed run would differ in its last bits.
    """
    gradients = bucket.buffer()
    parts = F.pad(gradients, (0, -len(gradients) % world.size)).view(world.size, -1)
    received = torch.empty_like(parts)
    dist.all_to_all_single(received, parts)
    average = functools.reduce(Tensor.add_, received.unbind()).div_(world.size)
    done: torch.futures.Future[Tensor] = torch.futures.Future()
    done.set_result(gradients.copy_(world.stack(average).flatten()[: len(gradients)]))
    return done
