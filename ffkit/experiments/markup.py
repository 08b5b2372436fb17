"""The structure of a report, and its rendering as Markdown and as LaTeX, which escapes all text."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tabulate import tabulate

_MARKDOWN_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "\\`*_[]|#"}
    | {character: f"&#{ord(character)};" for character in "<>&~$"}  # not every dialect escapes these
)
_LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {character: f"{{{character}}}" for character in "[]*"}  # after \\ or a rule, they would be arguments
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"|": r"\textbar{}", "<": r"\textless{}", ">": r"\textgreater{}", "±": r"$\pm$"}
)
_LATEX_PREAMBLE = r"""\documentclass{article}
\usepackage[T1]{fontenc}
\usepackage[margin=2cm]{geometry}
\usepackage{amsmath,amssymb,booktabs,graphicx}
% pdflatex prints a question mark for a character that its fonts lack, and continues.
\makeatletter\def\UTFviii@undefined@err#1{?}\makeatother
\setlength{\parindent}{0pt}\setlength{\parskip}{1ex}
\begin{document}"""


class Cell(NamedTuple):
    text: str
    latex: str | None = None  # written unescaped, instead of `text`
    is_bold: bool = False


class ReportTable(NamedTuple):
    title: str
    text_header: Sequence[Cell]  # left-aligned columns
    number_header: Sequence[Cell]  # right-aligned columns, which follow them
    rows: list[list[Cell]]


class Document(NamedTuple):
    title: str
    warnings: list[str]
    introduction: list[str]
    metric_tables: list[ReportTable]
    protocol_tables: list[ReportTable]
    notes: list[str]
    figure_captions: dict[str, str]  # by file name, without the suffix


def to_markdown(document: Document) -> str:
    blocks = [
        f"# {_escape_markdown(document.title)}",
        *(f"> {_escape_markdown(warning)}" for warning in document.warnings),
        *map(_escape_markdown, document.introduction),
        *map(_format_markdown_table, document.metric_tables),
        *(f"![{_escape_markdown(text)}]({name}.png)" for name, text in document.figure_captions.items()),
        *map(_format_markdown_table, document.protocol_tables),
        "## Notes",
        *map(_escape_markdown, document.notes),
    ]
    return "\n\n".join(blocks) + "\n"


def to_latex(document: Document) -> str:
    """Return a complete document, whose tables can be copied into a paper unchanged."""
    blocks = [
        _LATEX_PREAMBLE,
        rf"\section*{{{escape_latex(document.title)}}}",
        *(rf"\textbf{{{escape_latex(warning)}}}" for warning in document.warnings),
        *map(escape_latex, document.introduction + document.notes),
        *map(_format_latex_table, document.metric_tables + document.protocol_tables),
        r"\clearpage",
        *(_format_latex_figure(name, caption) for name, caption in document.figure_captions.items()),
        r"\end{document}",
    ]
    return "\n\n".join(blocks) + "\n"


def to_latex_tables(document: Document) -> str:
    """Return only the result tables, for a paper to input."""
    return "\n\n".join(map(_format_latex_table, document.metric_tables)) + "\n"


def _collapse_whitespace(text: str) -> str:
    return " ".join("".join(char if char.isprintable() else " " for char in text).split())


def _escape_markdown(text: str) -> str:
    return _collapse_whitespace(text).translate(_MARKDOWN_ESCAPES)


def _format_table(table: ReportTable, format_cell: Callable[[Cell], str], style: str) -> str:
    header = list(map(format_cell, [*table.text_header, *table.number_header]))
    rows = [list(map(format_cell, row)) for row in table.rows]
    alignment = ["left"] * len(table.text_header) + ["right"] * len(table.number_header)
    return tabulate(rows, header, style, colalign=alignment, disable_numparse=True)


def _format_markdown_cell(cell: Cell) -> str:
    return f"**{_escape_markdown(cell.text)}**" if cell.is_bold else _escape_markdown(cell.text)


def _format_markdown_table(table: ReportTable) -> str:
    return f"## {_escape_markdown(table.title)}\n\n{_format_table(table, _format_markdown_cell, 'pipe')}"


def escape_latex(text: str) -> str:
    return re.sub(r"-(?=-)", "-{}", _collapse_whitespace(text).translate(_LATEX_ESCAPES))


def _format_latex_cell(cell: Cell) -> str:
    return escape_latex(cell.text) if cell.latex is None else " ".join(cell.latex.splitlines())


def _format_latex_figure(name: str, caption: str) -> str:
    return rf"""\IfFileExists{{{name}.pdf}}{{\begin{{figure}}[!htbp]\centering
\resizebox{{\ifdim\width>\linewidth\linewidth\else\width\fi}}{{!}}{{\includegraphics{{{name}.pdf}}}}
\caption{{{escape_latex(caption)}}}
\end{{figure}}}}{{}}"""


def _format_latex_table(table: ReportTable) -> str:
    # tabulate's booktabs style would escape each cell again.
    begin, _, header, _, *rows, _, end = _format_table(table, _format_latex_cell, "latex_raw").split("\n")
    tabular = "\n".join([begin, r"\toprule", header, r"\midrule", *rows, r"\bottomrule", end])
    return rf"""\begin{{table}}[!htbp]\centering
\caption{{{escape_latex(table.title)}}}\smallskip
\resizebox{{\ifdim\width>\linewidth\linewidth\else\width\fi}}{{!}}{{%
{tabular}}}
\end{{table}}"""
