"""`dist-la duplicates`: list exact and near copies, within one source or between two."""

import logging
from collections.abc import Sequence
from html import escape
from pathlib import Path
from typing import Any

import numpy as np

from dist_la.config.explore import DuplicateSettings
from dist_la.data.digests import NO_DIGEST
from dist_la.errors import UsageError
from dist_la.features.nearest import UnitRows
from dist_la.features.of_images import Features
from dist_la.measures.pairs import copies_among, nearest_pairs
from dist_la.pages.thumbnails import Pictures
from dist_la.runtime.context import Context
from dist_la.runtime.messages import printable
from dist_la.storage import outputs
from dist_la.storage.tables import write_table
from dist_la.stored.feature_space import FeatureSpace
from dist_la.stored.given_data import Data, open_data

log = logging.getLogger(__name__)

HEADER = ("key", "match", "cosine")
_SHOWN_PAIRS, _SHOWN_SIDE = 120, 192  # of each kind, exact and near

Pair = tuple[int, int, float]  # a row of `data`, the row of its match, and their cosine


class Duplicates(list[dict[str, Any]]):
    summary = ""

    def describe(self) -> str:
        lines = [f"  {row['cosine']:6.3f}  {printable(row['key'])}  {printable(row['match'])}" for row in self[:10]]
        return "\n".join([self.summary, *lines, *["  ... The file that `out` names has all pairs"] * (len(self) > 10)])


def check(settings: DuplicateSettings, context: Context) -> tuple[FeatureSpace, list[Data]]:
    sources = [source for source in (settings.data.source, settings.against) if source]
    if settings.out:
        if settings.out == (sheet := settings.out.with_suffix(".html")):
            raise UsageError(f"`out` names the CSV file, such as {sheet.with_suffix('.csv').name}")
        for path in (settings.out, sheet):
            outputs.check(path, "duplicates", sources)
    sets = [open_data(source, context.world, settings.data) for source in sources]
    return FeatureSpace.open(settings, settings.data, sets, context.world), sets


def run(settings: DuplicateSettings, context: Context) -> Duplicates:
    space, sets = check(settings, context)
    features = [space.features(data) for data in sets]
    pictures = [Pictures.find(space.extractor, *each) for each in zip(sets, features, strict=True)]
    first, second = features[0], features[-1]  # the same, without `against`
    exact, near = _exact_copies(first, second), _near_copies(features, pictures, settings.min_cosine)

    result = Duplicates(
        dict(zip(HEADER, (first.key(row), second.key(match), round(cosine, 4)), strict=True))
        for row, match, cosine in exact + near
    )
    num_exact, num_all = len(exact), len({row for row, _, _ in exact + near})
    where = "an earlier one" if first is second else f"one in {second.source}"
    result.summary = (
        f"{num_all:,} of the {len(first):,} images in {first.source} match {where}: "
        f"{num_exact:,} exactly, and {num_all - num_exact:,} nearly"
    )
    if settings.out:
        write_table(settings.out, HEADER, [list(row.values()) for row in result], "duplicates")
        sheet, kinds = settings.out.with_suffix(".html"), {"Near copies": near, "Exact copies": exact}
        _write_sheet(sheet, result.summary, kinds, features, pictures)
        log.info("the pairs are in %s, and their pictures in %s", settings.out, sheet)
    return result


def _first_copies(features: Features) -> np.ndarray:
    """[N] for each row, the first row with the same file."""
    _, first, inverse = np.unique(features.digests, return_index=True, return_inverse=True)
    return np.where(features.digests == NO_DIGEST, np.arange(len(features)), first[inverse])


def _exact_copies(first: Features, second: Features) -> list[Pair]:
    """Each copy is paired with the first one only, so that a thousand copies make a thousand pairs."""
    digests, earliest = np.unique(second.digests, return_index=True)
    matches = earliest[np.searchsorted(digests, first.digests).clip(max=len(digests) - 1)]
    found = (second.digests[matches] == first.digests) & (first.digests != NO_DIGEST)
    if first is second:
        found &= matches != np.arange(len(first))
    return [(row, int(matches[row]), 1.0) for row in np.flatnonzero(found).tolist()]


