"""The pure planning functions. No file exists under the videos' root."""

import pytest
from msgspec.structs import replace

from ffkit.jobs.plan import Overwrite, PlanEntry, Request, get_catalogue_change, plan_update
from ffkit.store import Settings, StoredVideo, VideoFaces
from ffkit.store.catalogue import Catalogue

SCANNED = StoredVideo(id="a.mp4", root="/absent", dataset="folder", label=0, file_bytes=9)
STORED = replace(SCANNED, digest="old", face_count=4, frame_count=100, head_crc=1, shard="shard")


def make_plan(stored, scanned=SCANNED, digest=None, overwrite=Overwrite.NEVER, part_ids=frozenset({"a.mp4"})):
    catalogue = Catalogue(
        settings=Settings(), videos={stored.id: stored} if stored else {}, pending={"deleted"}
    )
    files = {} if digest is None else {scanned.id: replace(scanned, digest=digest)}
    return plan_update(Request({scanned.id: scanned}, {scanned.id}, overwrite), catalogue, files, part_ids)


@pytest.mark.parametrize(
    ("stored", "digest", "is_planned"),
    [
        (None, None, True),
        (STORED, None, False),
        (STORED, "old", False),
        (STORED, "new", True),
        (STORED, "", False),
        (replace(STORED, status="failed", face_count=0), None, True),
    ],
    ids=["new", "unchanged", "same bytes", "changed", "unreadable", "failed"],
)
def test_only_new_changed_and_failed_videos_are_planned(stored, digest, is_planned):
    plan = make_plan(stored, digest=digest)
    assert plan.entries == ({"a.mp4": PlanEntry(SCANNED, stored)} if is_planned else {})
    assert plan.updated == []


@pytest.mark.parametrize("digest", [None, "new"])
def test_new_label_is_committed_before_any_extraction(digest):
    assert make_plan(STORED, replace(SCANNED, label=1), digest).updated == [replace(STORED, label=1)]


def test_video_of_other_part_is_only_marked_pending():
    plan = make_plan(None, part_ids=set())
    assert (plan.entries, plan.pending.added_unless_stored, plan.pending.removed) == (
        {},
        {"a.mp4"},
        {"deleted"},
    )


@pytest.mark.parametrize(
    ("overwrite", "file_problem", "is_protected"),
    [
        (Overwrite.NEVER, "truncated", True),
        (Overwrite.IF_REPORTED, "", True),
        (Overwrite.IF_REPORTED, "truncated", False),
        (Overwrite.ALWAYS, "", False),
    ],
)
def test_overwrite_policy_decides_whether_stored_faces_are_protected(overwrite, file_problem, is_protected):
    stored = replace(STORED, file_problem=file_problem)
    (entry,) = make_plan(stored, digest="new", overwrite=overwrite).entries.values()
    assert entry.previous == (stored if is_protected else None)


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"status": "failed", "reason": "empty"}, "empty"),
        ({"damage": "bad packet"}, "bad packet"),
        ({"head_crc": 1, "frame_count": 60}, "the file is truncated after 60 of its 100 frames"),
    ],
)
def test_worse_result_is_recorded_once_and_keeps_stored_faces(fields, reason):
    result = VideoFaces(replace(SCANNED, **fields))
    record = get_catalogue_change(PlanEntry(SCANNED, STORED), result)
    assert record == replace(STORED, file_problem=reason)
    assert get_catalogue_change(PlanEntry(SCANNED, record), result) is None


def test_different_shorter_video_replaces_stored_faces():
    result = VideoFaces(replace(SCANNED, head_crc=2, frame_count=60))
    assert get_catalogue_change(PlanEntry(SCANNED, STORED), result) is result


def test_repeated_failure_changes_nothing():
    failed = replace(SCANNED, status="failed", reason="empty")
    assert (
        get_catalogue_change(PlanEntry(SCANNED, replace(failed, shard="shard")), VideoFaces(failed)) is None
    )
