"""Cut the network's views from an image, in the loader's workers: random crops, the centre crop or all of it."""

import math
from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

from dist_la.config.images import AugmentSettings, ImageSettings
from dist_la.data.images.decode import BOX, REMARKS, AnyImage, as_shown, decode_input
from dist_la.data.images.jpeg import PlainJpeg
from dist_la.data.images.stack import Stack

_LARGE_VIEW = 64  # from this side on, torch resizes faster than Pillow, for all its overhead
_SHAPE_BYTES = 4  # of the height and width that stand before a whole image's pixels
BOX_DRAWS = 23  # a place, a flip, and ten tries of an area and a ratio


class Views(Protocol):
    """Cuts `count` views of `size` pixels from an image, with `num_draws` uniform random numbers for each."""

    @property
    def count(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def num_draws(self) -> int: ...
    @property
    def image(self) -> ImageSettings: ...

    def cut(self, content: bytes, draws: list[list[float]], out: np.ndarray) -> tuple[str, ...]:
        """Fill `out` [count, size, size, channels] from a file, and return any remarks on it. Raises `Unreadable`."""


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
        if self.size < _LARGE_VIEW or not (jpeg := _at_full_scale(content, self.min_side, self.image)):
            image = input_of(content, self.min_side, self.image)
            out[:] = self(image, draws)
            return image.info.get(REMARKS, ())
        boxes = [self._box(jpeg.width, jpeg.height, each) for each in draws]
        values = jpeg.top_rows(max(top + height for _, top, _, height, _ in boxes))
        for view, (left, top, width, height, flipped) in zip(out, boxes, strict=True):
            view[:] = self._resized(values[top : top + height, left : left + width].copy(), flipped)
        return ()

    def __call__(self, image: AnyImage, draws: list[list[float]]) -> list[np.ndarray]:
        """A view [size, size, channels] of the image for each list of `num_draws` random numbers."""
        views = []
        for each in draws:
            left, top, width, height, flipped = self._box(image.width, image.height, each)
            box = left, top, left + width, top + height
            if isinstance(image, Stack):
                values = image.resize((self.size, self.size), resampling(self.image), box).values
                views.append(values[:, ::-1] if flipped else values)
            elif self.size < _LARGE_VIEW:
                view = image.resize((self.size, self.size), resampling(self.image), box)
                views.append(pixels(view.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if flipped else view))
            else:
                views.append(self._resized(pixels(image.crop(box)).copy(), flipped))
        return views

    def _box(self, width: int, height: int, draws: list[float]) -> tuple[int, ...]:
        return random_box(width, height, self.augment, draws, anywhere=self.image.framing == "whole")

    def _resized(self, crop: np.ndarray, flipped: int) -> np.ndarray:
        """Resize [H, W, 3] with Pillow's filters, by torch's vectorised code."""
        image = torch.from_numpy(crop)[None].permute(0, 3, 1, 2)
        view = F.interpolate(image, self.size, mode=self.image.interpolation, antialias=True)
        return (view.flip(3) if flipped else view)[0].permute(1, 2, 0).numpy()


def random_box(
    full_width: int, full_height: int, augment: AugmentSettings, draws: list[float], anywhere: bool = False
) -> tuple[int, ...]:
    """Draw a random crop from the uniform `draws`, as its left, top, width, height and whether to flip it.

    If none of the ten tries fits, as in a long image, the largest crop is taken: from the centre, or from `anywhere`.
    """
    across, down, flip, *tries = draws
    least, most_ratio, flipped = augment.min_area, augment.max_ratio, flip < augment.flip
    for a, b in zip(tries[::2], tries[1::2], strict=True):
        area, ratio = full_width * full_height * (least + a * (1 - least)), most_ratio ** (2 * b - 1)
        width, height = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if 0 < width <= full_width and 0 < height <= full_height:
            left, top = int(across * (full_width - width + 1)), int(down * (full_height - height + 1))
            return left, top, width, height, flipped
    width, height = min(full_width, round(full_height * most_ratio)), min(full_height, round(full_width * most_ratio))
    across, down = (across, down) if anywhere else (0.5, 0.5)
    return int(across * (full_width - width)), int(down * (full_height - height)), width, height, flipped


@dataclass(frozen=True)
class CentreCrop:
    """torchvision's Resize and CenterCrop. With `count` 10: the corners and the centre, and their mirror images.

    With the framing `squash` or `border`, the image is first stretched or padded to a square, as timm does.
    """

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
        image = input_of(content, self.min_side, self.image)
        out[:] = self(image, draws)
        return image.info.get(REMARKS, ())

    def of_file(self, content: bytes) -> np.ndarray:
        """[size, size, 3] the centre crop of an image file's RGB picture. Raises `Unreadable`."""
        return self(picture_of(content, self.min_side, self.image), [])[0].copy()

    def __call__(self, image: AnyImage, draws: list[list[float]]) -> list[np.ndarray]:
        """`count` views [size, size, channels] of the image. Nothing is random, so `draws` may be empty."""
        size, short, box = self.size, self.image.resized_side, image.info.get(BOX) or (0, 0, *image.size)
        sides = box[2] - box[0], box[3] - box[1]
        if self.image.framing in ("squash", "border"):
            square, fitted = [short, short], [max(1, round(side * short / max(sides))) for side in sides]
            image = _on_canvas(image, box, fitted if self.image.framing == "border" else square, square, self.image)
            box, sides = (0, 0, short, short), (short, short)
        width, height = (int(side * short // min(sides)) for side in sides)
        right, bottom = width - size, height - size
        corners = [(round(right / 2), round(bottom / 2)), (0, 0), (right, 0), (0, bottom), (right, bottom)]
        corners = corners[: self.count]
        if width * height > 64 * short**2:  # resizing all of a thin strip could take gigabytes
            x, y = image.width / width, image.height / height
            boxes = [
                (a * x, b * y, min((a + size) * x, image.width), min((b + size) * y, image.height)) for a, b in corners
            ]
            views = [pixels(image.resize((size, size), resampling(self.image), each)) for each in boxes]
        else:
            whole = pixels(image.resize((width, height), resampling(self.image), box))
            views = [whole[top : top + size, left : left + size] for left, top in corners]
        return views if self.count == 1 else views + [view[:, ::-1] for view in views]


@dataclass(frozen=True)
class WholeImage:
    """All of an image, in its own shape and with at most the area of the centre crop, so at about the same cost.

    Both sides are multiples of `step`, which suits a transformer's patches and leaves a batch few different shapes.
    With `augment`, the views are `count` random crops of that same shape.

    The loader's arrays are square, so `cut` lays a view flat in its array, behind its height and width.
    """

    image: ImageSettings
    step: int
    fewest_steps: int  # along the shorter side. A thinner image is padded
    augment: AugmentSettings | None = None
    count: int = 1
    num_draws = BOX_DRAWS

    @property
    def size(self) -> int:
        return self.image.size + 1

    @property
    def min_side(self) -> int | None:
        return (RandomCrops(self.augment, self.image) if self.augment else CentreCrop(self.image)).min_side

    def sides(self, width: float, height: float) -> tuple[list[int], list[int]]:
        """Return the width and height to resize such an image to, and those of its view after any padding."""
        ratio, steps = max(width, height) / min(width, height), self.image.size // self.step
        wanted = round(steps / math.sqrt(ratio))
        across = max(wanted, self.fewest_steps)
        short, long = across * self.step, min(round(across * ratio), steps**2 // across) * self.step
        filled = short if across == wanted else min(short, max(1, round(long / ratio)))
        return ([long, filled], [long, short]) if width >= height else ([filled, long], [short, long])

    def __call__(self, image: AnyImage, draws: list[list[float]]) -> list[np.ndarray]:
        """`count` views [H, W, channels] of the image. Without `augment`, `draws` may be empty."""
        left, top, right, bottom = box = image.info.get(BOX) or (0, 0, *image.size)
        sides = self.sides(right - left, bottom - top)
        if not self.augment:
            return [pixels(_on_canvas(image, box, *sides, self.image))]
        views, scale = [], np.array(image.size * 2) / 1024
        for each in draws:  # a box in a square, stretched as the image is
            left, top, width, height, flipped = random_box(1024, 1024, self.augment, each)
            part = tuple(scale * (left, top, left + width, top + height))
            views.append(pixels(_on_canvas(image, part, *sides, self.image))[:, :: -1 if flipped else 1])
        return views

    def cut(self, content: bytes, draws: list[list[float]], out: np.ndarray) -> tuple[str, ...]:
        image = input_of(content, self.min_side, self.image)
        for array, view in zip(out, self(image, draws), strict=True):
            shape = np.array(view.shape[:2], np.uint16).view(np.uint8)
            array.reshape(-1)[: _SHAPE_BYTES + view.size] = np.concatenate([shape, view], axis=None)
        return image.info.get(REMARKS, ())

    def unpack(self, arrays: np.ndarray) -> list[np.ndarray]:
        """Recover the views [H, W, C] that `cut` has stored in `arrays` [n, size, size, C]. Zeros give a square."""
        rows, count = arrays.reshape(len(arrays), -1), arrays.shape[3]
        shapes = [[side or self.image.size for side in row[:_SHAPE_BYTES].view(np.uint16).tolist()] for row in rows]
        flat = zip(rows[:, _SHAPE_BYTES:], shapes, strict=True)
        return [row[: h * w * count].reshape(h, w, count) for row, (h, w) in flat]


def _on_canvas(
    image: AnyImage, box: tuple[float, ...], sides: list[int], canvas: list[int], settings: ImageSettings
) -> AnyImage:
    """The `box` of an image, resized to `sides`, in the middle of a `canvas` that has the network's mean colour."""
    resized = image.resize(sides, resampling(settings), box)  # type: ignore[arg-type]
    if sides == canvas:
        return resized
    values, left, top = pixels(resized), (canvas[0] - sides[0]) // 2, (canvas[1] - sides[1]) // 2
    padded = np.full(
        (canvas[1], canvas[0], values.shape[2]), np.resize(settings.mean_colour, values.shape[2]), np.uint8
    )
    padded[top : top + sides[1], left : left + sides[0]] = values
    return Stack(padded) if isinstance(image, Stack) else Image.fromarray(padded)


def _at_full_scale(content: bytes, min_side: int | None, settings: ImageSettings) -> PlainJpeg | None:
    """The file, if it is a plain JPEG that is too small to be decoded at a reduced scale."""
    jpeg = PlainJpeg.of(content) if settings.keeps_pictures else None
    return None if jpeg and min_side and min(jpeg.width, jpeg.height) >= 2 * min_side else jpeg


def picture_of(content: bytes, min_side: int | None, settings: ImageSettings) -> Image.Image:
    """Like `decode`, but twice as fast for a small JPEG."""
    return as_shown(input_of(content, min_side, settings))


def input_of(content: bytes, min_side: int | None, settings: ImageSettings) -> AnyImage:
    """Like `decode_input`, but twice as fast for a small JPEG."""
    if jpeg := _at_full_scale(content, min_side, settings):
        return Image.frombytes("RGB", (jpeg.width, jpeg.height), jpeg.top_rows(jpeg.height).data)
    return decode_input(content, min_side, settings)


def pixels(image: AnyImage) -> np.ndarray:
    """[H, W, channels] of the image, with less overhead than `np.asarray`."""
    if isinstance(image, Stack):
        return image.values
    return np.frombuffer(image.tobytes(), np.uint8).reshape(image.height, image.width, 3)


def resampling(image: ImageSettings) -> Image.Resampling:
    return Image.Resampling[image.interpolation.upper()]
