"""Select the videos of a preview: those that need review, and random samples of each method."""

import random
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from ffkit.store import Store, StoredVideo

from .overview import group_by_method
from .shortcuts import compute_coverage
from .strips import Strip

MIN_CONFIDENCE = 0.7
JUMP_FACE_WIDTHS = 1.0
JUMP_SIZE_RATIO = 1.6
MAX_METHODS = 20

type Finding = tuple[float, Strip]
"""A severity, and the strip that shows the problem."""


class Section(NamedTuple):
    title: str
    strips: list[Strip]
    """Every matching video, in display order."""


def build_review_sections(store: Store) -> list[Section]:
    checks = {
        "Jumps in the track": _find_jump,
        "Low scores": _find_low_confidence,
        "Several people": _find_people,
    }
    findings: dict[str, list[Finding]] = {title: [] for title in checks}
    videos = sorted((video for video in store.videos if video.face_count), key=lambda video: video.shard)
    for video in videos:
        rows = store.read_rows(video)
        for title, check in checks.items():
            if finding := check(video, rows):
                findings[title].append(finding)
    partial = [video for video in videos if video.status == "partial"]
    findings["Partial videos"] = [(-compute_coverage(store, v), Strip(v, v.reason)) for v in partial]
    findings["Interlaced videos"] = [(0, Strip(video)) for video in videos if video.interlaced]
    faceless = [Strip(video, video.reason) for video in store.videos if not video.face_count]
    sections = [
        *(Section(title, _sort_by_severity(entries)) for title, entries in findings.items()),
        Section("No face", [strip for strip in faceless if strip.video.status != "failed"]),
        Section("Unreadable", [strip for strip in faceless if strip.video.status == "failed"]),
    ]
    return [section for section in sections if section.strips]


def build_sample_sections(store: Store) -> list[Section]:
    groups = group_by_method(video for video in store.videos if video.face_count)
    sections = []
    for (class_name, method), videos in list(groups.items())[:MAX_METHODS]:
        random.Random(0).shuffle(videos)
        title = class_name.title() + ("" if method in ("", class_name) else f": {method}")
        sections.append(Section(title, list(map(Strip, videos))))
    return sections


def _sort_by_severity(findings: Iterable[Finding]) -> list[Strip]:
    return [strip for _, strip in sorted(findings, key=lambda finding: (-finding[0], finding[1].video.id))]


def _find_jump(video: StoredVideo, rows: np.ndarray) -> Finding | None:
    """A large change of position or size within a track can be a change of person."""
    if len(rows) < 2:
        return None
    top_left, bottom_right = rows["box"][:, :2], rows["box"][:, 2:]
    centres, widths = (top_left + bottom_right) / 2, np.maximum(bottom_right[:, 0] - top_left[:, 0], 1)
    larger, smaller = np.maximum(widths[1:], widths[:-1]), np.minimum(widths[1:], widths[:-1])
    shifts, ratios = np.hypot(*(centres[1:] - centres[:-1]).T) / larger, larger / smaller
    severity = np.maximum(shifts / JUMP_FACE_WIDTHS, np.log(ratios) / np.log(JUMP_SIZE_RATIO))
    is_detected = rows["score"] > 0  # an imported crop can have no detection
    severity *= (rows["track"][1:] == rows["track"][:-1]) & is_detected[1:] & is_detected[:-1]
    worst = int(severity.argmax())
    if severity[worst] <= 1:
        return None
    caption = f"moves {shifts[worst]:.1f} face widths and changes size {ratios[worst]:.1f} times"
    return float(severity[worst]), Strip(video, caption, (worst, worst + 1))


def _find_low_confidence(video: StoredVideo, rows: np.ndarray) -> Finding | None:
    worst = int(rows["score"].argmin())
    confidence = float(rows["score"][worst])
    caption = f"detection confidence {confidence:.2f}" if confidence else "no face detected"
    return (-confidence, Strip(video, caption, (worst,))) if confidence < MIN_CONFIDENCE else None


def _find_people(video: StoredVideo, rows: np.ndarray) -> Finding | None:
    """Show each person's middle face, and mark those of the altered people."""
    if video.people < 2 and not video.may_show_unaltered_faces:
        return None
    tracks, starts, counts = np.unique(rows["track"], return_index=True, return_counts=True)
    middles = dict(zip(tracks.tolist(), (starts + counts // 2).tolist(), strict=True))
    caption, is_unknown = f"{len(tracks)} stored", video.is_unfit_for_training
    if video.may_show_unaltered_faces:
        caption += "; altered person unknown" if is_unknown else "; altered people marked"
    marked = tuple(middles[track] for track in video.altered if track in middles)
    return len(tracks) + 100 * is_unknown, Strip(video, caption, marked, tuple(middles.values()))
