"""The geometry of a view, which loader workers cut: random crops and the centre crop."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from pydantic import Field

from dist_la.config import IfNotStored, Many, Settings, Share, as_stored, build
from dist_la.data.images import BOX, REMARKS, PixelSettings, decode
from dist_la.data.jpeg import PlainJpeg

Positive = Annotated[float, Field(gt=0)]
_LARGE_VIEW = 64  # from this side on, torch resizes faster than Pillow, for all its overhead
BOX_DRAWS = 23  # a place, a flip, and ten tries of an area and a ratio


class ImageSettings(PixelSettings):
    """How an image becomes the encoder's input."""

    size: int = Field(224, ge=8, le=4096)
    """The side of the centre crop, in pixels."""
    crop_fraction: float = Field(0.875, ge=0.1, le=1)
    """The share of the shorter side that the centre crop keeps."""
    interpolation: Literal["bilinear", "bicubic"] = "bilinear"
    """The filter that resizes images and crops."""
    mean: Many[float] = Field((0.485, 0.456, 0.406), min_length=3, max_length=3)
    """Subtracted from the red, green and blue values, which lie in [0, 1]."""
    std: Many[Positive] = Field((0.229, 0.224, 0.225), min_length=3, max_length=3)
    """Divides the red, green and blue values, once `mean` is subtracted."""
    reduce_jpeg: Annotated[bool, IfNotStored(False)] = True
    """Decode a JPEG that is far larger than its centre crop at a reduced scale, which is several times as fast."""

    @property
    def resample(self) -> Image.Resampling:
        return Image.Resampling[self.interpolation.upper()]

    @property
    def resized_side(self) -> int:
        """The length that an image's shorter side is given before the centre is cut out."""
        return math.floor(self.size / self.crop_fraction + 1e-6)

    def identity(self) -> dict[str, Any]:
        """The settings to record beside features and results. Those that are unset or off are left out."""
        return {name: value for name, value in self.model_dump(mode="json").items() if value}

    def differences(self, recorded: Mapping[str, Any]) -> list[str]:
        """The names of the settings that keep features with the `recorded` ones from standing beside this one's."""
        theirs = build(ImageSettings, as_stored(ImageSettings, recorded))
        # Features without a range are of 8-bit files, which no range changes.
        harmless = ("reduce_jpeg", "value_range") if theirs.value_range is None else ("reduce_jpeg",)
        return [name for name, value in theirs if name not in harmless and value != getattr(self, name)]


class AugmentSettings(Settings):
    """The training views. The defaults are the paper's."""

    size: int | None = Field(None, ge=8, le=4096)
    """The side of a training view; by default `image.size`."""
    min_area: float = Field(0.2, gt=0, le=1)
    """The smallest share of the image that a crop covers."""
    max_ratio: float = Field(4 / 3, ge=1)
    """The most that a crop's longer side exceeds its shorter."""
    flip: Share = 0.5
    """The chance of a horizontal flip."""
    grey: Share = 0.2
    """The chance that a view is turned grey."""
    jitter: Share = 1.0
    """The chance of changing a view's brightness, contrast, saturation and hue, in a random order."""
    brightness: Share = 0.4
    """Brightness is multiplied by a random factor within this distance of 1."""
    contrast: Share = 0.4
    """Contrast is multiplied by a random factor within this distance of 1."""
    saturation: Share = 0.4
    """Saturation is multiplied by a random factor within this distance of 1."""
    hue: float = Field(0.4, ge=0, le=0.5)
    """The largest shift of the hue, in turns of the colour wheel."""


