"""Apply the overlap rules of an evaluation to another program's score file."""

from collections.abc import Sequence
from dataclasses import replace

from msgspec import structs

from ffkit.core.errors import InputError, check_choice
from ffkit.statistics.leakage import Overlap
from ffkit.store import StoredVideo
from ffkit.system.files import StrPath
from sfdt_model.settings import OVERLAP_RULES
from sfdt_model.stores import Stores, open_stores

from .files import read_scores, resolve_threshold
from .frame_paths import is_image_path
from .matching import VideoIndex, find_missing_videos, is_test_video
from .summary import Summary, VideoScores, set_faceless_score, summarise
from .trained_on import create_overlap_checker, resolve_training_videos


class FilteredSummary(Summary, frozen=True, kw_only=True):
    overlap: Overlap
    missing_test_videos: int
    """The number of the stores' test videos that the file lacks, apart from those that `overlap` excludes."""


def score_unseen(
    path: StrPath,
    stores: Stores,
    trained_on: str | Sequence[str],
    *,
    threshold: float | None = None,
    overlap: str = "auto",
    label_column: str | None = None,
    score_column: str | None = None,
    metadata: StrPath | None = None,
    by: str | Sequence[str] = (),
    faceless_score: float | None = None,
) -> FilteredSummary:
    """Compute the metrics of a score file, without the videos that `evaluate` would exclude.

    Args:
        path: As for `read_scores`, like `label_column`, `score_column`, `metadata` and `by`.
        stores: One or more stores that contain the scored videos. They provide each video's group and method.
        trained_on: The training data: datasets or stores, such as `ffpp` or `shards/mine:train`, or `none`.
        threshold: The lowest score that is classified as fake. If None, the scores must be probabilities.
        overlap: As in `EvalSettings`, like `faceless_score`.

    Returns:
        The metrics, the video counts, and the overlap between training and test videos.
    """
    check_choice("overlap rule", overlap, OVERLAP_RULES)
    opened_stores = open_stores(stores)
    stored_videos = [video for store in opened_stores for video in store.videos]
    guard = create_overlap_checker(resolve_training_videos(trained_on, opened_stores), opened_stores)
    stills = any(is_image_path(video.id) for video in stored_videos)
    videos = read_scores(
        path, label_column=label_column, score_column=score_column, stills=stills, metadata=metadata, by=by
    )
    threshold = resolve_threshold(path, videos, threshold)
    records = _match_stored_videos(path, videos, stored_videos)
    # A file may contain any split. Only a published test split keeps videos whose footage was trained on.
    is_excluded = guard.create_exclusion_predicate("test", "official")
    included = [
        replace(video, method=video.method or record.method, group=record.group or record.target)
        for video, record in zip(videos, records, strict=True)
        if not is_excluded(record, overlap)
    ]
    counts = guard.count_overlap(records, excluded_count=len(videos) - len(included))
    if not included:
        raise InputError(f'No video is left to test. {counts} Score other videos, or set `overlap="keep"`.')
    missing = find_missing_videos(
        videos, stored_videos, lambda v: is_test_video(v) or guard.is_split_unused(v)
    )
    missing_count = sum(not is_excluded(video, overlap) for video in missing)
    summary = summarise(set_faceless_score(included, faceless_score), threshold=threshold)
    return FilteredSummary(**structs.asdict(summary), overlap=counts, missing_test_videos=missing_count)


def _match_stored_videos(
    path: StrPath, videos: Sequence[VideoScores], stored_videos: Sequence[StoredVideo]
) -> list[StoredVideo]:
    video_index = VideoIndex([VideoScores.from_stored_video(video) for video in stored_videos])
    matches = [[stored_videos[index] for index in video_index.find_matches(video)] for video in videos]
    if unmatched := [video.video for video, records in zip(videos, matches, strict=True) if not records]:
        raise InputError(
            f"{len(unmatched):,} of the {len(videos):,} videos in {path} are in none of the stores, such as "
            f"{unmatched[0]}, so their overlap with training is unknown. Name each video by its path relative "
            "to the dataset root, and pass all stores that contain them."
        )
    for video, records in zip(videos, matches, strict=True):
        if len({(record.target, record.method) for record in records}) > 1:
            raise InputError(
                f"{video.video} in {path} matches both {records[0].id} and {records[-1].id}. "
                "Write full paths, or add a method column."
            )
    return [records[0] for records in matches]
