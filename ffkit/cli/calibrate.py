from pathlib import Path
from typing import Any

import click

from ffkit.core.records import SPLITS
from ffkit.system.files import expand_user_path
from sfdt_model.prediction import CALIBRATION_FPR

from .model_options import RUN_HELP, add_loading_options, other_crop_option, pop_loading_options
from .output import json_option, print_json
from .startup import suspend_gc_for_torch_import


@click.command(epilog=RUN_HELP)
@click.argument("run")
@click.argument("stores", type=expand_user_path, nargs=-1, required=True, metavar="STORE...")
@click.option(
    "--fpr",
    type=float,
    default=CALIBRATION_FPR,
    metavar="RATE",
    help="The fraction of real videos to flag, at most.",
)
@click.option(
    "--split", type=click.Choice((*SPLITS, "all")), default="all", help="The split to calibrate on."
)
@other_crop_option
@add_loading_options
@json_option
def command(run: str, stores: tuple[Path, ...], fpr: float, as_json: bool, **options: Any) -> None:
    """Fit a threshold and probabilities on your labelled stores, for `predict` and `export` to use.

    Videos whose footage the detector was trained or validated on are excluded.
    """
    with suspend_gc_for_torch_import():
        from sfdt_model import EvalSettings, calibrate, load_run
    from sfdt_model.runs.profile import CALIBRATION_FILENAME

    detector = load_run(run, **pop_loading_options(options))
    result = calibrate(detector, stores, fpr, EvalSettings(overlap="drop", **options))
    if as_json:
        print_json(result)
        return
    click.echo(
        f"The threshold {result.threshold:.4g} flags {result.measured_fpr:.1%} of {result.real_videos:,} real "
        f"videos and {result.measured_tpr:.1%} of {result.fake_videos:,} fake videos.\n"
        f"Saved {detector.path / CALIBRATION_FILENAME}. `ffkit predict` and `ffkit export` now use it."
    )
