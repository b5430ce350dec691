"""The one rule for lists: tables that choose a source's images and label them. An empty label means none.

The key column is the one whose cells name images of the source. The label column is the one that the user names, or
one headed `label` or `class`, or the only other one. Columns of 0 and 1 with a single 1 in each row are one label.
For anything else, the columns are shown and the user is asked.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from dist_la.config.data import ReadingSettings
from dist_la.data.labels.class_names import PATH_COLUMNS, SPLITS, column_name
from dist_la.data.labels.key_column import (
    ABSENT,
    SEVERAL,
    TOP_ROWS,
    KeyColumn,
    cell_at,
    column_named,
    describe_columns,
    find_key_column,
)
from dist_la.data.labels.table import Cells, is_image_key, read_cells
from dist_la.errors import UsageError

SUFFIXED = re.compile(r"\.[A-Za-z]\w*(#\d+)?$")  # finds the suffix of any file
_LABEL_HEADINGS = ("label", "class")
_NOT_LABELS = re.compile("unnamed|index|id|row|split|set|fold|size|width|height|url|captions?|text|prompt|description")
_FILE_NAME = re.compile(r"^#|/[^/\s]+$|\w\.[A-Za-z]\w{1,4}$")
_NUMBER = re.compile(r"-?\d+(\.\d+)?")
_BITS = {"0": 0, "0.0": 0, "false": 0, "1": 1, "1.0": 1, "true": 1}


@dataclass(frozen=True)
class LabelList:
    name: str  # of the file, for messages
    labels: dict[str, str | None]  # each key's class name, in the list's order
    problem: str | None = None  # why the labels cannot be used


@dataclass(frozen=True)
class ListFile:
    """A list that has been read, but not yet held against its source."""

    table: Cells
    reading: ReadingSettings

    def find_in(self, keys: Sequence[str], source: str) -> tuple[LabelList, np.ndarray]:
        """The list with the `keys` of `source` for its cells, and each one's position among those, or ABSENT."""
        key_column = find_key_column(self.table, keys, self.reading.key_column, source)
        table = _below_header(key_column, self.reading)
        names, problem = _labels(table, key_column, self.reading)
        labels: dict[str, str | None] = {}
        found: dict[str, tuple[int, str]] = {}  # each key's position, and its first cell
        for (line, row), name in zip(table.rows.items(), names, strict=True):
            cell = cell_at(row, key_column.column).replace("\\", "/")
            position = key_column.find(cell)
            if position == ABSENT and cell[:1] == "#":  # commented out
                continue
            key = keys[position] if position >= 0 else cell
            first = found.setdefault(key, (position, cell))[1]
            if position == SEVERAL or (first != cell and key_column.ignored_parts):
                what = f"several images of {source}" if first == cell else f"{key}, as {first!r} does"
                raise UsageError(f"{table.name}, line {line}: {cell!r} names {what}. Give more of the path")
            if position == ABSENT and not _names_a_file(cell, key_column):
                raise UsageError(f"{table.name}, line {line}: {cell!r} does not name an image of {source}")
            if table.header and any(row[len(table.header) :]):
                problem = problem or f"line {line} has more columns than the header"
            if name and labels.get(key) not in (None, name):
                problem = problem or f"line {line}: {key} is listed as both {labels[key]!r} and {name!r}"
            labels[key] = labels.get(key) or name or None
        return LabelList(table.name, labels, problem), np.array([position for position, _ in found.values()])


def read_list(location: str, reading: ReadingSettings) -> ListFile:
    return ListFile(read_cells(location), reading)


def _names_a_file(cell: str, key_column: KeyColumn) -> bool:
    """Whether a cell that names no image is like the others, and so names a missing file rather than, say, a total."""
    if SUFFIXED.search(cell):
        return True
    others = (cell_at(row, key_column.column) for row in islice(key_column.table.rows.values(), TOP_ROWS + 1))
    return bool(re.fullmatch(r"\S*\d\S*", cell)) and not any(map(is_image_key, others))


def _below_header(key_column: KeyColumn, reading: ReadingSettings) -> Cells:
    """Set any title and header apart from the rows. They lie above the first row that names a file."""
    table, column = key_column.table, key_column.column
    if table.header:
        return table
    rows, named = list(table.rows.values()), {reading.key_column, reading.label_column}
    first = next(number for number, row in enumerate(rows) if key_column.find(cell_at(row, column)) != ABSENT)
    width, has_suffix = max(map(len, rows[first:][:100])), is_image_key(cell_at(rows[first], column))

    def is_header(row: list[str]) -> bool:
        headings = {*PATH_COLUMNS, *_LABEL_HEADINGS}.intersection(map(column_name, row))
        return any(cell in named and not cell.isdecimal() for cell in row) or bool(headings)

    while first:  # the first rows may name files that are missing
        above, key = rows[first - 1], cell_at(rows[first - 1], column)
        is_file = _FILE_NAME.search(key) or (not has_suffix and re.fullmatch(r"\S*\d\S*", key))
        if (
            first <= TOP_ROWS
            and not is_image_key(key)
            and (not is_file or len(above) > max(2, width) or is_header(above))
        ):
            break
        first -= 1
    header = next(filter(is_header, reversed(rows[:first])), rows[first - 1] if first else [])
    if len(header) == width - 1 and column and all(row[0].isdecimal() for row in rows[first:]):
        header = ["", *header]  # R gives its row numbers no heading
    is_title = sum(map(bool, header[1:])) == 0 if width > 1 else False
    is_too_short_or_long = (
        len(header) != width and not is_header(header) if not table.is_spaced else len(header) > width
    )
    kept = {line: row for line, row in islice(table.rows.items(), first, None) if row != header}
    return replace(table, rows=kept, header=[] if is_title or is_too_short_or_long else header)


