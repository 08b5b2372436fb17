"""The result of a prediction, and how the scores of sampled faces determine it."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from ffkit.extract import SampledFace
from sfdt_model.runs.profile import Calibration
from sfdt_model.scores.segments import ScoreSeries

FAKE, INCONCLUSIVE, REAL = VERDICTS = ("fake", "inconclusive", "real")

type ScoredFaces = list[tuple[SampledFace, float]]


class Segment(Struct, frozen=True, kw_only=True):
    """An interval, in seconds, in which one person is classified as fake."""

    start: float
    end: float
    track: int
    score: float
    frame: int
    """The index of its highest-scoring frame."""
    box: list[int]
    """The face in that frame."""


class Person(Struct, frozen=True, kw_only=True):
    track: int
    score: float
    """The highest threshold at which this person has a segment. If inconclusive, `mean_score`."""
    mean_score: float
    verdict: str
    reason: str
    """Why the verdict is inconclusive."""
    box: list[int]
    """The middle face's left, top, right and bottom edge, in pixels of the upright frame."""
    frames: list[int]
    seconds: list[float]
    frame_scores: list[float]
    """Unless the verdict is inconclusive, the faces that cannot be judged are omitted."""


class Prediction(Struct, frozen=True, kw_only=True):
    """`score`, `frames` and `frame_scores` are those of the highest-scoring person with the video's verdict."""

    video: str
    status: str
    """As in a store: `ok`, `partial`, `no_face` or `failed`."""
    reason: str = ""
    score: float | None = None
    verdict: str | None = None
    probability: float | None = None
    """Set if the detector is calibrated."""
    segments: list[Segment] = []
    duration: float = 0.0
    face_count: int = 0
    threshold: float
    sha256: str = ""
    """The digest of the input file, or of a directory's frames."""
    frames: list[int] = []
    frame_scores: list[float] = []
    people: list[Person] = []

    def get_top_person(self) -> Person:
        return max((p for p in self.people if p.verdict == self.verdict), key=lambda person: person.score)


def add_verdict(
    prediction: Prediction, tracks: Mapping[int, ScoredFaces], calibration: Calibration | None
) -> Prediction:
    """Return `prediction` with the people, the segments and the verdict that the faces in `tracks` give."""
    durations = {face.frame: face.end - face.start for faces in tracks.values() for face, _ in faces}
    people, segments = [], []
    for faces in tracks.values():
        person, person_segments = _classify_person(faces, sum(durations.values()), prediction.threshold)
        people.append(person)
        segments += person_segments
    judged_frames = {frame for person in people if person.verdict == REAL for frame in person.frames}
    is_mostly_judged = 2 * sum(durations[frame] for frame in judged_frames) >= sum(durations.values())
    problems = Counter(person.reason for person in people if person.verdict == INCONCLUSIVE)
    notes = [
        f"the face is {problem}" if len(people) == 1 else f"{count} of {len(people)} people: {problem}"
        for problem, count in problems.items()
    ]
    prediction = replace(
        prediction,
        verdict=FAKE if segments else REAL if is_mostly_judged or not problems else INCONCLUSIVE,
        reason="; ".join(filter(None, [*notes, prediction.reason])),
        people=people,
        face_count=sum(len(person.frames) for person in people),
        segments=sorted(segments, key=lambda segment: (segment.start, segment.track)),
    )
    top = prediction.get_top_person()
    probability = calibration.compute_probability(top.score) if calibration and not top.reason else None
    return replace(
        prediction, score=top.score, probability=probability, frames=top.frames, frame_scores=top.frame_scores
    )


def _classify_person(
    faces: ScoredFaces, video_seconds: float, threshold: float
) -> tuple[Person, list[Segment]]:
    usable = [(face, score) for face, score in faces if not face.problem]
    series = _create_series(usable, video_seconds)
    intervals, reason = series.find_segments(threshold), ""
    if not intervals and 2 * len(usable) < len(faces):
        reason = Counter(face.problem for face, _ in faces if face.problem).most_common(1)[0][0]
        usable = faces
    elif not intervals and series.scores.mean() >= threshold:
        reason = "above the threshold, but visible too briefly"
    scores, track = [score for _, score in usable], faces[0][0].track
    person = Person(
        track=track,
        score=float(np.mean(scores)) if reason else series.compute_peak_score(),
        mean_score=float(np.mean(scores)),
        verdict=FAKE if intervals else INCONCLUSIVE if reason else REAL,
        reason=reason,
        box=usable[len(usable) // 2][0].box,
        frames=[face.frame for face, _ in usable],
        seconds=[round(face.start, 3) for face, _ in usable],
        frame_scores=scores,
    )
    segments = []
    for start, end, score in intervals:
        first, stop = np.searchsorted(series.starts, [start, end])
        peak, _ = max(usable[first : max(stop, first + 1)], key=lambda pair: pair[1])
        times = {"start": round(start, 3), "end": round(end, 3)}
        segments.append(Segment(**times, track=track, score=score, frame=peak.frame, box=peak.box))
    return person, segments


def _create_series(faces: Sequence[tuple[SampledFace, float]], video_seconds: float) -> ScoreSeries:
    starts, ends, scores = np.array([(face.start, face.end, score) for face, score in faces]).reshape(-1, 3).T
    return ScoreSeries(starts, ends, scores, video_seconds)


def format_time(seconds: float) -> str:
    minutes, tenths = divmod(round(10 * seconds), 600)
    hours = f"{minutes // 60}:{minutes % 60:02}" if minutes >= 60 else minutes
    return f"{hours}:{tenths / 10:04.1f}"
