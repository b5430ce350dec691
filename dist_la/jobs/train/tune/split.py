"""Split the images of `tune` into those to train on and those to hold out. Each group stays on one side."""

import logging
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from dist_la.config.tune import TuneSettings
from dist_la.data.index import Index
from dist_la.data.labels.class_names import UNLABELLED
from dist_la.data.pictures import Pictures
from dist_la.disk import files
from dist_la.encoders.loading import tuned_images_of
from dist_la.errors import UsageError
from dist_la.measures.groups import Evidence, groups_of, is_fixed_camera
from dist_la.measures.tuned import among_tuned, tuned_record
from dist_la.runtime.randomness import deal_folds, sample
from dist_la.runtime.watchdog import enter_phase
from dist_la.runtime.world import World
from dist_la.stored.older.training import upgraded_split

log = logging.getLogger(__name__)

_FILE = "split.safetensors"


@dataclass(frozen=True)
class LabelSplit:
    """A run stores its split and its labels, so that later changes to the source's labels do not affect it."""

    labels: np.ndarray  # [N] of all the images of the run's index
    trained: np.ndarray  # rising ids, with and without labels. The bank has a row for each, in this order.
    held_out: np.ndarray  # rising ids of labelled images
    groups: np.ndarray  # of each held-out image

    @classmethod
    def choose(cls, settings: TuneSettings, index: Index, world: World) -> tuple["LabelSplit", Tensor]:
        """Returns a new split, and the `tuned_record` of its labelled training images. Every rank calls this."""
        labels, wanted = np.array(index.labels, np.int64), settings.labels
        labelled, others = np.flatnonzero(labels != UNLABELLED), np.flatnonzero(labels == UNLABELLED)
        ids = np.union1d(labelled, sample(others, round(wanted.unlabelled * len(labelled)), settings.seed))
        evidence = Evidence.of(Pictures(index, ids, settings.image), world)
        enter_phase("holding out labels", unbounded=True)
        chosen = None
        if world.is_main:
            (groups,) = groups_of(evidence)
            earlier = torch.cat([tuned_images_of(name) for name in {settings.init_from, settings.baseline}])
            is_free = (labels[ids] != UNLABELLED) & ~among_tuned(earlier, evidence)
            if is_fixed_camera(groups, evidence.digests, evidence.named):  # only its odd shots could be held out
                is_free[:] = False
            is_held = _held_out(groups, labels[ids], is_free, wanted.held_out, settings.seed)
            tested = is_held & (labels[ids] != UNLABELLED)
            record = tuned_record(evidence, ~is_held & (labels[ids] != UNLABELLED))
            chosen = cls(labels, ids[~is_held], ids[tested], groups[tested]), record
        split, record = world.broadcast_object(chosen)
        if settings.keep_best and not len(split.held_out):
            raise UsageError(
                f"no labelled image of {index.source} can be held out to judge the result. Some class must have images "
                "in two groups that no earlier fine-tuning has used. Images that look alike form one group, unless "
                "data.group_column or data.group_pattern names the groups. For separate shots from a fixed camera, "
                'data.group_pattern="(.*)" does that. Otherwise label more images, or set keep_best=false'
            )
        num_labelled = int((labels[split.trained] != UNLABELLED).sum())
        counts = num_labelled, len(split.trained) - num_labelled, len(split.held_out)
        log.info("learning from %d labelled and %d unlabelled images, and holding out %d labelled ones", *counts)
        return split, record

    @classmethod
    def read(cls, folder: Path, index: Index) -> "LabelSplit":
        arrays = {name: each.numpy().copy() for name, each in files.read_tensors(folder / _FILE)[0].items()}
        split = cls(**upgraded_split(arrays))
        if not np.array_equal(split.labels, index.labels):
            log.warning("the labels of %s have changed. This run goes on with those that it began with", index.source)
        return split

    def save(self, folder: Path) -> None:
        files.write_tensors(folder / _FILE, {name: torch.from_numpy(each) for name, each in vars(self).items()})


def _held_out(groups: np.ndarray, labels: np.ndarray, is_free: np.ndarray, share: float, seed: int) -> np.ndarray:
    """A mask of the images to hold out: this `share` of each class's groups, chosen among the images in `is_free`.

    No class is held out whole.
    """
    if not share or not is_free.any():
        return np.zeros(len(groups), bool)
    places = deal_folds(groups[is_free], labels[is_free], len(groups), seed)  # the groups in a row, class by class
    is_picked = (places * share + 1e-9) % 1 < share  # evenly spaced along that row
    is_held = np.isin(groups, groups[is_free][is_picked])
    is_last = (labels != UNLABELLED) & ~np.isin(labels, labels[~is_held])
    return is_held & ~np.isin(groups, groups[is_last])
