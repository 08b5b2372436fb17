from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ffkit.core.records import SCHEMES
from ffkit.system.files import expand_user_path

from .execution_options import add_execution_options, report_results
from .output import json_option

if TYPE_CHECKING:
    from ffkit.jobs import Execution
    from ffkit.store import Store, StoredVideo


def _split_at_commas(context: click.Context, option: click.Parameter, values: Iterable[str]) -> list[str]:
    return [name.strip().lower() for value in values for name in value.split(",")]


_LIST_OPTION: dict[str, Any] = {"multiple": True, "callback": _split_at_commas}


@click.command()
@click.argument("store", type=expand_user_path, required=False)
@click.option(
    "--kind",
    "kinds",
    metavar="KIND,...",
    help="saturation, contrast, noise, blur, pixel, block, jpeg or compression. "
    "all: the first five, which are the SFDT paper's.  [required]",
    **_LIST_OPTION,
)
@click.option(
    "--level",
    "levels",
    metavar="N,...",
    help="1 to 5, or all.  [default: 3; all for --kind all]",
    **_LIST_OPTION,
)
@click.option(
    "--on",
    type=click.Choice(["frame", "crop"]),
    default="frame",
    help="frame: perturb the videos and crop again, as published tables do. crop: perturb the stored faces.",
)
@click.option(
    "--out",
    type=expand_user_path,
    metavar="STORE",
    help="The new store; for several variants, their parent directory.  [default: STORE-KIND-LEVEL]",
)
@click.option(
    "--split", metavar="SPLIT,...", help="train, val or test.  [default: every video]", **_LIST_OPTION
)
@click.option("--scheme", type=click.Choice(SCHEMES), default="official", help="The scheme of --split.")
@click.option(
    "--root",
    type=expand_user_path,
    multiple=True,
    metavar="DIR",
    help="The videos' new directory. Repeatable.",
)
@click.option("--seed", default=0, help="The random seed for noise and block.")
@click.option("--codec", help="raw or compact.  [default: that of STORE]")
@add_execution_options
@json_option
def command(
    store: Path | None,
    kinds: list[str],
    levels: list[str],
    split: list[str],
    execution: "Execution",
    as_json: bool,
    **options: Any,
) -> None:
    """Create perturbed copies of a store, for robustness tests. Run it again to resume."""
    from ffkit.perturb import perturb_store, variants_of
    from ffkit.store import find_default_store

    source, variants = store or find_default_store(), variants_of(kinds, levels)
    copies = perturb_store(source, variants, split=split or None, execution=execution, **options)
    videos = [video for video in _merge_outcomes(copies.values()) if execution.is_in_part(video.id)]
    entries = [{**variant._asdict(), "store": copy.path} for variant, copy in copies.items()]
    report_results(videos, list(copies.values()), {"stores": entries} if as_json else None)


def _merge_outcomes(stores: Iterable["Store"]) -> list["StoredVideo"]:
    """Return one record per video: a failed one if the video failed in any store."""
    outcomes: dict[str, StoredVideo] = {}
    for video in (video for store in stores for video in store.videos):
        if video.id not in outcomes or video.status == "failed":
            outcomes[video.id] = video
    return list(outcomes.values())
