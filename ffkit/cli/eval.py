from pathlib import Path
from typing import Any

import click

from ffkit.core.records import SPLITS
from ffkit.system.files import expand_user_path
from sfdt_model.settings import EvalSettings

from .metric_options import add_metric_options
from .model_options import (
    RUN_HELP,
    add_loading_options,
    is_rank_zero,
    methods_option,
    other_crop_option,
    overlap_option,
    pop_loading_options,
    test_scheme_option,
)
from .output import json_option, print_json
from .startup import suspend_gc_for_torch_import


@click.command(epilog=RUN_HELP)
@click.argument("run")
@click.argument("stores", type=expand_user_path, nargs=-1, metavar="[STORE]...")
@click.option(
    "--out",
    type=expand_user_path,
    metavar="DIR",
    help="Directory for the scores and metrics.  [default: in RUN/eval]",
)
@click.option(
    "--split",
    type=click.Choice(("auto", *SPLITS, "all")),
    default="auto",
    help="The split to evaluate. auto is test, or all for videos without a test split of their own that the "
    "detector did not train on.",
)
@test_scheme_option
@methods_option
@overlap_option
@click.option("--pool", is_flag=True, help="Evaluate the videos of all stores together.")
@click.option("--features", is_flag=True, help="Also save features.npy, with one row per row of scores.csv.")
@add_metric_options
@other_crop_option
@add_loading_options
@json_option
def command(
    run: str,
    stores: tuple[Path, ...],
    out: Path | None,
    pool: bool,
    features: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Evaluate a detector on stored faces: accuracy, AUC, AP and EER.

    Each STORE is evaluated separately. Without one, the run's training stores are pooled.
    """
    from .metrics_table import print_evaluation, print_evaluations

    with suspend_gc_for_torch_import():
        from sfdt_model import evaluate, evaluate_each, load_run

    load_options = pop_loading_options(options)
    settings = EvalSettings(**options)
    detector = load_run(run, **load_options)
    if len(stores) > 1 and not pool:
        evaluations = evaluate_each(detector, stores, out, settings, features=features)
        if is_rank_zero() and as_json:
            print_json({"evaluations": evaluations})
        elif is_rank_zero():
            print_evaluations(dict(zip(map(str, stores), evaluations, strict=True)))
        return
    evaluation = evaluate(detector, stores, out, settings, features=features)
    if is_rank_zero():
        (print_json if as_json else print_evaluation)(evaluation)
