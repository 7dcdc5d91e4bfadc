"""Tables and figures as files. In every format a user's text stays text."""

import csv
import json
import warnings
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from factorbench.analysis.presenting.views import View

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_LATEX = {
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "*": "{*}",
    "×": r"$\times$",
    "÷": r"$\div$",
    "−": "$-$",
    "–": "--",
}
_LATEX |= dict.fromkeys(map(chr, [*range(32), 0x7F, 0x85, 0x2028, 0x2029]), " ")
"""The replacements for what pandas does not escape. After a row's end, `[` and `*` would be read as its options."""
_FORMULA_STARTS = ("=", "+", "-", "@", "\uff1d", "\uff0b", "\uff0d", "\uff20")
"""The characters that start a formula in a spreadsheet. Excel also takes the full-width forms."""


def write_csv(table: pd.DataFrame, path: Path) -> None:
    path.write_text(csv_text(table), "utf-8", newline="")


def csv_text(table: pd.DataFrame) -> str:
    inert = table.map(_inert).rename(columns=_inert)
    text = inert.to_csv(index=False, lineterminator="\n", float_format="%.10g")
    if "\r" in text:
        # Python quotes only the line end that it writes itself, but every reader also ends a row at a carriage return.
        return inert.to_csv(index=False, lineterminator="\n", float_format="%.10g", quoting=csv.QUOTE_ALL)
    return text


def _inert(value: object) -> object:
    """Return a value that a spreadsheet will not run: text that starts like a formula gets an apostrophe."""
    if isinstance(value, dict | list):
        return json.dumps(value)
    if isinstance(value, str) and (value.startswith(("\t", "\r")) or value.lstrip().startswith(_FORMULA_STARTS)):
        try:
            float(value)
        except ValueError:
            return f"'{value}"
    return value


def latex(view: View, source: str) -> str:
    """Return the view as a LaTeX `tabular`, under a comment that names it and its source."""
    replacements = str.maketrans(_LATEX)

    def replace_rest(escaped: object) -> str:
        return str(escaped).translate(replacements)

    styler = view.shown.style.hide(axis="index").format(replace_rest, escape="latex")
    styler = styler.format_index(replace_rest, axis="columns", escape="latex")
    # By default a Styler silently drops the rows of a large table.
    with pd.option_context("styler.render.max_elements", view.shown.size + 1, "styler.render.max_rows", None):
        tabular = styler.to_latex(column_format="l" * len(view.shown.columns), hrules=True)
    return f"% {' '.join(view.title.split())}. {' '.join(source.split())}. Needs the booktabs package.\n{tabular}"


def write_figure(figure: "Figure", stem: Path) -> Path:
    """Write a PDF and a PNG, with the same bytes for the same figure, and return the PNG's path."""
    import matplotlib

    png = stem.with_name(f"{stem.name}.png")
    # Journals refuse the Type 3 fonts that matplotlib would embed.
    with matplotlib.rc_context({"pdf.fonttype": 42, "text.parse_math": False}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        figure.savefig(png, dpi=160, metadata={"Software": None})
        # The PDF keeps the PNG's layout. Finding it again would take a quarter of the time of both.
        figure.set_layout_engine(None)
        figure.savefig(png.with_suffix(".pdf"), metadata={"CreationDate": None, "Creator": None, "Producer": None})
    return png
