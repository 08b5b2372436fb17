from pathlib import Path

import click

from ffkit.system.files import expand_user_path

from .output import json_option, print_json


@click.command("preview")
@click.argument("store", type=expand_user_path, required=False)
@click.option(
    "--out", type=expand_user_path, help="An .html file or directory.  [default: runs/preview-STORE.html]"
)
@json_option
def command(store: Path | None, out: Path | None, as_json: bool) -> None:
    """Save an HTML page and a contact sheet of a store's faces."""
    from ffkit.report import save_preview
    from ffkit.store import Store, find_default_store

    preview = save_preview(Store(store or find_default_store()), out)
    if as_json:
        print_json(preview)
    else:
        click.echo(f"Saved {preview.page} and {preview.contact_sheet}.")
