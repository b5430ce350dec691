"""Which images `suggest` has chosen for learning, and which it has drawn at random for a test.

A round's folder has a record of its images' digests, so they are recognised under any name and in any list. Commands
read the records beside a list, beside a classifier and in it, where copies stay when the rounds' folders have gone.
"""

import glob
import json
import logging
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dist_la.data.sources.resolve import list_and_images
from dist_la.data.sources.scan import fingerprint_of
from dist_la.errors import UsageError
from dist_la.storage import files, outputs

log = logging.getLogger(__name__)

ROUND_RECORD, _COPIES = "round.json", "rounds"


class Round(NamedTuple):
    purpose: str  # as `suggest` was given it
    digests: np.ndarray  # [n] uint64

    def write(self, folder: Path) -> None:
        outputs.write_bytes(folder / ROUND_RECORD, self._as_json().encode(), "suggest")

    def keep_in(self, classifier: Path) -> None:
        path = classifier / _COPIES / f"{fingerprint_of([self.purpose], self.digests)}.json"
        try:
            if not path.exists():
                files.write_text(path, self._as_json())
        except UsageError as error:  # the classifier may be a colleague's
            log.warning("%s cannot remember how these images were chosen: %s", classifier, error)

    def _as_json(self) -> str:
        return json.dumps({"format": files.FORMAT, "purpose": self.purpose, "digests": self.digests.tolist()})


class Rounds(list[Round]):
    @classmethod
    def around(cls, folders: Iterable[Path], source: str) -> "Rounds":
        """The rounds that lie beside the `folders` or are kept in them, and that of the list of a `source`."""
        listed = list_and_images(source)[0]
        patterns = [f"{glob.escape(str(Path(listed).parent))}/{ROUND_RECORD}"] if listed else []
        for folder in map(glob.escape, map(str, folders)):
            patterns += [f"{Path(folder).parent}/*/{ROUND_RECORD}", f"{folder}/{_COPIES}/*.json"]
        found = cls()
        for path in {path for pattern in patterns for path in glob.glob(pattern)}:  # noqa: PTH207 (patterns are absolute)
            with suppress(UsageError, KeyError, TypeError, ValueError, OverflowError):  # another program's file
                record = files.read_json(Path(path))
                found.append(Round(str(record["purpose"]), np.array(record["digests"], np.uint64).ravel()))
        return found

    def drew(self, digests: np.ndarray) -> np.ndarray:
        """A mask of the images that were drawn for a test."""
        return _among(digests, [each for each in self if each.purpose == "test"])

    def chose(self, digests: np.ndarray) -> np.ndarray:
        """A mask of the images that were chosen for what they show, and so are no fair sample."""
        return _among(digests, [each for each in self if each.purpose != "test"])

    def asked_to_label(self, digests: np.ndarray) -> np.ndarray:
        """As `chose`, but without the suspects of purpose=mistakes, which had their labels before."""
        return _among(digests, [each for each in self if each.purpose not in ("test", "mistakes")])

    def keep_in(self, classifier: Path, examples: np.ndarray) -> None:
        """Copy the tests' records into the classifier's folder, and those with any of its `examples`' digests."""
        for each in self:
            if each.purpose == "test" or np.isin(each.digests, examples).any():
                each.keep_in(classifier)


def fair_part(labels: np.ndarray, is_chosen: np.ndarray) -> np.ndarray | None:
    """A mask of the images on which a forecast may rest. None if most of them, or all of a class, were chosen."""
    return ~is_chosen if is_chosen.mean() <= 0.5 and np.isin(labels, labels[~is_chosen]).all() else None


def _among(digests: np.ndarray, rounds: list[Round]) -> np.ndarray:
    return np.isin(digests, np.concatenate([digests[:0], *(each.digests for each in rounds)]))
