"""Count what a training step asks of a GPU, on a machine that has none.

python -m tools.benchmarks.trace_step

`Loop.train_step` runs on fake CUDA tensors, which have shapes but no values, as one rank of a fake process group.
Any value that the host reads from them raises an error. Autograd and DDP need a real GPU, so here the backward pass
only hands out gradients; tests/test_gpu.py watches those two on real ranks.
"""

import weakref
from collections import Counter
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from dist_la.data.stream.loader import Batch
from dist_la.encoders.encoder import Encoder
from dist_la.jobs.train import loop
from dist_la.runtime.hardware import has_bf16
from dist_la.runtime.readback import Readback
from dist_la.runtime.world import World
from tools.benchmarks.bare_loop import bare_loop, settings_of
from tools.benchmarks.measuring import PAPER_ROWS

GPU = torch.device("cuda", 0)


@dataclass
class Step:
    operations: list = field(default_factory=list)  # the phase, the name and the shapes of each, but for views
    collectives: list = field(default_factory=list)  # the name of each, and the bytes of its result
    waits: list = field(default_factory=list)  # the operations for which the host would wait
    reports_read: list = field(default_factory=list)  # how many steps old each was
    peak_bytes: int = 0  # of what the loss allocates

    def sent_bytes(self, ranks):
        """By each rank, if the collectives go round a ring."""
        return sum(size * (1 + ("reduce" in name)) for name, size in self.collectives) * (ranks - 1) / ranks


class Recorder(TorchDispatchMode):
    """Fills `steps[-1]`, on fake tensors or on real ones."""

    def __init__(self):
        super().__init__()
        self.steps, self.phase, self._live = [], None, weakref.WeakKeyDictionary()

    @contextmanager
    def in_phase(self, phase, unbounded=False):
        self.phase = phase
        yield
        self.phase = None

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        step, result = self.steps[-1], function(*args, **(kwargs := kwargs or {}))
        inputs, outputs = ([x for x in tree_leaves(tree) if torch.is_tensor(x)] for tree in ((args, kwargs), result))
        if function.namespace == "c10d":
            step.collectives.append((function.__name__, inputs[0].nbytes))
        elif function.namespace == "aten" and not function.is_view:
            step.operations.append((self.phase, function.__name__, [x.shape for x in inputs]))
        if _makes_the_host_wait(function, inputs, outputs, kwargs.get("non_blocking")):
            step.waits.append((self.phase, function.__name__))
        if self.phase == "loss":
            old = {id(x.untyped_storage()) for x in inputs}
            self._live |= {s: s.nbytes() for x in outputs if id(s := x.untyped_storage()) not in old}
            step.peak_bytes = max(step.peak_bytes, sum(self._live.values()))
        return result


def _makes_the_host_wait(function, inputs, outputs, non_blocking):
    if function is torch.ops.aten.index.Tensor or function.overloadpacket is torch.ops.aten.index_put_:
        return any(x.dtype == torch.bool for x in inputs[1:])
    if function is torch.ops.aten._to_copy.default:
        return inputs[0].device != outputs[0].device and not non_blocking
    return bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(function.tags))


def trace(recipe, ranks, *changes, num_images=PAPER_ROWS, aggregating=True, num_steps=3):
    """A `Step` for each step. The first also sets up the optimiser."""
    world, recorder = World(1, ranks, GPU), Recorder()
    settings = settings_of(recipe, ["precision=fp32", *changes], num_images, world)
    with _fake_gpus(world, recorder):
        with GPU:
            encoder = Encoder(settings.model, settings.image)
        trainer = bare_loop(settings, encoder, num_images, world, aggregating, recorder.in_phase)

        def backward(embeddings, gradient):
            assert gradient.shape == embeddings.shape
            for parameter, made_before in gradients.items():
                parameter.grad = made_before

        gradients = {each: torch.empty_like(each) for each in encoder.parameters() if each.requires_grad}
        size, side = settings.batch_size // ranks, trainer.views.size
        images = torch.empty(settings.num_views, size, side, side, 3, dtype=torch.uint8)
        with mock.patch.object(torch.Tensor, "backward", backward), recorder:
            for number in range(num_steps):
                recorder.steps.append(Step())
                weights = (np.arange(size) >= number).astype(np.float32)  # more padding in each step
                trainer.train_step(Batch(images, np.arange(size) + number * size, weights, []))
    return recorder.steps


@contextmanager
def _fake_gpus(world, recorder):
    """Fake tensors and ranks, and stand-ins for what needs a driver: pinned memory, events, DDP and fused SGD."""

    def queued(readback, scalars):
        queue(readback, scalars)
        readback.step = len(recorder.steps)

    def values(readback):
        recorder.steps[-1].reports_read.append(len(recorder.steps) - readback.step)
        return dict.fromkeys(readback._names, 0.0)

    queue = Readback.__init__
    with ExitStack() as stack:
        dist.init_process_group("fake", rank=world.rank, world_size=world.size, store=FakeStore())
        stack.callback(dist.destroy_process_group)
        stack.callback(has_bf16.cache_clear)
        stack.enter_context(mock.patch.multiple(Readback, __init__=queued, values=values))
        stack.enter_context(mock.patch.multiple(torch.cuda, current_stream=mock.Mock(), is_bf16_supported=mock.Mock()))
        stack.enter_context(mock.patch.object(torch.Tensor, "pin_memory", lambda tensor: tensor))
        stack.enter_context(mock.patch.object(loop, "data_parallel", lambda network, world: network))
        stack.enter_context(
            mock.patch.object(torch, "_fused_sgd_", lambda weights, *_, **__: torch._foreach_zero_(weights))
        )
        stack.enter_context(torch.random.fork_rng([]))
        stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        yield


def main():
    print(f"{PAPER_ROWS} images, 32 on each GPU. Operations are counted without views, and MB are of one rank\n")
    print("| Recipe | GPUs | Waits | Collectives | Operations: colour | Loss | Bank | Optimiser | Peak MB | MB sent |")
    print("|---|" + "--:|" * 9)
    for recipe in ("imagenet-resnet50", "auto"):
        for ranks in (8, 64, 512):
            step = trace(recipe, ranks, f"batch_size={32 * ranks}", num_steps=2)[-1]
            by_phase = Counter(phase for phase, _, _ in step.operations)
            counts = [by_phase[phase] for phase in ("augment", "loss", "bank", "backward")]
            megabytes = f"{step.peak_bytes / 1e6:.0f}", f"{step.sent_bytes(ranks) / 1e6:.1f}"
            cells = f"`{recipe}`", ranks, len(step.waits), len(step.collectives), *counts, *megabytes
            print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()
