"""Pictures that a page holds itself, so that it can be passed on as one file."""

import base64
import io
from collections.abc import Iterable

from dist_la.data.images.views import picture_of
from dist_la.data.pictures import Pictures

_LOSSLESS_PIXELS = 96 * 96


def inline(pictures: Pictures, rows: Iterable[int], side: int) -> dict[int, str]:
    """Each readable row's whole picture as a `data:` address, no larger than `side` pixels."""

    def address(file: bytes) -> str:
        picture = picture_of(file, side, pictures.settings)
        picture.thumbnail((side, side))
        picture.info.clear()  # a camera's records must not be passed on
        kind = "png" if picture.width * picture.height <= _LOSSLESS_PIXELS else "jpeg"
        picture.save(content := io.BytesIO(), kind, quality=85)
        return f"data:image/{kind};base64,{base64.b64encode(content.getvalue()).decode()}"

    return pictures.convert(rows, address)
