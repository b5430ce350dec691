"""Lists of `path label`, as data sets ship them and as spreadsheets save them."""

import csv
import os
import re
from pathlib import Path

from dist_la.data.images import IMAGE_SUFFIXES, is_image_name
from dist_la.data.locations import LIST_ROOT
from dist_la.data.reading import ReadingSettings
from dist_la.errors import UsageError
from dist_la.storage.tables import unescaped

_PATH_COLUMNS = ("path", "filepath", "filename", "file", "image", "imagepath", "key", "imageid")
_LABEL_COLUMNS = ("label", "class", "classname", "category", "target", "predictionstring")
_SEPARATORS = "\t,;|"
_MAX_TITLE_LINES = 20
# A path may hold spaces, so it ends at the image suffix.
_SPACED = re.compile(rf'"?(.+?(?:{"|".join(map(re.escape, IMAGE_SUFFIXES))}))"?(?:\s+"?(.*?)"?)?', re.IGNORECASE)


def read_labels(location: str, reading: ReadingSettings | None = None) -> dict[str, str | None]:
    """A list's keys in its order, each with its class name or None."""
    _, keys, names = read_list(Path(location), None, locate=False)
    return dict(zip(keys, names, strict=True))


def read_list(path: Path, root: Path | None, locate: bool = True) -> tuple[Path, list[str], list[str | None]]:
    """The folder in which the paths start (by default the list's own), the paths, and their class names."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UsageError(f"cannot read the list {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not a list in UTF-8. In a spreadsheet, save it as 'CSV UTF-8'") from None
    root = root or path.parent
    lines = {number: line.strip(" ") for number, line in enumerate(text.split("\n"), 1)}
    lines = {number: line for number, line in lines.items() if line.strip(_SEPARATORS + ' "') and line[0] != "#"}
    first, separator, header = _find_layout(path, lines)
    rows = {number: _split(line, separator) for number, line in lines.items() if number >= first}
    path_column, label_column = _find_columns(path, header, list(rows.values()))
    by_stem = _images_by_stem(root) if "imageid" in header else {}

    labels: dict[str, str | None] = {}
    for number, cells in rows.items():
        cell = dict(enumerate(cells))
        key = unescaped(cell.get(path_column, "")).replace("\\", "/")
        if not is_image_name(key := by_stem.get(key, key)):
            raise UsageError(f"{path}, line {number}: {key!r} does not name an image in {root}")
        if header and any(cells[len(header) :]):
            raise UsageError(f"{path}, line {number} has more columns than the header")
        label = unescaped(cell.get(label_column, "")) or None
        if label and "predictionstring" in header:
            label = label.split()[0]  # ImageNet's LOC_val_solution.csv: the synset, then its boxes
        if labels.setdefault(key, label) != label:
            raise UsageError(f"{path}, line {number}: {key} is listed as both {labels[key]!r} and {label!r}")
    if not labels:
        raise UsageError(f"{path} lists no images")
    return root, _locate(path, root, list(labels)) if locate else list(labels), list(labels.values())


def _split(line: str, separator: str) -> list[str]:
    if separator != " ":
        return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]
    match = _SPACED.fullmatch(line.strip())
    return [match[1], match[2] or ""] if match else line.split()


def _find_layout(path: Path, lines: dict[int, str]) -> tuple[int, str, list[str]]:
    """The number of the first line of data, the separator, and the header's column names if there is one."""
    for number in list(lines)[:_MAX_TITLE_LINES]:
        for separator in [each for each in _SEPARATORS if each in lines[number]] + [" "]:
            cells = _split(lines[number], separator)
            if any(map(is_image_name, cells)):
                # This row's label may be missing, and its separator with it.
                later = [line for line in list(lines.values())[:1000] if not is_image_name(line.strip('"'))]
                used = [s for s in _SEPARATORS for line in later if any(map(is_image_name, _split(line, s)[:1]))]
                return number, used[0] if separator == " " and not cells[-1] and used else separator, []
            header = [re.sub("[^a-z]", "", cell.lower()) for cell in cells]
            if set(header) & set(_PATH_COLUMNS) and set(header) & set(_LABEL_COLUMNS):
                return number + 1, separator, header
    raise UsageError(f"{path} is not a list of images: expected lines such as `cats/1.jpg cat`")


def _find_columns(path: Path, header: list[str], rows: list[list[str]]) -> tuple[int, int]:
    if header:
        path_name = next(name for name in _PATH_COLUMNS if name in header)
        return header.index(path_name), header.index(next(name for name in _LABEL_COLUMNS if name in header))
    path_column = next(column for column, cell in enumerate(rows[0]) if is_image_name(cell))
    others = {column for cells in rows for column, cell in enumerate(cells) if cell and column != path_column}
    if len(others) > 1:
        raise UsageError(f"{path} has several columns that could be the label. Add a header with `path` and `label`")
    return path_column, min(others, default=-1)


def _images_by_stem(root: Path) -> dict[str, str]:
    return {path.stem: path.name for path in root.glob("*") if is_image_name(path.name)}


def _locate(path: Path, root: Path, keys: list[str]) -> list[str]:
    """Check a few of the paths, to tell a wrong folder from the odd missing image."""
    keys = [os.path.expanduser(key) for key in keys]  # noqa: PTH111 (far quicker on millions of lines)
    for candidates in (keys, [key.lstrip("/") for key in keys]):  # Places' lists start their relative paths with /
        if any((root / key).exists() for key in candidates[:: max(1, len(keys) // 20)]):
            return candidates
    raise UsageError(f"{path} lists {keys[0]}, which is not in {root}. Name the folder: {path.name}{LIST_ROOT}FOLDER")
