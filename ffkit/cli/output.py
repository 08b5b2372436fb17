"""Command output: results go to stdout, log messages to stderr."""

import json
import logging
import re
from collections.abc import Iterable, Sequence

import click

json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")

_SETTING_PATTERN = re.compile(r'`(\w+)(?:="?([^`"]*)"?)?`')


def replace_settings_with_flags(message: str, command: click.Command | None = None) -> str:
    """Rewrite `scheme`, `device="cpu"` and `prune=True` as flags of `command` (default: the running one)."""
    context = click.get_current_context(silent=True)
    command = command or (context.command if context else None)
    options = {
        name: option
        for option in (command.params if command else ())
        if isinstance(option, click.Option)
        for name in (option.name, option.opts[0].lstrip("-").replace("-", "_"))
    }

    def format_flag(setting: re.Match[str]) -> str:
        name, value = setting.groups()
        if (option := options.get(name)) is None:
            return setting[0]
        if option.is_flag:
            return (option.secondary_opts if value == "False" and option.secondary_opts else option.opts)[0]
        return f"{option.opts[0]} {value}" if value else option.opts[0]

    return _SETTING_PATTERN.sub(format_flag, message)


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        click.echo(prefix + replace_settings_with_flags(record.getMessage()), err=True)


def log_to_stderr() -> None:
    for package in ("ffkit", "sfdt_model"):
        logger = logging.getLogger(package)
        logger.handlers = [_StderrHandler()]
        logger.setLevel(logging.INFO)


def print_json(document: object) -> None:
    """Print dataclasses, structs and plain values as ASCII JSON. NaN and infinity become null."""
    from msgspec.json import encode

    click.echo(json.dumps(json.loads(encode(document, enc_hook=str)), indent=2))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a table whose numeric columns are right-aligned."""
    from tabulate import tabulate

    rows = list(rows)
    is_numeric = (any(isinstance(cell, int | float) for cell in column) for column in zip(*rows, strict=True))
    align = ["right" if numeric else "left" for numeric in is_numeric]
    cells = [[f"{cell:,}" if isinstance(cell, int) else str(cell) for cell in row] for row in (header, *rows)]
    click.echo(tabulate(cells, tablefmt="plain", colalign=align or None, disable_numparse=True))
