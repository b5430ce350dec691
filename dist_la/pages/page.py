"""The page: headings, tables and figures, in one file that loads nothing and runs nothing."""

import base64
import io
import re
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from html import escape

from matplotlib.figure import Figure

_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="generator" content="dist_la report">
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
.headline { font-size: 1.15rem; color: #1a1a1a; border-left: 5px solid #0072b2; background: #f1f7fb;
            padding: .6rem 1rem }
.alarm { border-color: #d55e00; background: #fdf2ea }
.short { white-space: nowrap }
summary { cursor: pointer; color: #0072b2 }
table { margin: 1rem 0; border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .25rem 1.6rem .25rem 0; text-align: left; border-bottom: 1px solid #e4e4e4 }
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
    folded: str | None = None  # the words on which the reader clicks to see the table


@dataclass(frozen=True)
class Headline:
    """A sentence that stands out."""

    text: str
    alarm: bool = False


Block = Picture | Table | Headline | str


def legible(text: object) -> str:
    """Without control characters and undecodable bytes, which a file's name may hold and XML may not."""
    return re.sub("[\x00-\x09\x0b-\x1f\x7f\ud800-\udfff\ufffe\uffff]", "\ufffd", str(text))


class Page:
    """Collects sections. Each figure is also kept in `figures`, as an SVG and a PNG file by their names."""

    def __init__(self, title: str) -> None:
        self.figures: dict[str, bytes] = {}
        self._title = _text(title)
        self._headings: list[str] = []
        self._body: list[str] = []

    def add_section(self, heading: str, blocks: Iterable[Block]) -> None:
        """A section without blocks is left out."""
        if parts := [self._render(block) for block in blocks]:
            self._body += [f'<h2 id="part-{len(self._headings)}">{_text(heading)}</h2>', *parts]
            self._headings.append(_text(heading))

    def html(self) -> str:
        links = " ".join(f'<a href="#part-{number}">{heading}</a>' for number, heading in enumerate(self._headings))
        top = f"<title>{self._title}</title>\n<h1>{self._title}</h1>\n<nav>{links}</nav>"
        return "\n".join([_HEAD, top, *self._body, "</html>\n"])

    def _render(self, block: Block) -> str:
        if isinstance(block, str):
            return f"<p>{_text(block)}</p>"
        if isinstance(block, Headline):
            return f'<p class="headline{" alarm" * block.alarm}">{_text(block.text)}</p>'
        if isinstance(block, Table):
            lines = [_row("th", block.header), *(_row("td", row) for row in block.rows)]
            table = "\n".join(["<table>", *lines, "</table>"])
            return f"<details><summary>{_text(block.folded)}</summary>{table}</details>" if block.folded else table
        self._save(block, "png")
        source = "data:image/svg+xml;base64," + base64.b64encode(self._save(block, "svg")).decode()
        caption, name = _text(block.caption), _text(block.name)
        return f'<figure><img src="{source}" alt="{name}"><figcaption>{caption}</figcaption></figure>'

    def _save(self, picture: Picture, kind: str) -> bytes:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")  # in the page, the browser's own fonts draw the text
            picture.figure.savefig(content := io.BytesIO(), format=kind)
        self.figures[f"{picture.name}.{kind}"] = content.getvalue()
        return content.getvalue()


def _text(value: object) -> str:
    return escape(legible(value))


def _row(tag: str, cells: Sequence[object]) -> str:
    """A short cell, such as a figure with its interval, is never broken over lines."""
    starts = [f'<{tag} class="short">' if len(str(cell)) <= 24 else f"<{tag}>" for cell in cells]
    return (
        "<tr>" + "".join(f"{start}{_text(cell)}</{tag}>" for start, cell in zip(starts, cells, strict=True)) + "</tr>"
    )
