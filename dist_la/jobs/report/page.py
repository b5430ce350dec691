"""The page: headings, tables and figures, in one file that loads nothing and runs nothing."""

import base64
import io
import re
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from html import escape
from pathlib import Path

from matplotlib.figure import Figure

from dist_la.storage import files

_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
body { font: 16px/1.5 system-ui, sans-serif; color: #1a1a1a; background: white; max-width: 1040px; margin: 2rem auto;
       padding: 0 1rem; overflow-wrap: anywhere }
h2 { margin-top: 2.5rem; border-bottom: 1px solid #ccc }
nav a { margin-right: 1rem; color: #0072b2 }
figure { margin: 1.5rem 0 }
img { max-width: 100% }
figcaption, p { color: #444 }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .25rem .9rem .25rem 0; text-align: left; border-bottom: 1px solid #e4e4e4 }
</style>
"""


@dataclass(frozen=True)
class Picture:
    name: str  # of its files
    figure: Figure
    caption: str


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[object]]


Block = Picture | Table | str


def legible(text: object) -> str:
    """Without control characters and undecodable bytes, which a file's name may hold and XML may not."""
    return re.sub("[\x00-\x09\x0b-\x1f\x7f\ud800-\udfff\ufffe\uffff]", "\ufffd", str(text))


class Page:
    """The figures also go into a folder beside it, as SVG and PNG."""

    def __init__(self, path: Path, title: str) -> None:
        self._path, self._title = path, _text(title)
        self.figures = path.with_name(f"{path.stem}-figures")
        self._headings: list[str] = []
        self._body: list[str] = []

    def add_section(self, heading: str, blocks: Iterable[Block]) -> None:
        """One without blocks is left out."""
        if parts := [self._render(block) for block in blocks]:
            self._body += [f'<h2 id="part-{len(self._headings)}">{_text(heading)}</h2>', *parts]
            self._headings.append(_text(heading))

    def write(self) -> None:
        links = " ".join(f'<a href="#part-{number}">{heading}</a>' for number, heading in enumerate(self._headings))
        top = f"<title>{self._title}</title>\n<h1>{self._title}</h1>\n<nav>{links}</nav>"
        files.write_text(self._path, "\n".join([_HEAD, top, *self._body, "</html>\n"]))

    def _render(self, block: Block) -> str:
        if isinstance(block, str):
            return f"<p>{_text(block)}</p>"
        if isinstance(block, Table):
            lines = [_row("th", block.header), *(_row("td", row) for row in block.rows)]
            return "\n".join(["<table>", *lines, "</table>"])
        self._save(block, "png")
        source = "data:image/svg+xml;base64," + base64.b64encode(self._save(block, "svg")).decode()
        caption, name = _text(block.caption), _text(block.name)
        return f'<figure><img src="{source}" alt="{name}"><figcaption>{caption}</figcaption></figure>'

    def _save(self, picture: Picture, kind: str) -> bytes:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")  # in the page, the browser's own fonts draw the text
            picture.figure.savefig(content := io.BytesIO(), format=kind)
        with files.written_aside(self.figures / f"{picture.name}.{kind}") as aside:
            aside.write_bytes(content.getvalue())
        return content.getvalue()


def _text(value: object) -> str:
    return escape(legible(value))


def _row(tag: str, cells: Sequence[object]) -> str:
    return "<tr>" + "".join(f"<{tag}>{_text(cell)}</{tag}>" for cell in cells) + "</tr>"