def _near_copies(features: Sequence[Features], pictures: Sequence[Pictures], min_cosine: float | None) -> list[Pair]:
    """The most alike first. Of a file's exact copies, only the first is searched for."""
    first, second = features[0], features[-1]
    vectors, firsts = [UnitRows(each.vectors) for each in features], list(map(_first_copies, features))
    pairs = nearest_pairs(vectors[0], np.unique(firsts[0]), vectors[-1], np.unique(firsts[-1]))
    digests = first.digests[pairs.rows]
    pairs = pairs.where((digests != second.digests[pairs.matches]) | (digests == NO_DIGEST))
    if min_cosine is not None:
        pairs = pairs.where(pairs.cosines >= min_cosine - 1e-6)
    else:
        pairs = copies_among(pairs, pictures[0], pictures[-1])
        if not all(each.are_complete for each in pictures):
            log.warning("without their pictures, images are judged by features alone, which misses more near copies")
    found = list(zip(pairs.rows.tolist(), pairs.matches.tolist(), pairs.cosines.clip(max=1).tolist(), strict=True))
    if first is not second:  # each image of `data` must be named, also one that repeats another
        repeats: dict[int, list[int]] = {}
        for row in np.flatnonzero(firsts[0] != np.arange(len(first))).tolist():
            repeats.setdefault(int(firsts[0][row]), []).append(row)
        found += [(repeat, match, cosine) for row, match, cosine in found for repeat in repeats.get(row, ())]
    return sorted(found, key=lambda pair: (-pair[2], pair[0], pair[1]))


_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>Duplicates</title>
<style>
:root { color-scheme: light dark }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 1300px; margin: 2rem auto; padding: 0 1rem;
       overflow-wrap: anywhere }
section { display: grid; grid-template-columns: repeat(auto-fill, minmax(280px, 1fr)); gap: 1rem }
figure { display: grid; grid-template-columns: 1fr 1fr; gap: .3rem .5rem; align-content: start; margin: 0;
         padding: .6rem; border: 1px solid #8884; border-radius: 8px; font-size: 12px }
img { width: 100%; aspect-ratio: 1; object-fit: contain; background: #8882 }
figcaption { grid-column: span 2; font-weight: 600 }
</style>
<h1>Duplicates</h1>"""


def _write_sheet(
    path: Path, summary: str, kinds: dict[str, list[Pair]], features: Sequence[Features], pictures: Sequence[Pictures]
) -> None:
    """A page that loads nothing and runs nothing. Of many pairs, it shows an even choice from first to last."""
    lines = [_HEAD, f"<p>{escape(summary)}. Each pair has the image on the left, and its match on the right.</p>"]
    for kind, pairs in ((kind, pairs) for kind, pairs in kinds.items() if pairs):
        shown = [pairs[place] for place in np.unique(np.linspace(0, len(pairs) - 1, _SHOWN_PAIRS).round().astype(int))]
        left = pictures[0].inline([row for row, _, _ in shown], _SHOWN_SIDE)
        right = pictures[-1].inline([match for _, match, _ in shown], _SHOWN_SIDE)
        lines.append(f"<h2>{kind}: {len(shown):,} of {len(pairs):,} pairs</h2>\n<section>")
        for row, match, cosine in shown:
            sources = left.get(row), right.get(match)
            images = "".join(f'<img alt="" src="{each}">' if each else "<i>no picture</i>" for each in sources)
            keys = "".join(f"<span>{escape(key)}</span>" for key in (features[0].key(row), features[-1].key(match)))
            lines.append(f"<figure><figcaption>cosine {cosine:.4f}</figcaption>{images}{keys}</figure>")
        lines.append("</section>")
    with outputs.writing(path, "duplicates") as aside:
        aside.write_text("\n".join([*lines, "</html>\n"]), encoding="utf-8", errors="replace")
