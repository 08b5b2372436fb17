from pathlib import Path

import click

from ffkit.system.files import expand_user_path

from .output import json_option, print_json


@click.command()
@click.argument("store", type=expand_user_path, required=False)
@click.option("--repair", is_flag=True, help="Rename damaged shards, so that a rerun recreates them.")
@json_option
def command(store: Path | None, repair: bool, as_json: bool) -> None:
    """Check every byte of a store against its checksums."""
    from ffkit.store import find_default_store, verify_store

    result = verify_store(store or find_default_store(), repair=repair)
    if as_json:
        print_json(result)
    elif not result.damaged:
        click.echo(f"All {result.shards:,} shards are intact, with {result.faces:,} faces.")
    elif repair:
        click.echo(f"Removed {', '.join(result.damaged)}. Rerun the command that created the store.")
    else:
        click.echo("\n".join(result.damaged.values()))
    if result.damaged and not repair:
        raise SystemExit(1)
