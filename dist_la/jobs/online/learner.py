"""A classifier that learns from a stream, with no task boundaries and no number of classes known ahead."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from dist_la.classifiers.estimators import NCM
from dist_la.config import as_stored, build, nest
from dist_la.config.images import ImageSettings
from dist_la.config.model import ModelSettings
from dist_la.config.online import LearnerSettings
from dist_la.data.images.augment import random_views
from dist_la.data.images.colour import to_float
from dist_la.data.images.views import CentreCrop
from dist_la.encoders.encoder import Encoder, Transform
from dist_la.encoders.extractor import images_at_once
from dist_la.encoders.loading import load_encoder
from dist_la.errors import UsageError
from dist_la.jobs.online.reservoir import Reservoir
from dist_la.losses.supervised import supervised_contrast
from dist_la.runtime.hardware import autocast, choose_device, exact_features
from dist_la.storage import files
from dist_la.storage.checkpointer import all_finite, require_finite_loss
from dist_la.storage.checkpoints import STATE, Part, list_checkpoints
from dist_la.storage.run_folder import LEARNER, RunFolder

Label = str | int
Readout = Literal["ncm", "softmax"]
_PAPER_RATE, _REVIEW_SHARE = 0.1, 0.1  # the review runs at this share of the rate
_LARGEST_DEFAULT_SIZE = 224


class OnlineLearner:
    """Supervised Contrastive Replay. The keywords are settings of `dist-la online`, such as `image={"size": 64}`.

    Images are Pillow images, paths, or arrays or tensors [H, W, 3] or [3, H, W] of uint8 or of floats in [0, 1].
    Labels are all text or all integers.
    """

    def __init__(self, **settings: Any) -> None:
        plain = {key: os.fspath(value) if isinstance(value, os.PathLike) else value for key, value in settings.items()}
        self._set_up(*_beginning(build(LearnerSettings, nest(plain.items()))))

    def _set_up(self, settings: LearnerSettings, encoder: Encoder) -> None:
        self.settings, self.device = settings, choose_device(settings.device)
        self.encoder = encoder.place(self.device).eval().requires_grad_(bool(settings.lr))
        self.encoder.check_size(settings.image.size)
        self.buffer = Reservoir(settings.memory, settings.image.size, settings.seed)
        self.classes: list[Label] = []  # in the order of arrival; the buffer's labels are positions here
        self.updates = 0
        self._codes: dict[Label, int] = {}
        # ER's last layer: a row of weights and a bias for each class so far.
        self._softmax = nn.Parameter(torch.zeros(0, encoder.backbone.num_features + 1, device=self.device))
        self._means: NCM | None = None
        self._network: Callable[[Tensor], Tensor] = encoder.embed if settings.method == "scr" else encoder
        self._compiled = torch.compile(self._network, dynamic=False) if settings.compile else self._network

    @property
    def readouts(self) -> tuple[Readout, ...]:
        return ("ncm", "softmax") if self.settings.method == "er" else ("ncm",)

    def observe(self, images: Any, labels: Any) -> float:
        """Take a step for every `batch_size` of the images, and return the mean loss."""
        pixels = as_pixels(images, self.encoder.image)
        return self.learn(pixels, as_labels(labels, len(pixels), self.classes))

    def predict(self, images: Any, readout: Readout = "ncm") -> np.ndarray:
        """Each image's label: the class with the nearest mean in the buffer, or with `er` also by `softmax`."""
        with autocast(self.device, "fp32"):  # whatever the caller has set
            codes = self.read_out(self.features(as_pixels(images, self.encoder.image)), readout)
        return np.array(self.classes)[codes]

    def review(self) -> None:
        """A pass over the buffer at a tenth of the rate, which the paper makes after each task."""
        slots, size = self.buffer.draw(len(self.buffer), self.updates), self.settings.num_replayed
        for part in slots[: len(slots) // size * size or None].split(size) if len(slots) else ():
            self._update([(self.buffer.images[part], self.buffer.labels[part])], _REVIEW_SHARE)

    def learn(self, pixels: Tensor, labels: list[Label]) -> float:
        """`observe`, for uint8 `pixels` [B, size, size, 3]."""
        losses = []
        for start in range(0, len(labels), size := self.settings.batch_size):
            new = pixels[start : start + size], self._encode(labels[start : start + size])
            slots = self.buffer.draw(self.settings.num_replayed, self.updates)
            replayed = [(self.buffer.images[slots], self.buffer.labels[slots])] if len(slots) else []
            losses.append(self._update([new, *replayed]))
            self.buffer.offer(*new)
        return fmean(losses or [0])

    def _update(self, batches: list[tuple[Tensor, Tensor]], share_of_rate: float = 1) -> float:
        """One step of SGD on batches of pixels and labels. Of a frozen learner, only ER's softmax takes steps."""
        self._means, loss = None, torch.zeros(())
        if self.settings.lr or self.settings.method == "er":
            with self._training():
                loss = (self._contrast if self.settings.method == "scr" else self._cross_entropy)(batches)
                require_finite_loss(loss.item(), self.updates)
                loss.backward()
            with torch.no_grad():
                trained = [each for each in (*self.encoder.parameters(), self._softmax) if each.grad is not None]
                torch.optim.SGD(trained, share_of_rate * (self.settings.lr or _PAPER_RATE), foreach=True).step()
                for parameter in trained:
                    parameter.grad = None
        self.updates += 1
        return loss.item()

    def _contrast(self, batches: list[tuple[Tensor, Tensor]]) -> Tensor:
        pixels, labels = (torch.cat(column) for column in zip(*batches, strict=True))
        images = to_float(pixels, self.device)
        changed = random_views(images, self.settings.augment, (self.settings.seed, self.updates))
        embeddings = torch.cat([self._forward(images), self._forward(changed)])  # each with its own statistics
        return supervised_contrast(embeddings, labels.repeat(2).to(self.device), self.settings.temperature)

    def _cross_entropy(self, batches: list[tuple[Tensor, Tensor]]) -> Tensor:
        logits = [self._logits(self._forward(to_float(pixels, self.device))) for pixels, _ in batches]
        losses = [F.cross_entropy(each, y.to(self.device)) for each, (_, y) in zip(logits, batches, strict=True)]
        return torch.stack(losses).sum()

    def _forward(self, images: Tensor) -> Tensor:
        count, settings = len(images), self.settings
        # Only the usual sizes are worth compiling for.
        usual = count - settings.batch_size in (0, settings.num_replayed) or count == settings.num_replayed
        # BatchNorm may refuse a single image; two copies have the same statistics.
        images = self.encoder.normalise(images if count > 1 else images.repeat(2, 1, 1, 1))
        with autocast(self.device, settings.precision):
            return (self._compiled if usual else self._network)(images)[:count].float()

    def _logits(self, features: Tensor) -> Tensor:
        return F.linear(features, self._softmax[:, :-1], self._softmax[:, -1])

    @contextmanager
    def _training(self) -> Iterator[None]:
        """Train mode and seeded dropout, whatever the caller has set, and without changing what the caller draws."""
        gpus = [self.device] if self.device.type == "cuda" else []
        with torch.random.fork_rng(gpus), torch.enable_grad(), autocast(self.device, "fp32"):
            for generator in [torch.default_generator, *(torch.cuda.default_generators[gpu.index] for gpu in gpus)]:
                generator.manual_seed(hash((self.settings.seed, self.updates)))
            self.encoder.train(bool(self.settings.lr))
            try:
                yield
            finally:
                self.encoder.eval()

    def _encode(self, labels: list[Label]) -> Tensor:
        for label in labels:
            if self._codes.setdefault(label, len(self.classes)) == len(self.classes):
                self.classes.append(label)
        if self.settings.method == "er" and (missing := len(self.classes) - len(self._softmax)):
            self._softmax = nn.Parameter(F.pad(self._softmax.detach(), (0, 0, 0, missing)))
        return torch.tensor([self._codes[label] for label in labels])

    @torch.no_grad()
    @exact_features(one_shape=False)
    def features(self, pixels: Tensor) -> Tensor:
        """The backbone's output [B, C] for uint8 `pixels` [B, size, size, 3]."""
        parts = pixels.split(images_at_once(self.device, self.settings.image.size))
        return torch.cat([self.encoder(self.encoder.normalise(to_float(part, self.device))) for part in parts])

    @torch.no_grad()
    def read_out(self, features: Tensor, readout: Readout) -> np.ndarray:
        """[B] positions in `classes`. A class that has no exemplar is never among them."""
        if readout not in self.readouts:
            raise UsageError(f"method={self.settings.method} reads out by {' or '.join(self.readouts)}, not {readout}")
        if not len(self.buffer):
            raise UsageError("the learner has observed nothing yet, so it knows no class to predict")
        if not len(features):
            return np.zeros(0, np.int64)
        if readout == "softmax":
            present = self.buffer.labels.unique().to(self.device)
            return present[self._logits(features)[:, present].argmax(dim=1)].cpu().numpy()
        self._means = self._means or self._fit_means()
        return self._means.predict(F.normalize(features).cpu().numpy())

    def _fit_means(self) -> NCM:
        """The paper normalises the exemplars' features, and their means again."""
        present, codes = self.buffer.labels.unique(return_inverse=True)
        features = F.normalize(self.features(self.buffer.images)).cpu()
        sums = features.new_zeros(len(present), features.shape[1]).index_add_(0, codes, features)
        return NCM(device=self.device).fit(F.normalize(sums).numpy(), present.numpy())

    def save(self, path: str | Path) -> None:
        """Write one file, with the buffer's images in it. It replaces no file but another saved learner."""
        path, (tensors, about) = Path(path).expanduser(), self.as_part()
        if path.exists() and ("learner" not in files.read_tensors(path)[1] or path.with_name(STATE).exists()):
            raise UsageError(f"{path} exists, and is not a learner that `save` wrote. Choose another name")
        files.write_tensors(path, tensors, **about)

    def as_part(self) -> Part:
        weights, encoder = self.encoder.as_part()
        if not all_finite(weights):
            raise UsageError(f"training has diverged by update {self.updates}, which is not saved. Lower lr")
        tensors = {"images": self.buffer.images, "labels": self.buffer.labels, "softmax": self._softmax}
        about = {"classes": self.classes, "updates": self.updates, "seen": self.buffer.seen, "encoder": encoder}
        settings = self.settings.model_dump(mode="json", exclude={"device", "compile"})
        return tensors | {f"encoder.{name}": each for name, each in weights.items()}, about | {"learner": settings}

    @classmethod
    def load(cls, path: str | Path, **changes: Any) -> "OnlineLearner":
        """Continue from what `save` wrote, or from a run or a checkpoint of `dist-la online`.

        `changes` are settings that leave what is stored alone, such as `device` or `lr`.
        """
        if fixed := {key.partition(".")[0] for key in changes} & {"method", "memory", "model", "image", "init_from"}:
            raise UsageError(f"a stored learner keeps its {', '.join(sorted(fixed))}")
        if (path := Path(path).expanduser()).is_dir():
            path = [path, *list_checkpoints(RunFolder(path).checkpoints)][-1] / LEARNER
        tensors, about = files.read_tensors(path)
        if "learner" not in about:
            raise UsageError(f"{path} does not hold an online learner")
        learner, encoder = cls.__new__(cls), Encoder.described_by(about["encoder"])
        encoder.load_state_dict({name: tensors[f"encoder.{name}"] for name in encoder.state_dict()})
        settings = build(LearnerSettings, as_stored(LearnerSettings, about["learner"]), nest(changes.items()))
        learner._set_up(settings, encoder)
        learner._encode(about["classes"])
        learner._softmax = nn.Parameter(tensors["softmax"].to(learner.device, copy=True))
        learner.buffer.restore(tensors["images"], tensors["labels"], about["seen"])
        learner.updates = about["updates"]
        return learner


def _beginning(settings: LearnerSettings) -> tuple[LearnerSettings, Encoder]:
    """The settings, with the rate and the image size that suit `init_from`, and the first encoder."""
    model, image = settings.model.model_dump(), settings.image.model_dump()
    if settings.model.whiten or settings.model.features != "backbone":
        raise UsageError("model.whiten and model.features need a sample of all the images, which a stream lacks")
    if settings.method == "er":
        model["head"] = "none"
    old = load_encoder(settings.init_from) if settings.init_from else None
    is_pretrained = old is not None and (old.step is None or ":" in old.model.backbone or old.adapter is not None)
    rate = (0 if is_pretrained else _PAPER_RATE) if settings.lr is None else settings.lr
    if old:
        model |= old.model.of_backbone()
        if not rate and "size" not in settings.image.model_fields_set:  # a frozen network cannot learn another scale
            image["size"] = min(old.image.size, _LARGEST_DEFAULT_SIZE)
        image |= {"mean": old.image.mean, "std": old.image.std, "bands": image["bands"] or old.image.bands}
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(settings.seed)
        encoder = Encoder(build(ModelSettings, model), build(ImageSettings, image))
    if old:
        encoder.take_weights(old, str(settings.init_from))
    elif encoder.backbone.starts_from_data:
        raise UsageError(f"{model['backbone']} must see a sample of all the images first, so a stream needs init_from")
    sized = settings.image.model_copy(update={"size": image["size"]})
    return settings.model_copy(update={"lr": rate, "image": sized}), encoder


def as_pixels(images: Any, settings: ImageSettings) -> Tensor:
    """uint8 [B, size, size, 3]: the centre crops of a batch of Pillow images, paths, arrays or tensors."""
    if isinstance(images, Image.Image | str | os.PathLike) or getattr(images, "ndim", 4) != 4:
        raise UsageError("expected several images: a list, or an array [B, H, W, 3] or [B, 3, H, W]")
    crops = [*map(Transform(CentreCrop(settings)).pixels, images)]
    return torch.from_numpy(np.array(crops, np.uint8).reshape(-1, settings.size, settings.size, 3))


def as_labels(labels: Any, count: int, known: Sequence[Label]) -> list[Label]:
    if isinstance(labels, str) or not np.iterable(labels) or len(labels := list(labels)) != count:
        raise UsageError(f"expected a list of {count} labels, one for each image")
    plain = [label.item() if getattr(label, "ndim", None) == 0 else label for label in labels]
    if {type(label) for label in (*plain, *known[:1])} not in ({str}, {int}, {bool}, set()):
        raise UsageError("labels must be all text or all integers, like those that came before")
    return plain
