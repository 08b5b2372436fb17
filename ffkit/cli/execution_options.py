"""The execution options and the final summary that `extract` and `perturb` share."""

import functools
import os
import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import click

from ffkit.core.records import CLASS_NAMES

from .output import print_json, print_table

if TYPE_CHECKING:
    from ffkit.store import Store, StoredVideo

UNREADABLE_EXIT_STATUS = 3
_MAX_FAILURES_SHOWN = 10


def _parse_part(context: click.Context, parameter: click.Parameter, value: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"(\d+)/(\d+)", value)):
        raise click.BadParameter(f"expected I/N, such as 2/8, not {value!r}")
    return int(match[1]), int(match[2])


_OPTIONS = (
    click.option(
        "--workers", type=click.IntRange(min=1), help="Videos decoded at once.  [default: one per core]"
    ),
    click.option(
        "--executor",
        type=click.Choice(["local", "ray"]),
        default="local",
        help="Run workers on this machine, or on a Ray cluster.",
    ),
    click.option(
        "--ray-address", metavar="HOST:PORT", help="A Ray cluster to join.  [default: start a local Ray]"
    ),
    click.option(
        "--part",
        metavar="I/N",
        default="1/1",
        callback=_parse_part,
        help="Process only the I-th of N subsets of the videos, as in a Slurm array.",
    ),
    click.option(
        "--timeout",
        "timeout_seconds",
        type=click.FloatRange(min=0, min_open=True),
        metavar="SECONDS",
        help="The time limit for one video.  [default: 300, plus 5 per MB]",
    ),
)


def add_execution_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the options to `command`, which receives them and `--device` as the argument `execution`."""

    @functools.wraps(command)
    def run_with_execution(*arguments: Any, **options: Any) -> None:
        # This CLI process only schedules work, and importing numpy would start a spinning thread on every core.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
        from ffkit.jobs import Execution

        names = Execution.__dataclass_fields__.keys() & options.keys()
        execution = Execution(**{name: options.pop(name) for name in names})
        command(*arguments, execution=execution, **options)

    for option in reversed(_OPTIONS):
        run_with_execution = option(run_with_execution)
    return run_with_execution


def report_results(
    videos: Sequence["StoredVideo"], stores: Sequence["Store"], json_fields: dict[str, Any] | None
) -> None:
    """Print the counts by class, as JSON with `json_fields` unless that is None. Exit if a video failed."""
    from ffkit.store import STATUSES

    counts = {}
    for label, name in CLASS_NAMES.items():
        if members := [video for video in videos if video.label == label]:
            statuses = Counter(video.status for video in members)
            counts[name] = {"videos": len(members)} | {status: statuses[status] for status in STATUSES}
            counts[name]["faces"] = sum(video.face_count for video in members)
    if json_fields is not None:
        print_json(json_fields | {"classes": counts})
    else:
        if counts:
            rows = [[name, *row.values()] for name, row in counts.items()]
            print_table(["class", "videos", *STATUSES, "faces"], rows)
        for store in stores:
            click.echo(f"{store.path} holds {store.face_count:,} faces of {len(store.videos):,} videos.")
    exit_if_unreadable(videos)


def exit_if_unreadable(videos: Sequence["StoredVideo"]) -> None:
    from ffkit.jobs.supervisor import INTERNAL_ERROR

    failed = [video for video in videos if video.status == "failed"]
    for video in failed[:_MAX_FAILURES_SHOWN]:
        kind = "Not done" if video.reason.startswith(INTERNAL_ERROR) else "Unreadable"
        click.echo(f"{kind}: {video.id}: {video.reason}", err=True)
    if len(failed) > _MAX_FAILURES_SHOWN:
        click.echo(f"... {len(failed):,} in total. `ffkit preview` lists them.", err=True)
    if failed:
        has_internal_error = any(video.reason.startswith(INTERNAL_ERROR) for video in failed)
        raise SystemExit(1 if has_internal_error else UNREADABLE_EXIT_STATUS)