class Views(Protocol):
    """Cuts `count` views of `size` pixels from an image, with `num_draws` uniform random numbers for each."""

    @property
    def count(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def num_draws(self) -> int: ...

    def cut(self, content: bytes, draws: list[list[float]], out: np.ndarray) -> tuple[str, ...]:
        """Fill `out` [count, size, size, 3] from a file, and return any remarks on it. Raises `Unreadable`."""


@dataclass(frozen=True)
class RandomCrops:
    """The distribution of torchvision's RandomResizedCrop and RandomHorizontalFlip."""

    augment: AugmentSettings
    image: ImageSettings
    count: int = 1
    num_draws = BOX_DRAWS

    @property
    def size(self) -> int:
        return self.augment.size or self.image.size

    @property
    def min_side(self) -> int:
        """The shortest side that a JPEG may be reduced to, so that even the smallest crop is not enlarged."""
        return math.ceil(self.size * math.sqrt(self.augment.max_ratio / self.augment.min_area))

    def cut(self, content: bytes, draws: list[list[float]], out: np.ndarray) -> tuple[str, ...]:
        if self.size < _LARGE_VIEW or not (jpeg := _at_full_scale(content, self.min_side)):
            image = picture_of(content, self.min_side, self.image)
            out[:] = self(image, draws)
            return image.info.get(REMARKS, ())
        boxes = [random_box(jpeg.width, jpeg.height, self.augment, each) for each in draws]
        values = jpeg.top_rows(max(top + height for _, top, _, height, _ in boxes))
        for view, (left, top, width, height, flipped) in zip(out, boxes, strict=True):
            view[:] = self._resized(values[top : top + height, left : left + width].copy(), flipped)
        return ()

    def __call__(self, image: Image.Image, draws: list[list[float]]) -> list[np.ndarray]:
        """A view [size, size, 3] of an RGB image for each list of `num_draws` random numbers."""
        views = []
        for each in draws:
            left, top, width, height, flipped = random_box(image.width, image.height, self.augment, each)
            box = left, top, left + width, top + height
            if self.size < _LARGE_VIEW:
                view = image.resize((self.size, self.size), self.image.resample, box)
                views.append(pixels(view.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if flipped else view))
            else:
                views.append(self._resized(pixels(image.crop(box)).copy(), flipped))
        return views

    def _resized(self, crop: np.ndarray, flipped: int) -> np.ndarray:
        """Resize [H, W, 3] with Pillow's filters, by torch's vectorised code."""
        image = torch.from_numpy(crop)[None].permute(0, 3, 1, 2)
        view = F.interpolate(image, self.size, mode=self.image.interpolation, antialias=True)
        return (view.flip(3) if flipped else view)[0].permute(1, 2, 0).numpy()


def random_box(full_width: int, full_height: int, augment: AugmentSettings, draws: list[float]) -> tuple[int, ...]:
    """Left, top, width, height, and whether to flip. If no try fits into the image, the largest central crop."""
    across, down, flip, *tries = draws
    least, most_ratio, flipped = augment.min_area, augment.max_ratio, flip < augment.flip
    for a, b in zip(tries[::2], tries[1::2], strict=True):
        area, ratio = full_width * full_height * (least + a * (1 - least)), most_ratio ** (2 * b - 1)
        width, height = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if 0 < width <= full_width and 0 < height <= full_height:
            left, top = int(across * (full_width - width + 1)), int(down * (full_height - height + 1))
            return left, top, width, height, flipped
    width, height = min(full_width, round(full_height * most_ratio)), min(full_height, round(full_width * most_ratio))
    return (full_width - width) // 2, (full_height - height) // 2, width, height, flipped


@dataclass(frozen=True)
class CentreCrop:
    """torchvision's Resize and CenterCrop. With `count` 10: the corners and the centre, and their mirror images."""

    image: ImageSettings
    count: Literal[1, 10] = 1
    num_draws = 0

    @property
    def size(self) -> int:
        return self.image.size

    @property
    def min_side(self) -> int | None:
        """The shortest side that a JPEG may be reduced to. It leaves the last step of shrinking to a proper filter."""
        return math.ceil(1.25 * self.image.resized_side) if self.image.reduce_jpeg else None

    def cut(self, content: bytes, draws: list[list[float]], out: np.ndarray) -> tuple[str, ...]:
        image = picture_of(content, self.min_side, self.image)
        out[:] = self._crops(image, image.info.get(BOX))
        return image.info.get(REMARKS, ())

    def of_file(self, content: bytes) -> np.ndarray:
        """[size, size, 3] the centre crop of an image file, as the loader cuts it. Raises `Unreadable`."""
        self.cut(content, [], out := np.empty((self.count, self.size, self.size, 3), np.uint8))
        return out[0]

    def __call__(self, image: Image.Image, draws: list[list[float]]) -> list[np.ndarray]:
        """`count` views [size, size, 3] of an RGB image. Nothing is random, so `draws` may be empty."""
        return self._crops(image, None)

    def _crops(self, image: Image.Image, box: tuple[float, float, float, float] | None) -> list[np.ndarray]:
        """The views of the part of `image` within `box`, which is all of it by default."""
        size, short, box = self.size, self.image.resized_side, box or (0, 0, *image.size)
        sides = box[2] - box[0], box[3] - box[1]
        width, height = (int(side * short // min(sides)) for side in sides)
        right, bottom = width - size, height - size
        corners = [(round(right / 2), round(bottom / 2)), (0, 0), (right, 0), (0, bottom), (right, bottom)]
        corners = corners[: self.count]
        if width * height > 64 * short**2:  # resizing all of a thin strip could take gigabytes
            x, y = image.width / width, image.height / height
            boxes = [
                (a * x, b * y, min((a + size) * x, image.width), min((b + size) * y, image.height)) for a, b in corners
            ]
            views = [pixels(image.resize((size, size), self.image.resample, each)) for each in boxes]
        else:
            whole = pixels(image.resize((width, height), self.image.resample, box))
            views = [whole[top : top + size, left : left + size] for left, top in corners]
        return views if self.count == 1 else views + [view[:, ::-1] for view in views]


def _at_full_scale(content: bytes, min_side: int | None) -> PlainJpeg | None:
    """The file, if it is a plain JPEG that is too small to be decoded at a reduced scale."""
    jpeg = PlainJpeg.of(content)
    return None if jpeg and min_side and min(jpeg.width, jpeg.height) >= 2 * min_side else jpeg


def picture_of(content: bytes, min_side: int | None, settings: ImageSettings) -> Image.Image:
    """What `decode` gives, in half the time for a tiny JPEG."""
    if jpeg := _at_full_scale(content, min_side):
        return Image.fromarray(jpeg.top_rows(jpeg.height))
    return decode(content, min_side, settings)


def pixels(image: Image.Image) -> np.ndarray:
    """[H, W, 3] of an RGB image, with less overhead than `np.asarray`."""
    return np.frombuffer(image.tobytes(), np.uint8).reshape(image.height, image.width, 3)
