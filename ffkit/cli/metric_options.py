"""The options that `eval` and `score` share."""

from collections.abc import Callable

import click

from ffkit.system.files import expand_user_path

_METRIC_OPTIONS = (
    click.option(
        "--faceless-score",
        type=float,
        metavar="SCORE",
        help="Give a video without a face this score, such as 0.5 for Self-Blended Images' protocol.  "
        "[default: exclude it]",
    ),
    click.option(
        "--by",
        multiple=True,
        metavar="COLUMN",
        help="Also measure the videos of each value of this column, such as gender. Repeatable.",
    ),
    click.option(
        "--metadata",
        type=expand_user_path,
        metavar="FILE.csv",
        help="A table with a video column and the columns of --by.",
    ),
)


def add_metric_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in _METRIC_OPTIONS:
        command = option(command)
    return command
