"""Writes sections as one HTML page, as Markdown, and as CSV and PNG files. Text stays text in each."""

import base64
import csv
import html
import io
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure

from wr_jax.experiments.outputs import write_figure, write_output

Cell = str | int | float | None

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 72rem; margin: 2rem auto; padding: 0 1rem; color: #222 }
h2 { margin-top: 2.5rem } img { max-width: 100% } div { overflow-x: auto; margin: 1rem 0 }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .2rem .7rem; border-bottom: 1px solid #ddd; text-align: left } th { vertical-align: bottom }
"""


class Name(str):
    """A name that the user chose."""


class Table(NamedTuple):
    """Rows that all have the same columns. `name` names its file."""

    name: str
    rows: Sequence[dict[str, Cell]]


class Picture(NamedTuple):
    """A figure. `name` names its file."""

    name: str
    figure: Figure


class Section(NamedTuple):
    """A title over paragraphs, tables and pictures."""

    title: str
    parts: Sequence[str | Table | Picture]


def write_document(folder: Path, title: str, sections: Sequence[Section]) -> Path:
    """Returns the path of the page."""
    page, markdown = [f"<h1>{html.escape(title)}</h1>"], [f"# {_markdown(title)}"]
    for section in sections:
        page.append(f"<h2>{html.escape(section.title)}</h2>")
        markdown.append(f"## {_markdown(section.title)}")
        for part in section.parts:
            if isinstance(part, Table):
                as_html, as_markdown = _table(folder, part)
            elif isinstance(part, Picture):
                as_html, as_markdown = _picture(folder, part)
            else:
                as_html, as_markdown = f"<p>{html.escape(part)}</p>", _markdown(part)
            page.append(as_html)
            markdown.append(as_markdown)
    head = (
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        f"<title>{html.escape(title)}</title><style>{_STYLE}</style>"
    )
    write_output(folder / "report.md", "\n\n".join(markdown) + "\n")
    write_output(folder / "index.html", "\n".join([head, *page, "</html>\n"]))
    return folder / "index.html"


def _table(folder: Path, table: Table) -> tuple[str, str]:
    head, body = list(table.rows[0]), [list(row.values()) for row in table.rows]
    text = io.StringIO()
    csv.writer(text).writerows([head, *([_spreadsheet(cell) for cell in row] for row in body)])
    write_output(folder / f"{table.name}.csv", "\ufeff" + text.getvalue())  # Excel reads UTF-8 only after a BOM.

    # For reading, leave out the columns that are empty.
    columns = [[name, *map(_shown, cells)] for name, *cells in zip(head, *body, strict=True) if set(cells) != {None}]
    head, *body = zip(*columns, strict=True)

    def tagged(tag: str, row: Sequence[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in row) + "</tr>"

    lines = [map(_markdown, head), ["---"] * len(head), *(map(_markdown, row) for row in body)]
    return (
        f"<div><table>{tagged('th', head)}{''.join(tagged('td', row) for row in body)}</table></div>",
        "\n".join(f"| {' | '.join(line)} |" for line in lines),
    )


def _picture(folder: Path, picture: Picture) -> tuple[str, str]:
    png = write_figure(folder / f"{picture.name}.png", picture.figure)
    source = f"data:image/png;base64,{base64.b64encode(png).decode()}"
    return f'<div><img alt="{picture.name}" src="{source}"></div>', f"![{picture.name}]({picture.name}.png)"


def _shown(cell: Cell) -> str:
    if isinstance(cell, float):
        return f"{cell:.4f}" if 0.01 <= abs(cell) < 1e6 else f"{cell:.3g}"
    return "" if cell is None else str(cell)


def _spreadsheet(cell: Cell) -> Cell:
    """A leading apostrophe keeps a spreadsheet from reading a name as a formula, a number or a date."""
    return f"'{cell}" if isinstance(cell, Name) and re.match(r"[\s=+\-@\d]|\.\d", cell) else cell


def _markdown(text: str) -> str:
    return re.sub(r"([\\`*\[\]<>|&~$#]|\b_|_\b)", r"\\\1", " ".join(text.splitlines()))
