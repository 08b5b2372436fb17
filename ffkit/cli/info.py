from pathlib import Path

import click

from ffkit.system.files import expand_user_path

from .output import json_option, print_json, print_table


@click.command("info")
@click.argument("store", type=expand_user_path, required=False)
@json_option
def command(store: Path | None, as_json: bool) -> None:
    """Show a store's counts, splits, leakage and shortcuts."""
    from ffkit.report import describe_store
    from ffkit.report.tables import build_tables, format_summary, format_warnings
    from ffkit.store import Store, find_default_store

    overview = describe_store(Store(store or find_default_store()))
    if as_json:
        print_json(overview)
        return
    click.echo("\n".join([overview.path, *format_summary(overview)]))
    for table in build_tables(overview):
        click.echo(f"\n{table.title}")
        print_table(table.header, table.rows)
        for note in table.notes:
            click.echo(note)
    if lines := format_warnings(overview):
        click.echo("\n".join(["", *lines]))
