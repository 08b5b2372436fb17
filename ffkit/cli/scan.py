from pathlib import Path
from typing import TYPE_CHECKING

import click
from msgspec import to_builtins
from msgspec.structs import asdict

from ffkit.core.records import SPLITS

from .dataset_options import DatasetOptions, add_dataset_options
from .output import json_option, print_json, print_table

if TYPE_CHECKING:
    from ffkit.datasets.summary import MethodCount, ScanSummary

_MAX_PRINTED_FILES = 5


@click.command("scan")
@add_dataset_options
@click.option("--frames", type=click.IntRange(min=1), default=32, help="Frames per video, for the estimate.")
@click.option("--size", type=click.IntRange(min=1), default=256, help="Crop size, for the estimate.")
@json_option
def command(dataset: DatasetOptions, frames: int, size: int, as_json: bool) -> None:
    """Report a dataset's video counts, leakage and estimated store size. Decodes no video.

    Without --dataset, list the built-in datasets and search for them in --root.
    """
    from ffkit.datasets import summarize_scan

    if dataset.dataset is None:
        _print_datasets(dataset.root, as_json)
        return
    scan = dataset.run_scan()
    videos = dataset.select_videos(scan.videos)
    summary = summarize_scan(scan, videos, scheme=dataset.scheme, frames=frames, size=size)
    if as_json:
        records = [{**to_builtins(video), "split": video.splits.get(dataset.scheme)} for video in videos]
        print_json({**asdict(summary), "videos": records})
    else:
        _print_summary(summary)


def _print_datasets(directory: Path | None, as_json: bool) -> None:
    from ffkit.datasets import find_datasets

    datasets = find_datasets(directory)
    if as_json:
        print_json({"datasets": [dataset._asdict() for dataset in datasets]})
    else:
        print_table(("dataset", "title", "root"), ((d.name, d.title, d.root or "-") for d in datasets))
        click.echo("\nScan one with --dataset NAME --root DIR.")


def _print_summary(summary: "ScanSummary") -> None:
    click.echo(f"{summary.dataset} in {summary.root}, {summary.scheme} split (found/expected)\n")
    if summary.reading:
        click.echo(f"{summary.reading}\n")
    print_table(("class", "method", "videos", *SPLITS, "masks"), map(_format_row, summary.counts))
    problems = {
        "Missing": summary.missing,
        "Empty": summary.empty,
        "Unlisted": summary.unlisted,
        "Other files, not extracted": summary.skipped,
    }
    for title, names in problems.items():
        if names:
            hint = " (--json lists all)" if len(names) > _MAX_PRINTED_FILES else ""
            click.echo("\n  ".join([f"\n{title}: {len(names):,}{hint}", *names[:_MAX_PRINTED_FILES]]))
    click.echo("\n  ".join(["\nLeakage", *(f"{leakage.scheme}: {leakage}" for leakage in summary.leakage)]))
    click.echo(f"\nExtracting {summary.selected:,} videos needs up to {summary.store_bytes / 1e9:,.2f} GB.")


def _format_row(count: "MethodCount") -> tuple[object, ...]:
    by_split = ((count.actual_in_split[split], count.expected_in_split.get(split)) for split in SPLITS)
    cells = (
        f"{actual:,}" if expected is None else f"{actual:,}/{expected:,}"
        for actual, expected in ((count.actual, count.expected), *by_split)
    )
    return count.class_name, count.method, *cells, count.masks
