from pathlib import Path
from typing import Any

import click

from ffkit.core.errors import InputError
from ffkit.system.files import expand_user_path

from .metric_options import add_metric_options
from .model_options import overlap_option, trained_on_option
from .output import json_option, print_json

OVERLAP_NOT_CHECKED = "Overlap with training was not checked. To check it, pass the store and --trained-on."


@click.command()
@click.argument("file", type=expand_user_path)
@click.argument("stores", type=expand_user_path, nargs=-1, metavar="[STORE]...")
@click.option(
    "--threshold",
    type=float,
    help="The lowest score that is classified as fake. Required for scores outside 0 to 1.  [default: 0.5]",
)
@click.option("--label-column", metavar="NAME", help="The ground truth column, if several are plausible.")
@click.option("--score-column", metavar="NAME", help="The score column, if several are plausible.")
@add_metric_options
@trained_on_option
@overlap_option
@json_option
def command(
    file: Path,
    stores: tuple[Path, ...],
    trained_on: tuple[str, ...],
    overlap: str,
    as_json: bool,
    **options: Any,
) -> None:
    """Compute the metrics of any detector's scores in a CSV file.

    FILE has the columns video, label (1 or fake, 0 or real) and score (higher is more likely fake), and
    optionally method, track and group. A video's rows are its frames, and track identifies the person.

    With STORE and --trained-on, videos that overlap with training are excluded, as in `ffkit eval`.
    """
    from sfdt_model import score_file, score_unseen

    from .metrics_table import print_summary

    if trained_on and not stores:
        raise InputError(f"`trained_on` requires the store of the scored videos. Pass it after {file}.")
    filtered = score_unseen(file, stores, trained_on, overlap=overlap, **options) if stores else None
    summary = filtered or score_file(file, **options)
    if as_json:
        print_json(summary)
        return
    print_summary(summary)
    if filtered and filtered.missing_test_videos:
        click.echo(f"Test videos of the stores that the file lacks: {filtered.missing_test_videos:,}.")
    click.echo(filtered.overlap if filtered else OVERLAP_NOT_CHECKED)
