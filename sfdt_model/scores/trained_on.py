"""Build the record of a detector's training videos, from its datasets or from `trained_on` sources.

A source is `none`, a dataset name or a store directory, optionally with splits and a scheme: `ffpp`,
`shards/mine:train`, `shards/mine:train:grouped`. The defaults are train and val, and the official scheme.
"""

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress

from msgspec.structs import replace

from ffkit.core.errors import InputError
from ffkit.core.records import SCHEMES, SPLITS, VideoRecord
from ffkit.core.selection import Selection
from ffkit.datasets import Manifest, load_manifest, scan_dataset
from ffkit.statistics.footage import Footage
from ffkit.statistics.leakage import OverlapChecker, TrainingSet
from ffkit.store import FaceDataset, Store, StoredVideo, is_store
from ffkit.system.files import expand_user_path

logger = logging.getLogger(__name__)

TRAINED_ON_HINT = (
    'Specify what the detector was trained on: a dataset or a store, such as `trained_on="ffpp"` for its '
    'train and val splits, or `trained_on="none"`.'
)


def read_training_set(*datasets: FaceDataset) -> TrainingSet:
    """Record the videos with a face in `datasets`, such as a run's training and validation faces."""
    return TrainingSet.from_videos([]).union(
        *(
            _read_videos(
                store, [v for i, v in enumerate(faces.videos) if v.face_count and faces.get_store(i) is store]
            )
            for faces in datasets
            for store in faces.stores
        )
    )


def create_overlap_checker(training_set: TrainingSet, stores: Sequence[Store]) -> OverlapChecker:
    footage = Footage.concatenate(store.read_footage(store.videos) for store in stores)
    return OverlapChecker(training_set, [video for store in stores for video in store.videos], footage)


def resolve_training_videos(sources: str | Sequence[str], test_stores: Sequence[Store]) -> TrainingSet:
    """Build the record of training videos that a run would have saved for `sources`.

    Args:
        sources: The detector's training data.
        test_stores: The stores to evaluate on. They provide the splits of a named dataset's videos.

    Returns:
        The input of an `OverlapChecker`.
    """
    if not sources:
        raise InputError(
            f"`trained_on` is required to exclude training videos from the test. {TRAINED_ON_HINT}"
        )
    sources = [sources] if isinstance(sources, str) else sources
    parts = [_resolve_source(*_parse_source(source), test_stores) for source in sources if source != "none"]
    return TrainingSet.from_videos([]).union(*parts)


def _read_videos(store: Store, videos: Sequence[StoredVideo]) -> TrainingSet:
    return TrainingSet.from_videos(videos, store.read_footage(videos))


def _parse_source(source: str) -> tuple[str, Selection]:
    name, *options = [source] if is_store(expand_user_path(source)) else source.split(":")
    scheme = options.pop() if options and options[-1] in SCHEMES else "official"
    splits = ":".join(options).split("+") if options else ["train", "val"]
    if splits != ["all"] and not set(splits) <= set(SPLITS):
        raise InputError(f"{source} names no split. After the colon, write train, train+val, test or all.")
    return name, Selection.from_arguments(None if splits == ["all"] else splits, scheme)


def _resolve_source(name: str, selection: Selection, test_stores: Sequence[Store]) -> TrainingSet:
    if is_store(expand_user_path(name)):
        store = Store(expand_user_path(name))
        return _read_videos(store, selection.filter_videos(store.videos))
    try:
        manifest = load_manifest(name)
    except InputError as error:
        raise InputError(f"{name} is neither a store nor a dataset. {error}") from None
    if manifest.layout == "folder":
        raise InputError(f"{name} does not identify one directory of videos. Pass its store as `trained_on`.")
    splits, scheme = selection.splits, selection.scheme
    stored = [video for store in test_stores for video in store.videos]
    datasets = {name for name in {video.dataset for video in stored} if _has_same_splits(name, manifest)}

    def is_member(video: StoredVideo) -> bool:
        return video.dataset in datasets and (scheme in video.splits or not splits)

    members = list(filter(is_member, stored))
    training_set = TrainingSet.from_videos([]).union(
        *(
            _read_videos(store, [v for v in store.videos if is_member(v) and selection.includes_video(v)])
            for store in test_stores
        )
    )

    # A derived dataset reuses this dataset's footage, and its splits are unrelated to the original ones.
    prefix = f"{manifest.targets_from or manifest.name}/"
    derived_targets = {video.target for video in stored if video.target.startswith(prefix)}
    derived_targets -= {video.target for video in members}
    if derived_targets and splits:
        scanned = [video for video in _scan_known_roots(manifest, test_stores) if scheme in video.splits]
        scanned_targets = {video.target for video in scanned}
        if unknown_targets := derived_targets - scanned_targets:
            logger.warning(
                f"The {manifest.name} split of {len(unknown_targets):,} test targets is unknown, so they "
                f"count as seen. Pass a store of {manifest.name} as `trained_on` instead."
            )
        derived_targets -= scanned_targets - {
            video.target for video in scanned if selection.includes_video(video)
        }
    return replace(
        training_set,
        datasets=frozenset([manifest.name]),
        digests=training_set.digests & {video.digest for video in members if video.dataset == manifest.name},
        targets=training_set.targets | derived_targets,
        frame_hashes=training_set.frame_hashes | {b""},  # the stores may hold only a part of the dataset
    )


def _has_same_splits(dataset: str, manifest: Manifest) -> bool:
    """Return whether `dataset` uses the split lists of `manifest`, as FaceShifter uses those of FF++."""
    if dataset == manifest.name:
        return True
    with suppress(InputError):
        official = manifest.official
        return bool(official and official.url and official == load_manifest(dataset).official)
    return False


def _scan_known_roots(manifest: Manifest, test_stores: Sequence[Store]) -> Iterator[VideoRecord]:
    """Scan the dataset at the roots that the stores recorded, and at its default root."""
    scans = [store.origin.scan for store in test_stores if store.origin.scan]
    for root in dict.fromkeys([*(scan.ffpp_root or scan.root for scan in scans), None]):
        with suppress(InputError):
            yield from scan_dataset(manifest.name, root).videos
