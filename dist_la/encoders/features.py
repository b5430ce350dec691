"""The features of whatever a command was given as `data`: images, the folder of `embed`, or a list over either."""

import logging
from dataclasses import replace
from tempfile import TemporaryFile

import numpy as np

from dist_la.data.digests import content_digests
from dist_la.data.index import UNLABELLED, Index, cache_folder, number_classes, open_index
from dist_la.data.labels import require_labels, some
from dist_la.data.lists import read_labels
from dist_la.data.loader import LoaderSettings
from dist_la.data.locations import redact, split_list
from dist_la.encoders.extractor import Extractor
from dist_la.encoders.feature_cache import feature_blocks
from dist_la.encoders.stored_features import Features, StoredFeatures
from dist_la.errors import UsageError
from dist_la.runtime.world import World

log = logging.getLogger(__name__)

Data = Index | StoredFeatures
_MOST_BYTES_IN_MEMORY = 1 << 30


def open_data(source: str, world: World | None = None, reading: LoaderSettings | None = None) -> Data:
    """Find the keys and labels of a source, without embedding anything. Every rank calls this."""
    listed, images = split_list(source)
    if not StoredFeatures.lie_in(images):
        return open_index(source, world, reading)
    stored = StoredFeatures.open(images)
    if listed is None:
        return stored
    names, row_of = read_labels(listed, reading), {key: row for row, key in enumerate(stored.keys)}
    if unknown := [key for key in names if key not in row_of and key not in stored.unreadable]:
        raise UsageError(
            f"{redact(listed)} names {len(unknown)} images that {images} lacks: {some(unknown, 3)}. "
            f"The keys there are {some(stored.keys, 3)}"
        )
    if unreadable := {key: name for key, name in names.items() if key not in row_of}:
        log.warning("skipping %d images that `embed` could not read: %s", len(unreadable), some([*unreadable]))
    if not (keys := [key for key in names if key in row_of]):
        raise UsageError(f"`embed` could read none of the images in {redact(listed)}")
    part = stored.take(np.array([row_of[key] for key in keys]), [names[key] for key in keys])
    return replace(part, source=redact(source), ids=np.arange(len(keys)), unreadable=unreadable)


def features_of(
    extractor: Extractor, data: Data, layer: str, labelled_only: bool = False, ids: np.ndarray | None = None
) -> Features:
    """The features of the readable images of `data`. An image that this encoder has seen is not embedded again.

    `labelled_only` leaves out the images without a label, and refuses a source that has none. `ids`, which rise,
    choose some images. Every rank calls this, and they share the work, but only the main rank is sure to get rows.
    """
    ids = np.arange(len(data)) if ids is None else ids
    if labelled_only:
        if not data.classes:
            require_labels(data)
        ids = ids[data.labels[ids] != UNLABELLED]
    if isinstance(data, StoredFeatures):
        data.check(extractor.encoder, layer)
        unreadable = {key: name for key, name in data.unreadable.items() if name or not labelled_only}
        return replace(data if len(ids) == len(data) else data.take(ids), unreadable=unreadable)
    extractor.settle_range(data)
    found = _features_of_images(extractor, data if len(ids) == len(data) else data.take(ids), layer)
    return replace(found, ids=ids[found.ids])


def _features_of_images(extractor: Extractor, index: Index, layer: str) -> Features:
    digests = content_digests(index, extractor.world)
    vectors, readable = np.zeros((0, 0), np.float32), np.zeros(len(index), bool)
    for ids, block in feature_blocks(extractor, index, layer, digests):
        if not len(vectors):
            vectors = _allocate(len(index), block.shape[1])
        vectors[ids], readable[ids] = block, True
    kept = np.flatnonzero(readable)
    for row in np.flatnonzero(kept != np.arange(len(kept))).tolist():  # close the gaps, in place
        vectors[row] = vectors[kept[row]]
    labels, classes = number_classes([index.class_name(id) for id in kept.tolist()])
    keys = [index.key(id) for id in kept.tolist()]
    lost = np.flatnonzero(~readable).tolist() if extractor.world.is_main else []
    unreadable = {index.key(id): index.class_name(id) for id in lost}
    return Features(index.source, vectors[: len(kept)], kept, keys, labels, classes, digests[kept], unreadable)


def _allocate(num_rows: int, width: int) -> np.ndarray:
    """A large array lies in a nameless file beside the cache, since /tmp may be memory too."""
    if 4 * num_rows * width <= _MOST_BYTES_IN_MEMORY:
        return np.empty((num_rows, width), np.float32)
    try:
        cache_folder().mkdir(parents=True, exist_ok=True)
        with TemporaryFile(dir=cache_folder()) as file:
            for _ in range(0, 4 * num_rows * width, 1 << 24):  # a disk that fills under a mapped file kills the process
                file.write(bytes(1 << 24))
            file.flush()
            return np.memmap(file, np.float32, "r+", shape=(num_rows, width))
    except OSError as error:
        raise UsageError(
            f"cannot keep the features in {cache_folder()}: {error.strerror}. Set DIST_LA_CACHE to another folder"
        ) from None
