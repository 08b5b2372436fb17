from collections.abc import Iterable
from pathlib import Path
from typing import Any

import click

from ffkit.core.errors import InputError
from ffkit.core.records import SCHEMES, SPLITS
from ffkit.system.files import expand_user_path

from .model_options import add_loading_options, pop_loading_options
from .output import json_option, print_json


@click.command("export")
@click.argument("source", required=False, metavar="[STORE | RUN]")
@click.option(
    "--format", type=click.Choice(("images", "deepfakebench", "webdataset", "onnx")), default="images"
)
@click.option(
    "--out",
    type=expand_user_path,
    metavar="PATH",
    help="A new or empty directory, or FILE.onnx.  [default: exports/STORE-FORMAT, or exports/RUN.onnx]",
)
@click.option(
    "--split", "splits", type=click.Choice(SPLITS), multiple=True, help="Export only this split. Repeatable."
)
@click.option("--scheme", type=click.Choice(SCHEMES), default="official", help="The split scheme.")
@click.option("--path-prefix", help="The path at which DeepfakeBench reads the export, if not --out.")
@click.option("--workers", type=click.IntRange(min=1), default=4, help="The number of writer threads.")
@add_loading_options
@json_option
def command(source: str | None, as_json: bool, **options: Any) -> None:
    """Write a store as image files, for DeepfakeBench, or as WebDataset tars. Or write a detector as ONNX."""
    from ffkit.export import export_store
    from ffkit.store import find_default_store

    loading_options = pop_loading_options(options)
    if options["format"] == "onnx":
        _reject_options(options.keys() - {"format", "out"}, "onnx")
        _export_detector(source, options["out"], loading_options, as_json)
        return
    _reject_options(loading_options, options["format"])
    result = export_store(expand_user_path(source) if source else find_default_store(), **options)
    if as_json:
        print_json(result)
        return
    click.echo(f"Exported {result.faces:,} faces from {result.videos:,} videos to {result.path}.")
    if result.videos_without_faces:
        click.echo(f"Skipped {result.videos_without_faces:,} videos without a face.")


def _reject_options(names: Iterable[str], export_format: str) -> None:
    for name in names:
        if click.get_current_context().get_parameter_source(name) == click.core.ParameterSource.COMMANDLINE:
            raise InputError(f'`{name}` does not apply to `format="{export_format}"`. Omit it.')


def _export_detector(
    run: str | None, out: Path | None, loading_options: dict[str, Any], as_json: bool
) -> None:
    if run is None:
        raise InputError("Name the detector to export: ffkit export RUN --format onnx")
    from sfdt_model import export_onnx, load_run

    detector = load_run(run, **loading_options)
    out = out or Path("exports", f"{detector.path.resolve().name}.onnx")
    difference = export_onnx(detector, out)
    if as_json:
        print_json({"path": out, "max_score_difference": difference})
    else:
        click.echo(f"Exported {out}. On generated images, its scores are within {difference:.1g} of torch's.")
