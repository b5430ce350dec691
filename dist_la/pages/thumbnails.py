"""The pictures behind rows of features, for the pages that show them and for comparing pixels."""

import base64
import io
import logging
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import TypeVar

import numpy as np
import torch
from PIL import Image

from dist_la.config.locations import from_storage
from dist_la.data.images.decode import Unreadable
from dist_la.data.images.views import picture_of
from dist_la.data.index import Index, open_index
from dist_la.data.labels.lists import ABSENT
from dist_la.data.stream.loader import decode_each
from dist_la.data.stream.plan import Route
from dist_la.data.stream.reader import Content, read
from dist_la.encoders.extractor import Extractor
from dist_la.errors import UsageError
from dist_la.features.of_images import Features
from dist_la.runtime.progress import Progress
from dist_la.runtime.watchdog import enter_phase
from dist_la.stored.given_data import Data

log = logging.getLogger(__name__)

T = TypeVar("T")
_FILES_AT_ONCE, _LOSSLESS_PIXELS = 64, 96 * 96


@dataclass(frozen=True)
class Pictures:
    extractor: Extractor  # its encoder says how deep and many-band files become pictures
    index: Index | None  # None if the images cannot be reached
    ids: np.ndarray  # [N] in `index` for each row of the features, or ABSENT

    @classmethod
    def find(cls, extractor: Extractor, data: Data, features: Features, moved: str | None = None) -> "Pictures":
        """`embed`'s folder names the source of its images. `moved` says where they are now, and must be right."""
        if isinstance(data, Index):
            return cls(extractor, data, features.ids)
        try:
            if not (moved or "source" in data.about):
                raise UsageError("it does not say where they lie")
            index = open_index(moved or from_storage(data.about["source"], "source"), reading=extractor.loader)
            id_of = {key: id for id, key in enumerate(index.keys())}
            if not any(key in id_of for key in features.keys):
                raise UsageError(f"{index.source} has no image with a key such as {features.key(0)}")
        except UsageError as error:
            if moved:
                raise
            log.warning("the images of %s cannot be reached: %s", data.source, error)
            return cls(extractor, None, np.full(len(features), ABSENT))
        return cls(extractor, index, np.array([id_of.get(key, ABSENT) for key in features.keys]))

    @property
    def are_complete(self) -> bool:
        return bool((self.ids != ABSENT).all())

    def make(self, rows: Iterable[int], min_side: int, convert: Callable[[Image.Image], T]) -> dict[int, T]:
        """What `convert` makes of each row's picture, which may be reduced to `min_side`. Some rows may have none."""
        row_of = {int(self.ids[row]): row for row in rows if self.ids[row] != ABSENT}
        if self.index is None or not row_of:
            return {}

        def made(contents: Sequence[Content], place: int) -> T | None:
            try:
                if isinstance(content := contents[place], Unreadable):
                    raise content
                return convert(picture_of(content, min_side, self.extractor.encoder.image))
            except Unreadable:
                return None

        found: dict[int, T] = {}
        with (
            closing(read(self.index, Route.straight(self.index, np.array(sorted(row_of))))) as files,
            Progress("pictures", len(row_of), unit="image") as progress,
        ):
            while batch := dict(islice(files, _FILES_AT_ONCE)):
                enter_phase("reading pictures")
                contents = list(batch.values())
                results = decode_each(partial(made, contents), contents, torch.get_num_threads())
                found |= {row_of[id]: each for id, each in zip(batch, results, strict=True) if each is not None}
                progress.advance(len(batch))
        return found

    def inline(self, rows: Iterable[int], side: int) -> dict[int, str]:
        """Each row's whole picture as a `data:` address, no larger than `side` pixels."""

        def address(picture: Image.Image) -> str:
            picture.thumbnail((side, side))
            picture.info.clear()  # a page may be passed on, and must not carry a camera's records
            kind = "png" if picture.width * picture.height <= _LOSSLESS_PIXELS else "jpeg"
            picture.save(content := io.BytesIO(), kind, quality=85)
            return f"data:image/{kind};base64,{base64.b64encode(content.getvalue()).decode()}"

        return self.make(rows, side, address)
