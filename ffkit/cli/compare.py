from functools import partial
from pathlib import Path
from typing import Any

import click

from ffkit.system.files import expand_user_path

from .output import json_option, print_json


def _to_pair(context: click.Context, option: click.Parameter, values: tuple[Any, ...]) -> tuple[Any, Any]:
    if len(values) > 2:
        raise click.BadParameter(f"expected 1 or 2 values, got {len(values)}.")
    return (values[0], values[-1]) if values else (None, None)


_pair_option = partial(click.option, multiple=True, callback=_to_pair)


@click.command()
@click.argument("a", type=expand_user_path)
@click.argument("b", type=expand_user_path)
@click.argument("stores", type=expand_user_path, nargs=-1, metavar="[STORE]...")
@_pair_option("--threshold", "thresholds", type=float, help="The lowest fake score.  [default: 0.5]")
@_pair_option("--label-column", "label_columns", metavar="NAME", help="The ground truth column.")
@_pair_option("--score-column", "score_columns", metavar="NAME", help="The score column.")
@json_option
def command(a: Path, b: Path, stores: tuple[Path, ...], as_json: bool, **options: Any) -> None:
    """Test whether two detectors differ, on the videos that both scored.

    A and B are each an output directory of `ffkit eval`, or a CSV file as for `ffkit score`. Pass an option
    once for both, or twice for A and B. With STORE, the test videos that each file lacks are counted.
    """
    from sfdt_model import compare

    from .metrics_table import print_comparison

    comparison = compare(a, b, stores, **options)
    if as_json:
        print_json(comparison)
    else:
        click.echo(f"A is {a}\nB is {b}\n")
        print_comparison(comparison)
