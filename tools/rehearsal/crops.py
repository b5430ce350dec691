"""Make as many small labelled images as ImageNet has out of a smaller set, in ImageNet's layout of shards."""

import io
import tarfile

import numpy as np
from PIL import Image, ImageOps

from dist_la.data.images.decode import decode
from dist_la.data.index import open_index
from dist_la.data.stream.plan import Route
from dist_la.data.stream.reader import read

SIDE, _PICTURE_SIDE = 24, 32
_OFFSETS = _PICTURE_SIDE - SIDE + 1
_PLACES = _OFFSETS**2 * 2  # of a crop in its picture: top, left, and mirrored or not
_IMAGES_PER_SHARD = 1252  # which gives ImageNet's 1,024 shards


def write_sets(source, out, num_train, num_test):
    """Write `out`/train and `out`/test. All images differ, and no test image is cut from a training picture."""
    index, random = open_index(str(source)), np.random.default_rng(0)
    num_tested = min(num_test, len(index) // 5)
    if not index.classes or (len(index) - num_tested) * _PLACES < num_train:
        raise SystemExit(f"{source} must hold at least {num_train * 5 // (4 * _PLACES) + 1:,} labelled images")
    ids = random.permutation(np.flatnonzero(index.labels >= 0))
    for name, part, count in (("test", ids[:num_tested], num_test), ("train", ids[num_tested:], num_train)):
        if (out / name).exists():
            continue
        part = np.sort(part[:count])
        pictures = [
            (np.asarray(ImageOps.fit(decode(content), (_PICTURE_SIDE, _PICTURE_SIDE))), index.labels[id])
            for id, content in read(index, Route.straight(index, part))
        ]
        crops = random.choice(len(pictures) * _PLACES, count, replace=False)
        (aside := out / f"{name}.partial").mkdir(parents=True, exist_ok=True)
        for shard, numbers in enumerate(np.array_split(crops, -(-count // _IMAGES_PER_SHARD))):
            samples = (_sample(number, *pictures[number // _PLACES]) for number in numbers.tolist())
            (aside / f"{name}-{shard:04}.tar").write_bytes(b"".join(samples) + bytes(1024))
        aside.rename(out / name)


def _sample(number, picture, label):
    top, left = divmod(number % _PLACES // 2, _OFFSETS)
    crop = picture[top : top + SIDE, left : left + SIDE][:, :: -1 if number % 2 else 1]
    Image.fromarray(crop).save(file := io.BytesIO(), "JPEG", quality=90)
    return _member(f"{number}.jpg", file.getvalue()) + _member(f"{number}.cls", b"%d" % label)


def _member(name, content):
    (header := tarfile.TarInfo(name)).size = len(content)
    return header.tobuf(tarfile.USTAR_FORMAT) + content + bytes(-len(content) % 512)
