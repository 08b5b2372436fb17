"""The options that specify a dataset and select videos from it, shared by `scan` and `extract`."""

import functools
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ffkit.core.records import IMAGE_MODES, SCHEMES, SPLITS, ScanOptions, VideoRecord
from ffkit.core.selection import Selection
from ffkit.system.files import expand_user_path

if TYPE_CHECKING:
    from ffkit.datasets import Scan

logger = logging.getLogger(__name__)

_OPTIONS = (
    click.option("--dataset", metavar="NAME", help="A name that `ffkit scan` lists, or a manifest's path."),
    click.option(
        "--root",
        type=expand_user_path,
        metavar="PATH",
        help="Dataset directory.  [default: $FFKIT_DATA/NAME or data/NAME]",
    ),
    click.option("--compression", metavar="NAME", help="FaceForensics++: raw, c23 (the default) or c40."),
    click.option("--method", "methods", metavar="NAME", multiple=True, help="Fakes to select. Repeatable."),
    click.option(
        "--splits",
        "splits_dir",
        type=expand_user_path,
        metavar="DIR",
        help="Directory of the official split lists.",
    ),
    click.option(
        "--ffpp-root",
        type=expand_user_path,
        metavar="DIR",
        help="Root of DeeperForensics' reals.  [default: ROOT/../ffpp]",
    ),
    click.option(
        "--set", "subset", metavar="NAME", help="DeeperForensics or DF40 subset.  [default: end_to_end; both]"
    ),
    click.option("--clean-reals", is_flag=True, default=None, help="DeeperForensics: do not distort reals."),
    click.option(
        "--images",
        type=click.Choice(IMAGE_MODES),
        help="Read images as stills, or as videos' frames.  [default: auto]",
    ),
    click.option("--split-seed", type=int, help="Seed of the random splits.  [default: 0]"),
    click.option(
        "--split", "splits", type=click.Choice(SPLITS), multiple=True, help="Split to select. Repeatable."
    ),
    click.option("--scheme", type=click.Choice(SCHEMES), default="official", help="Split scheme of --split."),
    click.option("--per-class", type=click.IntRange(min=1), help="Sample this many videos of each class."),
    click.option("--seed", default=0, help="Random seed of --per-class."),
)


@dataclass(frozen=True)
class DatasetOptions:
    dataset: str | None
    root: Path | None
    compression: str | None
    methods: tuple[str, ...]
    splits_dir: Path | None
    ffpp_root: Path | None
    subset: str | None
    clean_reals: bool | None
    images: str | None
    split_seed: int | None
    splits: tuple[str, ...]
    scheme: str
    per_class: int | None
    seed: int

    def run_scan(self, previous_options: ScanOptions | None = None) -> "Scan":
        """Scan the dataset and log its warnings. `previous_options` supplies the omitted options."""
        from ffkit.datasets import scan_dataset

        if not (dataset := self.dataset or (previous_options and previous_options.dataset)):
            raise click.UsageError("Missing option '--dataset'.")
        scan = scan_dataset(
            dataset,
            self.root,
            compression=self.compression,
            methods=self.methods,
            splits_dir=self.splits_dir,
            ffpp_root=self.ffpp_root,
            subset=self.subset,
            split_seed=self.split_seed,
            clean_reals=self.clean_reals,
            images=self.images,
            previous_options=previous_options,
        )
        for note in scan.notes:
            logger.warning(note)
        return scan

    def select_videos(self, videos: Sequence[VideoRecord]) -> list[VideoRecord]:
        from ffkit.datasets import sample_videos

        selected = Selection.from_arguments(self.splits, self.scheme).filter_videos(videos)
        return sample_videos(selected, self.per_class, self.seed) if self.per_class else selected

    def get_default_store(self) -> Path:
        from ffkit.datasets import load_manifest
        from ffkit.datasets.variants import resolve_variant
        from ffkit.store.store import get_store_directory

        if not self.dataset:
            raise click.UsageError("Missing option '--dataset'.")
        manifest = load_manifest(self.dataset)
        *_, variant = resolve_variant(manifest, self.compression, self.subset, self.clean_reals)
        return get_store_directory(manifest.name, variant)


def add_dataset_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the options to a command, which receives them as one argument, `dataset`."""

    @functools.wraps(command)
    def invoke_command(*arguments: Any, **options: Any) -> None:
        dataset = DatasetOptions(**{field.name: options.pop(field.name) for field in fields(DatasetOptions)})
        command(*arguments, dataset=dataset, **options)

    return functools.reduce(lambda decorated, option: option(decorated), _OPTIONS[::-1], invoke_command)
