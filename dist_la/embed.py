"""`dist-la embed`: the features of a source, in its order, written as they come."""

import logging
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path

import numpy as np

from dist_la.config import Location
from dist_la.data.index import Index, open_index
from dist_la.encoder import load_shared
from dist_la.errors import UsageError
from dist_la.features import EncoderJobSettings, Extractor, SourceSettings
from dist_la.runtime import files
from dist_la.runtime.launch import join
from dist_la.runtime.tables import write_table
from dist_la.runtime.watchdog import enter_phase
from dist_la.stored_features import ABOUT, ITEMS, VECTORS, provenance

log = logging.getLogger(__name__)

_HEADER_BYTES = 128  # of any two-dimensional .npy file
_UNFINISHED = ".embedding"


class EmbedSettings(EncoderJobSettings):
    out: Location
    """The folder for features.npy, items.csv and features.json."""
    layer: str = "pooled"
    """pooled, embedding, or a feature map (conv1, ...), which is averaged."""
    data: SourceSettings


def embed(settings: EmbedSettings) -> None:
    out, layer = settings.out, settings.layer
    with join(settings) as world, files.locked(out) if world.is_main else nullcontext():
        encoder, _ = load_shared(settings.encoder, settings.image.model_dump(exclude_none=True), world)
        encoder.check_layers([layer])
        index = open_index(settings.data.source, world)
        about = {**provenance(encoder, layer), "data": index.fingerprint}
        if world.share(world.is_main and _is_done(out, about)):
            log.info("%s already holds these features", out)
            return
        extractor = Extractor(encoder, world, settings.data, settings.precision, settings.batch_size)
        batches = (
            (world.concatenate(ids)[0].cpu().numpy(), world.concatenate(vectors[layer])[0].cpu().numpy())
            for ids, vectors in extractor.batches(index, [layer])
        )
        if world.is_main:
            _write(out, batches, index, {**about, "encoder": settings.encoder})
        else:
            for _ in batches:
                pass
            enter_phase("writing features", unbounded=True)


def _is_done(out: Path, about: dict[str, object]) -> bool:
    """Other features in the folder are never overwritten; the remains of an interrupted `embed` are."""
    if (out / ABOUT).exists() and about.items() <= files.read_json(out / ABOUT).items():
        return True
    if not (out / _UNFINISHED).exists() and any((out / name).exists() for name in (ABOUT, VECTORS, ITEMS)):
        raise UsageError(f"{out} holds other features. Delete them, or choose another `out`")
    files.remove_partial_files(out)
    return False


def _write(out: Path, batches: Iterator[tuple[np.ndarray, np.ndarray]], index: Index, about: dict[str, object]) -> None:
    written, width = np.zeros(len(index), bool), 0
    files.write_text(out / _UNFINISHED, "")
    with files.written_aside(out / VECTORS) as aside, aside.open("w+b") as file:
        for ids, vectors in batches:
            written[ids], width = True, vectors.shape[1]
            for id, vector in zip(ids.tolist(), vectors, strict=True):
                file.seek(_HEADER_BYTES + id * vector.nbytes)
                file.write(vector.tobytes())
        enter_phase("writing features", unbounded=True)
        kept = np.flatnonzero(written)
        for row in np.flatnonzero(kept != np.arange(len(kept))).tolist():  # close the gaps of unreadable images
            file.seek(_HEADER_BYTES + int(kept[row]) * 4 * width)
            content = file.read(4 * width)
            file.seek(_HEADER_BYTES + row * 4 * width)
            file.write(content)
        file.truncate(_HEADER_BYTES + len(kept) * 4 * width)
        file.seek(0)
        np.lib.format.write_array_header_1_0(
            file, {"descr": "<f4", "fortran_order": False, "shape": (len(kept), width)}
        )
        assert file.tell() == _HEADER_BYTES
    write_table(out / ITEMS, ["key", "label"], ([index.key(id), index.class_name(id)] for id in kept.tolist()))
    files.write_json(out / ABOUT, {**about, "images": len(kept), "unreadable": len(index) - len(kept)})
    files.remove(out / _UNFINISHED)
    log.info("wrote %d × %d features to %s", len(kept), width, out)
