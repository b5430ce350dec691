"""Split the text of a list into cells, whatever its separator, and whatever title or header lies above its rows."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from dist_la.data.images.decode import IMAGE_SUFFIXES
from dist_la.data.labels.class_names import LABEL_COLUMNS, PATH_COLUMNS, column_name
from dist_la.data.transport.file import look_at
from dist_la.data.transport.streams import open_file
from dist_la.errors import UsageError

MAX_LINE = 100_000  # characters
_MAX_TITLE_LINES = 20
_SEPARATORS = "\t,;|"
_SUFFIX = rf"(?:{'|'.join(map(re.escape, IMAGE_SUFFIXES))})(?:#\d+)?"  # an index numbers the repeats of a key
_IMAGE_KEY = re.compile(rf"{_SUFFIX}$", re.IGNORECASE)
_HOLDS_KEY = re.compile(rf'{_SUFFIX}(?![^\s",;|])', re.IGNORECASE)
_FILE_KEY = re.compile(r"/[^/\s]+$|\w\.[A-Za-z]\w{1,4}$")
_SPACED = re.compile(rf'"?(.+?{_SUFFIX})"?(?:\s+"?(.*?)"?)?', re.IGNORECASE)  # a path may hold spaces


@dataclass(frozen=True)
class Table:
    name: str  # of the file, for messages
    header: list[str]  # empty if there is none
    rows: dict[int, list[str]]  # by line number
    path_column: int
    is_spaced: bool  # then each row is a path and the rest of its line


def is_image_key(cell: str) -> bool:
    return bool(_IMAGE_KEY.search(cell, max(0, len(cell) - 24)))


def read_table(location: str) -> Table:
    file = look_at(location)
    with open_file(file) as stream:
        numbered = _lines(io.TextIOWrapper(stream, encoding="utf-8-sig"), file.name)
        top = list(islice(numbered, 1000))  # which decide the layout, so that no other kind of file is read whole
        first, separator, header, path_column = _find_layout(file.name, top)
        rows = dict(_rows([*top[first:], *numbered], separator, file.name))
    return Table(file.name, header, rows, path_column, separator == " ")


def _lines(text: io.TextIOWrapper, name: str) -> Iterator[tuple[int, str]]:
    """The numbered lines, without blank ones and comments. `#1.jpg` is no comment."""
    try:
        for number, line in enumerate(iter(lambda: text.readline(MAX_LINE + 1), ""), 1):
            if "\0" in line:
                raise UnicodeError
            if len(line) > MAX_LINE:
                raise UsageError(f"{name}, line {number} is over the limit of {MAX_LINE:,} characters")
            line = line.strip(" \n")
            if line.strip(_SEPARATORS + ' "') and (line[0] != "#" or _HOLDS_KEY.search(line)):
                yield number, line
    except UnicodeError:
        raise UsageError(f"{name} is not a list in UTF-8. In a spreadsheet, save it as 'CSV UTF-8'") from None


def _rows(lines: Sequence[tuple[int, str]], separator: str, name: str) -> Iterator[tuple[int, list[str]]]:
    if separator == " ":
        yield from ((number, _split(line, separator)) for number, line in lines)
        return
    reader, done = csv.reader((f"{line}\n" for _, line in lines), delimiter=separator, skipinitialspace=True), 0
    try:
        for cells in reader:
            # A quoted note may run over several lines, but it must not swallow rows.
            if reader.line_num > done + 1 and any(_HOLDS_KEY.search(cell.partition("\n")[2]) for cell in cells):
                raise csv.Error
            yield lines[done][0], [cell.strip() for cell in cells]
            done = reader.line_num
    except csv.Error:
        raise UsageError(f"{name}, line {lines[done][0]} opens a quotation mark that is not closed") from None


def _split(line: str, separator: str) -> list[str]:
    if separator != " ":
        return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]
    match = _SPACED.fullmatch(line.strip())
    return [match[1], match[2] or ""] if match else line.split()


def _find_layout(name: str, lines: Sequence[tuple[int, str]]) -> tuple[int, str, list[str], int]:
    """The position of the first row among `lines`, the separator, the header if any, and the column of the paths."""
    texts = [line for _, line in lines]
    for position, text in enumerate(texts[:_MAX_TITLE_LINES]):
        if text.startswith("#"):
            continue
        for separator in [each for each in _SEPARATORS if each in text] + [" "]:
            cells = _split(text, separator)
            if any(map(is_image_key, cells)):
                return _layout_around(texts, position, separator, cells)
            headings = list(map(column_name, cells))
            if set(headings) & set(PATH_COLUMNS) and set(headings) & set(LABEL_COLUMNS):
                below = [_split(each, separator) for each in texts[position + 1 :][:100]]
                return position + 1, separator, cells, _path_column(headings, below)
    raise UsageError(f"{name} is not a list of images: expected lines such as `cats/1.jpg cat`")


def _path_column(headings: list[str], rows: list[list[str]]) -> int:
    """Of the columns whose heading suits a path, the first that holds images' names, or else the likeliest."""
    named = [headings.index(heading) for heading in PATH_COLUMNS if heading in headings]
    holding = (column for column in named if any(any(map(is_image_key, row[column : column + 1])) for row in rows))
    return next(holding, named[0])


def _layout_around(
    texts: list[str], position: int, separator: str, cells: list[str]
) -> tuple[int, str, list[str], int]:
    """The layout of a list with no known header, whose first row with an image's name is `cells`."""
    if separator == " " and not cells[-1]:  # this row's label is missing, and its separator with it
        later = [text for text in texts if not is_image_key(text.strip('"'))]
        used = (each for each in _SEPARATORS for text in later if any(map(is_image_key, _split(text, each)[:1])))
        separator = next(used, separator)
    column = next(column for column, cell in enumerate(cells) if is_image_key(cell))
    while position:  # rows above it may name other kinds of file
        above = _split(texts[position - 1], separator)
        key = above[column] if column < len(above) else ""
        if not texts[position - 1].startswith("#") and not (_FILE_KEY.search(key) and len(above) <= max(2, len(cells))):
            is_header = len(above) == len(cells) and column_name(key) in PATH_COLUMNS
            return position, separator, above if is_header else [], column
        position -= 1
    return 0, separator, [], column
