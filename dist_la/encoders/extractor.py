"""Run an encoder over a source."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from dist_la.config.data import LoaderSettings
from dist_la.data.images.colour import to_float
from dist_la.data.images.depth import with_range
from dist_la.data.images.views import CentreCrop, Views
from dist_la.data.index import Index
from dist_la.data.stream.loader import check_unreadable, load, workers_for_pass
from dist_la.data.stream.plan import EpochSegment, Plan
from dist_la.encoders.encoder import Encoder
from dist_la.encoders.saved import SavedEncoder
from dist_la.runtime.hardware import autocast
from dist_la.runtime.progress import Progress
from dist_la.runtime.watchdog import enter_phase
from dist_la.runtime.world import World


def images_at_once(device: torch.device, size: int) -> int:
    """How many images of `size` pixels suit one forward pass on this device."""
    return 256 if device.type == "cuda" else min(256, max(16, (1 << 19) // size**2))


def pooled(output: Tensor) -> Tensor:
    """A layer's output as float32 vectors: a feature map is averaged."""
    return output.float().mean(dim=(2, 3)) if output.ndim == 4 else output.float()


@dataclass(frozen=True)
class Extractor:
    """Features of centre crops, in eval mode. Every rank calls each method, and gets its own share of the images.

    Unreadable images are named and left out.
    """

    encoder: Encoder | SavedEncoder
    world: World
    loader: LoaderSettings = field(default_factory=LoaderSettings)
    precision: str = "auto"  # auto means fp32, so that a result does not depend on the hardware
    batch_size: int | None = None  # over all ranks
    _measured: set[str] = field(default_factory=set, init=False, repr=False, compare=False)  # sources' fingerprints

    @property
    def network(self) -> Encoder:
        return self.encoder.network if isinstance(self.encoder, SavedEncoder) else self.encoder

    def settle_range(self, *indexes: Index, unmeasured: bool = False) -> None:
        """Give the encoder the `value_range` of these sources' deep files, unless it has one. See `with_range`.

        Call this before recording or saving `encoder.image`.
        """
        new = [index for index in indexes if index.fingerprint not in self._measured]
        self.encoder.image = with_range(self.encoder.image, new, self.world, unmeasured)
        self._measured.update(index.fingerprint for index in new)

    def crops(self, index: Index, crop: Views, ids: np.ndarray | None = None) -> Iterator[tuple[Tensor, Tensor]]:
        """Batches of the network's input [views, b, 3, size, size], and the ids [b], with -1 for padding."""
        world, network = self.world, self.network
        count = len(index if ids is None else ids)
        per_rank = images_at_once(world.device, crop.size)
        batch_size = max(world.size, min(count, (self.batch_size or per_rank * world.size) // crop.count))
        workers = workers_for_pass(self.loader, world.device, count // world.size)
        plan = Plan(index, ids, batch_size, EpochSegment(world.size, max(1, workers), 1, 0), key=None)
        unreadable = 0
        enter_phase("extracting features")
        with load(plan, crop, world, workers) as batches, Progress("features", plan.num_steps, unit="batch") as bar:
            for batch in batches:
                unreadable += int(world.reduce(torch.tensor([len(batch.unreadable)], device=world.device)))
                check_unreadable(self.loader, unreadable, index)
                images = network.normalise(to_float(batch.images.flatten(0, 1), world.device))
                yield images.unflatten(0, (crop.count, -1)), batch.ids.where(batch.weights > 0, -1)
                enter_phase("extracting features")
                bar.advance()

    @torch.no_grad()
    def outputs(self, images: Tensor, layers: Collection[str]) -> dict[str, Tensor]:
        """The layers' outputs for a batch of `crops`, in this extractor's precision."""
        # cuDNN's default, TF32, would make fp32 features depend on the GPU and the batch.
        exact = torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=False)
        with autocast(self.world.device, "bf16" if self.precision == "bf16" else "fp32"), exact:
            return self.network.outputs(images, layers)

    def batches(
        self, index: Index, layers: Collection[str], ids: np.ndarray | None = None
    ) -> Iterator[tuple[Tensor, dict[str, Tensor]]]:
        """Ids [b] and each layer's vectors [b, C], on the device. All ranks get as many batches, some maybe empty."""
        self.settle_range(index)
        with self.network.evaluating():
            for images, batch_ids in self.crops(index, CentreCrop(self.encoder.image), ids):
                real = (batch_ids >= 0).nonzero()[:, 0].to(self.world.device)
                vectors = {layer: pooled(output)[real] for layer, output in self.outputs(images[0], layers).items()}
                yield batch_ids.to(self.world.device)[real], vectors

    def extract(
        self, index: Index, layers: Collection[str], ids: np.ndarray | None = None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """This rank's ids [n] and each layer's vectors [n, C]: all of `batches`, joined."""
        all_ids, outputs = zip(*self.batches(index, layers, ids), strict=True)
        return torch.cat(all_ids), {layer: torch.cat([each[layer] for each in outputs]) for layer in layers}