def _labels(table: Cells, key_column: KeyColumn, reading: ReadingSettings) -> tuple[list[str], str | None]:
    """Each row's label, and why none could be chosen, if so."""
    wanted, rows, header = reading.label_column, list(table.rows.values()), list(table.header)
    if table.is_spaced:
        is_one = len(header) == key_column.column + 2 or (reading.trust_labels and not wanted and not header)
        rows = _join_words(rows, key_column.column + 1, is_one)
    columns = {at: [cell_at(row, at) for row in rows] for at in range(max(len(header), *map(len, rows)))}
    headings = list(map(column_name, header))
    others = [
        at
        for at, cells in columns.items()
        if any(cells) and at != key_column.column and not _is_no_label(cells, at, headings[at : at + 1])
    ]
    bits = [at for at in others if at < len(header) and all(cell.lower() in _BITS for cell in columns[at] if cell)]
    if len(bits) > 1 and (names := _one_hot([header[at] for at in bits], [columns[at] for at in bits])):
        header[bits[0]], columns[bits[0]] = "+".join(header[at] for at in bits), names
        others = [at for at in others if at not in bits[1:]]
    # Between spaces, `freight train` is no class with its split, but `3 train` is.
    if len(others) > 1 and (
        not table.is_spaced or header or all(map(_NUMBER.fullmatch, filter(None, columns[others[0]])))
    ):
        others = [at for at in others if not {cell.lower() for cell in columns[at]} <= SPLITS | {""}]
    named = [headings.index(heading) for heading in _LABEL_HEADINGS if heading in headings]
    none, shown = [""] * len(rows), describe_columns(header, [cells[0] for cells in columns.values()])
    if wanted:
        if (column := column_named(wanted, [header + [""] * (len(columns) - len(header))])) is None:
            return none, f"there is no label_column={wanted}. The columns are {shown}"
        return _as_names(columns[column], reading), None
    if len(others) > 1 and not named:
        words = (
            ". If the words after a path are one name, set trust_labels=true" if table.is_spaced and not header else ""
        )
        return none, f"several columns could be the label: {shown}. Choose one with label_column{words}"
    cells = columns[(named or others)[0]] if named or others else none
    if not named and not reading.trust_labels and _are_descriptions(cells):
        return none, f"captions or measurements would be classes. The columns are {shown}. Choose one with label_column"
    return _as_names(cells, reading), None


def _join_words(rows: list[list[str]], start: int, is_one: bool) -> list[list[str]]:
    """Make one cell of a name's words, which follow `start`. If every row has as many, they may be columns."""
    tails = [row[start:] for row in rows if len(row) > start]
    if len(set(map(len, tails))) < 2 and not is_one:
        return rows

    def is_column(at: int) -> bool:
        return not is_one and all(
            len(each) > 1 and (_NUMBER.fullmatch(each[at]) or each[at] in SPLITS) for each in tails
        )

    first, last = start + is_column(0), is_column(-1)
    return [[*row[:first], " ".join(row[first : len(row) - last]), *row[max(first, len(row) - last) :]] for row in rows]


def _is_no_label(cells: list[str], column: int, heading: list[str]) -> bool:
    """Whether a column holds row numbers, the names of files, or what its heading says is something else."""
    is_numbering = len(set(cells)) == len(cells) > 1 and all(map(str.isdecimal, cells))
    is_headed_so = bool(heading and _NOT_LABELS.fullmatch(heading[0]))
    return is_headed_so or (column == 0 and (is_numbering or heading == [""])) or all(map(is_image_key, cells))


def _one_hot(headings: list[str], columns: list[list[str]]) -> list[str] | None:
    """For each row the heading of its single 1, or "" if its cells are empty. None if any row is otherwise."""
    names = []
    for cells in zip(*columns, strict=True):
        ones = [heading for heading, cell in zip(headings, cells, strict=True) if _BITS.get(cell.lower())]
        if len(ones) != any(cells):
            return None
        names.append("".join(ones))
    return names


def _are_descriptions(cells: list[str]) -> bool:
    """Whether the values hardly repeat, and are sentences, fractions or very many."""
    values = set(filter(None, cells))
    if all(re.match(r"n\d{8} ", value) for value in values) or 2 * len(values) <= sum(map(bool, cells)):
        return False
    unlike_names = sum(value.count(" ") > 1 or bool(re.fullmatch(r"-?\d*[.,]\d*[1-9]\d*", value)) for value in values)
    return 2 * unlike_names > len(values) or len(values) == len(cells) > 2000


def _as_names(cells: list[str], reading: ReadingSettings) -> list[str]:
    values = set(filter(None, cells))
    if all(re.fullmatch(r"(n\d{8}( \d+){4} ?)+", value) for value in values):  # ImageNet's synsets, each with its box
        return [cell[:9] for cell in cells]
    if not reading.trust_labels and all(re.fullmatch(r"-?\d+\.0+", value) for value in values):
        return [cell.partition(".")[0] for cell in cells]  # pandas writes whole numbers so when some rows have none
    return cells
