"""label.html: one file with the pictures, the style and the script, which needs no server and loads nothing."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from string import Template
from typing import Any

import numpy as np

from dist_la.data.digests import NO_DIGEST
from dist_la.data.labels.class_names import NAME_PATTERNS
from dist_la.data.pictures import Pictures
from dist_la.errors import UsageError
from dist_la.features.nearest import UnitRows, nearest
from dist_la.features.of_images import Features
from dist_la.pages.frame import framed, read_asset
from dist_la.pages.page import inline
from dist_la.storage import outputs
from dist_la.storage.tables import write_table

LABELS, PAGE = "labels.csv", "label.html"
_SCRIPTS = ("round", "names", "answers", "choices", "table", "view", "files", "renaming", "input")
_REASONS = {
    "unsure": "The classifier is unsure",
    "unfamiliar": "Far from the known classes",
    "suspect": "The label may be wrong",
    "found": "Like the wanted class",
}
_SIMILAR, _SEARCHED = 6, 24  # more are searched than shown, since some may be copies
_SIDE, _SIMILAR_SIDE = 640, 160
_FULL_SIZE_UP_TO = 300  # images. On a longer page the pictures are smaller, or the file would grow unwieldy.


def write(
    folder: Path,
    suggestions: Sequence[Mapping[str, Any]],
    rows: np.ndarray,
    features: Features,
    pictures: Pictures,
    classes: Sequence[str],
    command: str,
    instruction: str = "",
    with_similar: bool = True,
) -> None:
    """Write the page and an empty labels.csv for `suggestions`, which are these `rows` of the features.

    A suggestion has a `key` and a `reason`. It may have a `guess` with its `probability`, and the `label` that the
    image has so far, both among the `classes`. Enter alone takes the label, or else the guess.
    `command` is the one that takes the saved file, and `instruction` stands at the top of the page.
    """
    labels = folder / LABELS
    images = [f"{features.digests[row]:016x} {features.key(row)}" for row in rows.tolist()]
    # The browser keeps the answers under this id, so only a page with the same id finds them again.
    id = hashlib.sha256(json.dumps([str(labels), instruction, images]).encode()).hexdigest()[:32]
    if (folder / PAGE).exists() and id.encode() not in (folder / PAGE).read_bytes():
        raise UsageError(
            f"{folder / PAGE} shows other images, and a browser may hold answers to them. Choose another `out`, so "
            "that no typed label is lost, or delete that page if nobody has used it"
        )
    similar = _similar(features, rows) if with_similar else [[] for _ in rows]
    scale = 1 if len(rows) <= _FULL_SIZE_UP_TO else 0.6
    large = inline(pictures, rows.tolist(), round(scale * _SIDE))
    small = inline(pictures, {row for each in similar for row in each}, round(scale * _SIMILAR_SIDE))
    items = [
        {
            **suggestion,
            "reason": _REASONS.get(suggestion["reason"], ""),
            "picture": large.get(row),
            "similar": [other for other in others if other in small],
        }
        for suggestion, row, others in zip(suggestions, rows.tolist(), similar, strict=True)
    ]
    content = {
        "id": id,
        "name": folder.name,
        "labels": str(labels),
        "command": command,
        "instruction": instruction,
        "classes": list(classes),
        "rules": NAME_PATTERNS,
        "items": items,
        "similar": {row: {"key": features.key(row), "picture": picture} for row, picture in sorted(small.items())},
    }
    write_table(labels, ["key", "label"], [[each["key"], ""] for each in suggestions], "suggest")
    outputs.write_bytes(folder / PAGE, _markup(content).encode(), "suggest")


def _markup(content: Mapping[str, Any]) -> str:
    as_json = json.dumps(content).replace("<", "\\u003c")  # so that no name can end the element that holds it
    body = Template(read_asset("labelling/body.html")).substitute(round=as_json)
    script = "\n".join(read_asset(f"labelling/{name}.js") for name in _SCRIPTS)
    return framed("Label images", body, "labelling", script, read_asset("labelling/layout.css"))


def _similar(features: Features, rows: np.ndarray) -> list[list[int]]:
    """Each row's nearest other images, without copies of it or of each other."""
    source, found = UnitRows(features.vectors), []
    for row, near in zip(rows.tolist(), nearest(source.rows(rows), source, _SEARCHED)[1].tolist(), strict=True):
        first_with: dict[object, int] = {}
        for other in [row, *near]:
            first_with.setdefault(digest if (digest := features.digests[other]) != NO_DIGEST else other, other)
        found.append(list(first_with.values())[1 : 1 + _SIMILAR])
    return found
