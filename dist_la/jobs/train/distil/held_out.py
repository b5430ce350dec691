"""Judge a student without labels, by how closely it follows its teacher on images that it has not trained on."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dist_la.bank.memory import MemoryBank
from dist_la.config.distil import DistilSettings
from dist_la.data.index import Index
from dist_la.data.stream.plan import cheap_sample
from dist_la.disk import files
from dist_la.encoders.calibration import run_network
from dist_la.encoders.extractor import Extractor
from dist_la.errors import UsageError
from dist_la.jobs.train.choices import SPECTRAL
from dist_la.measures.groups import groups_in_sources
from dist_la.runtime.randomness import sample, uniform
from dist_la.runtime.world import World

_FILE = "split.safetensors"
_HELD_SHARE, _FEWEST_HELD, _MOST_HELD = 0.05, 4, 500
_MAIN_DIRECTIONS = 10  # of the teacher's features. Classes differ along those, and the rest holds much detail.
_CLOSE, _OVERFITTING = 0.93, 0.05  # a cosine along the main directions, and a fall from training to held-out images


@dataclass(frozen=True)
class Split:
    trained: np.ndarray  # rising ids. The bank has a row for each, in this order.
    held_out: np.ndarray  # rising ids, of whole groups

    @classmethod
    def choose(cls, settings: DistilSettings, index: Index, world: World) -> "Split":
        """Sample the images, and hold out about a twentieth of them in whole groups. Every rank calls this."""
        ids = cheap_sample(index, settings.images)
        if len(ids) < 4 * _FEWEST_HELD:
            raise UsageError(f"distillation needs thousands of images, and {index.source} has only {len(ids)}")
        wanted = np.clip(round(_HELD_SHARE * len(ids)), _FEWEST_HELD, _MOST_HELD)
        groups = groups_in_sources([(index, ids)], settings.image, world)[0][ids]
        names, group_of, sizes = np.unique(groups, return_inverse=True, return_counts=True)
        order = np.lexsort((uniform((settings.seed,), names)[:, 0], sizes > len(ids) / 5))  # the huge groups last
        is_held = np.isin(group_of, order[: np.searchsorted(sizes[order].cumsum(), wanted) + 1])
        if is_held.mean() > 0.5:  # nearly all the images are of one group, as under a fixed camera, and so are new ones
            is_held = np.isin(ids, sample(ids, wanted, settings.seed + 1))
        return cls(ids[~is_held], sample(ids[is_held], _MOST_HELD, settings.seed + 1))

    @classmethod
    def read(cls, folder: Path) -> "Split":
        tensors = files.read_tensors(folder / _FILE)[0]
        return cls(tensors["trained"].numpy().copy(), tensors["held_out"].numpy().copy())

    def save(self, folder: Path, targets: Tensor) -> None:
        """Store the split with the held-out images' `targets`, so that a run that resumes does not need its teacher."""
        ids = {name: torch.from_numpy(each) for name, each in vars(self).items()}
        files.write_tensors(folder / _FILE, ids | {"targets": targets.cpu()})


def measure(student: Extractor, index: Index, split: Split, bank: MemoryBank, folder: Path) -> dict[str, float]:
    """Compare the student with the targets, in the precision that later commands use. Every rank calls this."""
    world, network = student.world, student.network

    def embedded(ids: np.ndarray, targets: Tensor) -> tuple[Tensor, Tensor]:
        readable, (vectors,) = run_network(student, network.embed, index, network.view, ids)
        targets = targets[np.searchsorted(ids, readable.cpu().numpy())]
        return vectors[targets.any(dim=1)], targets[targets.any(dim=1)]

    stored = world.broadcast_object(files.read_tensors(folder / _FILE)[0]["targets"].clone() if world.is_main else None)
    vectors, targets = embedded(split.held_out, stored.to(world.device))
    rows = sample(np.arange(len(split.trained)), _MOST_HELD)
    seen, seen_targets = embedded(split.trained[rows], bank.fetch(torch.tensor(rows, device=world.device)))
    if not (len(vectors) and len(seen)):
        raise UsageError(f"the teacher gives all images of {index.source} the same features. Nothing can be learned")
    main = torch.linalg.svd(seen_targets, full_matrices=False).Vh[:_MAIN_DIRECTIONS].T
    figures = {
        "images": len(vectors),
        "cosine": float((vectors * targets).sum(dim=1).mean()),
        "cosine_in_training": float((seen * seen_targets).sum(dim=1).mean()),
        "main_cosine": float(F.cosine_similarity(vectors @ main, targets @ main).mean()),
    }
    return world.broadcast_object(figures)


def in_words(figures: dict[str, float], speed_up: float, settings: DistilSettings, num_images: int) -> str:
    """Say how fast and how close the student is, and what would help. `num_images` counts the whole source."""
    speed = f"{speed_up:.0f} times as fast as" if speed_up >= 1.5 else "no faster than"
    finding = (
        f"The student is {speed} its teacher. On {figures['images']:,} held-out images, their features have a mean "
        f"cosine of {figures['cosine']:.2f}, and of {figures['main_cosine']:.2f} along the teacher's main directions"
    )
    if figures["main_cosine"] >= _CLOSE:
        return f"{finding}. It follows closely"
    if figures["cosine_in_training"] - figures["cosine"] < _OVERFITTING:
        larger = f"a larger student, such as image.size={settings.image.size * 3 // 2}"
        advice = f"It hardly does better on its training images, so try epochs={2 * settings.epochs}, or {larger}"
    else:
        more = f", such as images={min(num_images, 3 * settings.images)}" if num_images > settings.images else ""
        advice = (
            f"It reaches {figures['cosine_in_training']:.2f} on its training images, so a new run with more images "
            f"would help most{more}"
        )
    if not settings.init_from and settings.model.backbone != SPECTRAL:  # for which there are none
        advice += ". Starting from pretrained weights, with init_from, would help too"
    return f"{finding}. Expect it to lose accuracy. {advice}"
