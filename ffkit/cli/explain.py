from pathlib import Path
from typing import Any

import click

from ffkit.system.files import expand_user_path
from sfdt_model.settings import EvalSettings

from .model_options import (
    RUN_HELP,
    add_loading_options,
    methods_option,
    other_crop_option,
    pop_loading_options,
    split_option,
    test_scheme_option,
)
from .output import json_option, print_json
from .startup import suspend_gc_for_torch_import


@click.command("explain", epilog=RUN_HELP)
@click.argument("run")
@click.argument("stores", type=expand_user_path, nargs=-1, metavar="[STORE]...")
@click.option(
    "--out",
    type=expand_user_path,
    metavar="DIR",
    help="Directory for the pictures.  [default: RUN/explain/STORE]",
)
@click.option("--per-class", type=click.IntRange(min=1), default=4, help="Videos to sample from each class.")
@click.option(
    "--video",
    "videos",
    multiple=True,
    metavar="NAME",
    help="Explain this video instead, named by a unique substring of its path. Repeatable.",
)
@split_option
@test_scheme_option
@methods_option
@other_crop_option
@add_loading_options
@json_option
def command(
    run: str,
    stores: tuple[Path, ...],
    out: Path | None,
    per_class: int,
    videos: tuple[str, ...],
    as_json: bool,
    **options: Any,
) -> None:
    """Explain a detector's scores: Grad-CAM, channels, frequencies and filters."""
    with suspend_gc_for_torch_import():
        from sfdt_model import load_run
        from sfdt_model.explanations import explain

    load_options = pop_loading_options(options)
    settings = EvalSettings(**options)
    detector = load_run(run, **load_options)
    explanation = explain(detector, stores, out, settings, per_class=per_class, videos=videos)
    if as_json:
        print_json(explanation)
    else:
        click.echo(f"Saved {explanation.page}, with {len(explanation.pictures)} pictures beside it.")
