"""Write a page and its figures, replacing only what an earlier report wrote."""

import base64
import logging
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from dist_la.errors import UsageError
from dist_la.storage import files, outputs

log = logging.getLogger(__name__)

COMMAND = "report"
# Format 1 left no receipts. Its pages begin like this, and hold each figure's SVG file.
_START_OF_FORMAT_1 = b"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
body { font: 16px/1.5 system-ui, sans-serif; color: #1a1a1a; background: white; max-width: 1040px;"""
_FIGURE_OF_FORMAT_1 = rb'<img src="data:image/svg\+xml;base64,([\w+/=]+)" alt="([\w-]+)">'


def figures_folder(page: Path) -> Path:
    return page.with_name(f"{page.stem}-figures")


def check(page: Path) -> None:
    """Refuse, before any work, a path that holds something other than an unchanged report."""
    if not _is_format_1(page):
        outputs.check(page, COMMAND)
    if (folder := figures_folder(page)).exists() and not folder.is_dir():
        raise UsageError(f"the report's figures go into {folder}, which is a file. Move it, or choose another `out`")


def store(page: Path, html: str, figures: Mapping[str, bytes]) -> None:
    """`figures` are by file name. Those of an earlier report go, and one that someone has changed stays."""
    folder = figures_folder(page)
    for path in _files_of_format_1(page):
        _write(path, path.read_bytes())  # which gives it a receipt
    for name in outputs.names_in(folder) - figures.keys():
        with suppress(UsageError):
            outputs.check(folder / name, COMMAND)
            files.remove(folder / name)
    for name, content in figures.items():
        try:
            _write(folder / name, content)
        except UsageError as error:
            log.warning("a figure is in the page alone: %s", error)
    _write(page, html.encode())


def _write(path: Path, content: bytes) -> None:
    with outputs.writing(path, COMMAND) as aside:
        aside.write_bytes(content)


def _is_format_1(page: Path) -> bool:
    with suppress(OSError), page.open("rb") as file:
        return file.read(len(_START_OF_FORMAT_1)) == _START_OF_FORMAT_1 and file.read().endswith(b"</html>\n")
    return False


def _files_of_format_1(page: Path) -> list[Path]:
    """A page of format 1, and those of its figures that are still as it shows them."""
    if not _is_format_1(page):
        return []
    found = []
    for content, name in re.findall(_FIGURE_OF_FORMAT_1, page.read_bytes()):
        svg = figures_folder(page) / f"{name.decode()}.svg"
        if svg.is_file() and base64.b64encode(svg.read_bytes()) == content:
            found += [path for path in (svg, svg.with_suffix(".png")) if path.is_file()]
    return [*found, page]
