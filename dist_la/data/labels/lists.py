"""Lists of `key label`, as data sets ship them and as spreadsheets save them. A row with no label is unlabelled."""

import os
import posixpath
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from dist_la.config.data import ReadingSettings
from dist_la.data.labels.class_names import LABEL_COLUMNS, SPLITS, column_name
from dist_la.data.labels.table import Table, is_image_key, read_table
from dist_la.errors import UsageError
from dist_la.storage.tables import unescaped

ABSENT = -1
_NOT_LABELS = {"", "unnamed", "index", "id", "row", "split", "set", "fold", "size", "width", "height", "caption", "url"}


@dataclass(frozen=True)
class LabelList:
    name: str  # of the file, for messages
    labels: dict[str, str | None]  # each key's class name, in the list's order
    odd_lines: dict[str, int]  # the line of each key that is not the name of an image file
    problem: str | None = None  # why the labels cannot be used

    def without_comments(self, exists: Callable[[str], bool]) -> "LabelList":
        """A row that starts with # has been commented out, unless there is an image of just that name."""
        labels = {key: name for key, name in self.labels.items() if key[:1] != "#" or exists(key)}
        return replace(self, labels=labels)

    def with_suffixes(self, keys: Iterable[str]) -> "LabelList":
        """Complete the keys that lack their suffix, as ImageNet's and Kaggle's lists do, from a source's `keys`."""
        if not self.odd_lines:
            return self
        whole: dict[str, str] = {}
        for key in keys:
            whole.setdefault(posixpath.splitext(key)[0], key)
            whole[key] = key
        labels = {whole.get(key, key) if key in self.odd_lines else key: name for key, name in self.labels.items()}
        return replace(self, labels=labels, odd_lines={key: n for key, n in self.odd_lines.items() if key not in whole})

    def with_accents_as_stored(self, exists: Callable[[str], bool]) -> "LabelList":
        """macOS spells accents in another way than other systems, so a list and its files may differ in that."""

        def stored(key: str) -> str:
            spellings = (key, unicodedata.normalize("NFC", key), unicodedata.normalize("NFD", key))
            return next(filter(exists, spellings), key) if len(set(spellings)) > 1 else key

        return replace(self, labels={key if key.isascii() else stored(key): name for key, name in self.labels.items()})

    def find_in(self, keys: Sequence[str], source: str) -> tuple["LabelList", np.ndarray]:
        """The list with its keys completed, and each one's position among the `keys` of `source`, or ABSENT."""
        position = {unicodedata.normalize("NFC", key): id for id, key in enumerate(keys)}
        found = self.with_suffixes(keys).without_comments(position.__contains__)
        spelt = (unicodedata.normalize("NFC", key) for key in found.labels)
        ids = np.array([position.get(key, position.get(key.removeprefix("./").lstrip("/"), ABSENT)) for key in spelt])
        if not (ids != ABSENT).any():
            first = next(iter(self.labels))
            raise UsageError(f"{self.name} lists {first}, which is not in {source}. The keys there look like {keys[0]}")
        return found, ids

    def in_folder(self, exists: Callable[[str], bool]) -> "LabelList | None":
        """The list with its keys as paths in a folder, or None if the folder has none of a few that are tried."""
        listed = self.without_comments(exists)
        keys = [os.path.expanduser(key) for key in listed.labels]  # noqa: PTH111 (far quicker on millions of lines)
        for paths in (keys, [key.lstrip("/") for key in keys]):  # Places' lists start their relative paths with /
            if any(map(exists, paths[:: max(1, len(paths) // 20)])):
                return replace(listed, labels=dict(zip(paths, listed.labels.values(), strict=True)))
        return None


def read_list(location: str, reading: ReadingSettings) -> LabelList:
    table = read_table(location)
    column, problem = _label_column(table, reading.label_column)
    listed = labelled_by(table, column)
    if table.header and column is not None and column_name(table.header[column]) == "predictionstring":
        # ImageNet's LOC_val_solution.csv has the synset, and then its boxes.
        listed = replace(listed, labels={key: name and name.split()[0] for key, name in listed.labels.items()})
    elif table.is_spaced and not reading.trust_labels:
        listed = _without_split_words(listed)
    names = set(filter(None, listed.labels.values()))
    if not reading.trust_labels and names and all(re.fullmatch(r"\d+\.0", name) for name in names):
        # pandas writes whole numbers like this when some rows have none.
        listed = replace(listed, labels={key: name and name[:-2] for key, name in listed.labels.items()})
    return replace(listed, problem=problem or listed.problem)


def labelled_by(table: Table, column: int | None) -> LabelList:
    """The table's keys, with the labels in one of its columns."""
    labels: dict[str, str | None] = {}
    odd_lines, problem = {}, None
    for number, cells in table.rows.items():
        key = unescaped(_cell(cells, table.path_column)).replace("\\", "/")
        label = unescaped(_cell(cells, column)) or None
        if not is_image_key(key):
            odd_lines[key] = number
        if table.header and any(cells[len(table.header) :]):
            problem = problem or f"line {number} has more columns than the header"
        if label and labels.get(key) not in (None, label):
            problem = problem or f"line {number}: {key} is listed as both {labels[key]!r} and {label!r}"
        labels[key] = labels.get(key) or label
    if not labels:
        raise UsageError(f"{table.name} lists no images")
    return LabelList(table.name, labels, odd_lines, problem)


def _cell(cells: list[str], column: int | None) -> str:
    return cells[column] if column is not None and column < len(cells) else ""


def _label_column(table: Table, wanted: str | None) -> tuple[int | None, str | None]:
    """The column of the labels, if there is one, or else why none could be chosen."""
    headings = list(map(column_name, table.header))
    if wanted and table.header:
        if wanted not in table.header:
            return None, f"there is no label_column={wanted}. The columns are {', '.join(table.header)}"
        return table.header.index(wanted), None
    if named := [headings.index(heading) for heading in LABEL_COLUMNS if heading in headings]:
        return named[0], None
    used = {column for cells in table.rows.values() for column, cell in enumerate(cells) if cell} - {table.path_column}
    columns = [
        column
        for column in sorted(used)
        if not (column < len(headings) and headings[column] in _NOT_LABELS) and not _is_row_number(table, column)
    ]
    if len(columns) > 1:
        columns = [column for column in columns if not _values(table, column) <= SPLITS | {""}]
    if len(columns) > 1:
        return None, "several columns could be the label. Add a header with `path` and `label`, or set label_column"
    return next(iter(columns), None), None


def _values(table: Table, column: int) -> set[str]:
    return {_cell(cells, column).lower() for cells in table.rows.values()}


def _is_row_number(table: Table, column: int) -> bool:
    """Whether it is what pandas and R write before the other columns: another number in each row."""
    if column > 0 or len(table.rows) < 2:
        return False
    values = _values(table, column)
    return len(values) == len(table.rows) and all(map(str.isdecimal, values))


def _without_split_words(listed: LabelList) -> LabelList:
    """Read `a.jpg 3 train` as a label and a split. With words for labels it could be one name: `freight train`."""
    parts = {name: name.split() for name in set(listed.labels.values()) if name}
    if not parts or not all(len(words) > 1 and words[-1].lower() in SPLITS for words in parts.values()):
        return listed
    numbered = all(len(words) == 2 and words[0].isdecimal() for words in parts.values())
    if not numbered and len({words[-1] for words in parts.values()}) == 1:
        problem = f"{min(parts)!r} could be a class and a split. Put commas between the columns, or set trust_labels"
        return replace(listed, problem=problem)
    return replace(listed, labels={key: name and " ".join(parts[name][:-1]) for key, name in listed.labels.items()})
