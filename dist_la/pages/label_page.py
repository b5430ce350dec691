"""label.html: one file with the pictures, the style and the script, which needs no server and loads nothing."""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from string import Template
from typing import Any

import numpy as np

from dist_la.data.digests import NO_DIGEST
from dist_la.data.pictures import Pictures
from dist_la.features.nearest import UnitRows, nearest
from dist_la.features.of_images import Features
from dist_la.pages.frame import framed, read_asset
from dist_la.pages.page import inline

_SIMILAR, _SEARCHED = 6, 24  # more are searched than shown, since some may be copies
_SIDE, _SIMILAR_SIDE = 640, 160
_FULL_SIZE_UP_TO = 300  # images. On a longer page the pictures are smaller, or the file would grow unwieldy.


def render(
    suggestions: Sequence[Mapping[str, Any]],
    rows: np.ndarray,
    features: Features,
    pictures: Pictures,
    classes: Sequence[str],
    labels: Path,
    command: str,
) -> str:
    """The page for `suggestions`, which are these `rows` of the features. What it saves belongs at `labels`."""
    similar, scale = _similar(features, rows), 1 if len(rows) <= _FULL_SIZE_UP_TO else 0.6
    large = inline(pictures, rows.tolist(), round(scale * _SIDE))
    small = inline(pictures, {row for each in similar for row in each}, round(scale * _SIMILAR_SIDE))
    items = [
        {
            **suggestion,
            "id": f"{features.digests[row]:016x} {suggestion['key']}",
            "picture": large.get(row),
            "similar": [other for other in others if other in small],
        }
        for suggestion, row, others in zip(suggestions, rows.tolist(), similar, strict=True)
    ]
    content = {
        "id": hashlib.sha256(os.fsencode(f"{labels} {features.source}")).hexdigest()[:16],
        "name": labels.parent.name,
        "labels": str(labels),
        "command": command,
        "classes": list(classes),
        "items": items,
        "similar": {row: {"key": features.key(row), "picture": picture} for row, picture in sorted(small.items())},
    }
    as_json = json.dumps(content).replace("<", "\\u003c")  # so that no name can end the element that holds it
    body = Template(read_asset("label.html")).substitute(round=as_json)
    return framed("Label images", body, "labelling", read_asset("label.js"))


def _similar(features: Features, rows: np.ndarray) -> list[list[int]]:
    """Each row's nearest other images, without copies of it or of each other."""
    source, found = UnitRows(features.vectors), []
    for row, near in zip(rows.tolist(), nearest(source.rows(rows), source, _SEARCHED)[1].tolist(), strict=True):
        first_with: dict[object, int] = {}
        for other in [row, *near]:
            first_with.setdefault(digest if (digest := features.digests[other]) != NO_DIGEST else other, other)
        found.append(list(first_with.values())[1 : 1 + _SIMILAR])
    return found
