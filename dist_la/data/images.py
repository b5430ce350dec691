"""From an image file's bytes to the upright RGB picture that a viewer would show."""

import io
import warnings

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".ppm", ".pgm", ".avif")
MAX_PIXELS = 160_000_000
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF")  # not EPS, which would run Ghostscript

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PIXELS is the limit here


class Unreadable(Exception):
    """One image cannot be used. The job names it and goes on."""


def is_image_name(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def is_clutter(path: str) -> bool:
    """Whether it is, or lies in, something that operating systems and editors leave behind."""
    return any(
        (part.startswith(".") and part not in (".", "..")) or part in ("__MACOSX", "@eaDir") for part in path.split("/")
    )


def open_image(content: bytes) -> Image.Image:
    """Read the header only. The content decides the format, whatever the file was called."""
    try:
        image = Image.open(io.BytesIO(content), formats=_FORMATS)
    except UnidentifiedImageError:
        raise Unreadable("not an image in a known format") from None
    except Exception as error:  # Pillow's parsers raise many kinds
        raise Unreadable(str(error)) from None
    if image.width * image.height > MAX_PIXELS:
        raise Unreadable(f"{image.width} × {image.height} is over the limit of {MAX_PIXELS:,} pixels")
    return image


def decode(content: bytes, min_side: int | None = None) -> Image.Image:
    """With `min_side`, a JPEG may come at 1/2, 1/4 or 1/8 of its size, but with no side shorter than that."""
    image = open_image(content)
    try:
        if min_side and min(image.size) >= 2 * min_side:
            image.draft(None, (min_side, min_side))
        image.load()
        return as_rgb(image)
    except Exception as error:
        raise Unreadable(str(error)) from None


def as_rgb(image: Image.Image) -> Image.Image:
    if image.format == "TIFF" or "exif" in image.info or "xmp" in image.info:
        image = ImageOps.exif_transpose(image) if image.getexif().get(ExifTags.Base.Orientation, 1) != 1 else image
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    elif image.mode == "F":
        values = np.nan_to_num(np.asarray(image))
        image = Image.fromarray((values * (255 if values.max() <= 1 else 1)).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
