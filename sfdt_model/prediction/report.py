"""A self-contained HTML report of predictions, for a reviewer who knows no machine learning."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from PIL import Image, ImageDraw

from ffkit import __version__
from ffkit.core.errors import UnreadableVideoError
from ffkit.media import Media, open_media, retry_on_reread
from ffkit.report import save_page, to_image_uri
from ffkit.system.files import StrPath, expand_user_path
from sfdt_model.runs.profile import Predictor

from .inputs import list_files
from .results import FAKE, INCONCLUSIVE, REAL, Person, Prediction, format_time

MAX_FLAGGED_FRAMES = 12
"""Per video. Those of the highest-scoring segments are shown."""
_FRAME_PX, _PORTRAIT_PX = 720, 96
_ALERT_COLOUR = "#ff2d2d"


def save_report(run: Predictor, predictions: Sequence[Prediction], out: StrPath) -> None:
    """Write a page with each person's timeline and the flagged frames, fake videos first.

    Args:
        run: The detector that made the predictions.
        predictions: Results of `predict`. Frames are read from the files again, so other inputs get none.
        out: The HTML file.
    """
    order = (FAKE, INCONCLUSIVE, None, REAL)
    ranked = sorted(predictions, key=lambda video: (order.index(video.verdict), -(video.score or 0)))
    save_page(
        expand_user_path(out),
        "report.html.j2",
        package="sfdt_model.prediction",
        videos=[(video, *_read_pictures(video)) for video in ranked],
        counts={verdict: sum(video.verdict == verdict for video in ranked) for verdict in order},
        profile=run.profile,
        calibration=run.read_calibration(),
        version=__version__,
        format_time=format_time,
        list_ticks=_list_ticks,
        draw_scores=_draw_scores,
    )


def _read_pictures(video: Prediction) -> tuple[dict[int, str], dict[int, str]]:
    """Return the data URIs of the portraits by track, and of the flagged frames by segment index."""
    if video.people:
        with suppress(UnreadableVideoError), open_media(list_files(video.video)) as media:
            return _render_pictures(video, media)
    return {}, {}


@retry_on_reread
def _render_pictures(video: Prediction, media: Media) -> tuple[dict[int, str], dict[int, str]]:
    flagged = sorted(enumerate(video.segments), key=lambda pair: -pair[1].score)[:MAX_FLAGGED_FRAMES]
    middle_frames = [person.frames[len(person.frames) // 2] for person in video.people]
    portraits, frames = {}, {}
    for frame in media.get_frames_at([*middle_frames, *(segment.frame for _, segment in flagged)]):
        image = Image.fromarray(frame.get_rgb())
        for person, index in zip(video.people, middle_frames, strict=True):
            if index == frame.index:
                portraits[person.track] = to_image_uri(_crop_portrait(image, person.box))
        for index, segment in flagged:
            if segment.frame == frame.index:
                frames[index] = to_image_uri(_mark_face(image, segment.box))
    return portraits, frames


def _crop_portrait(image: Image.Image, box: Sequence[int]) -> Image.Image:
    left, top, right, bottom = box
    x, y, radius = (left + right) / 2, (top + bottom) / 2, 0.7 * max(right - left, bottom - top, 1)
    return image.crop((x - radius, y - radius, x + radius, y + radius)).resize((_PORTRAIT_PX,) * 2)


def _mark_face(image: Image.Image, box: Sequence[int]) -> Image.Image:
    marked = image.copy()
    marked.thumbnail((_FRAME_PX, _FRAME_PX))
    edges = [edge * marked.width / image.width for edge in box]
    ImageDraw.Draw(marked).rectangle(edges, outline=_ALERT_COLOUR, width=3)
    return marked


def _list_ticks(duration: float) -> list[float]:
    steps = (0.2, 0.5, 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 1200, 1800, 3600)
    step = next((step for step in steps if duration / step <= 8), 3600 * (duration // 28800 + 1))
    return np.arange(0, 0.95 * duration, step).tolist()


def _draw_scores(person: Person) -> str:
    """Return an SVG path in seconds and scores, which is interrupted where the person is absent."""
    gaps = np.diff(person.seconds, prepend=-np.inf)
    max_gap = 2.5 * np.median(gaps[1:]) if len(gaps) > 1 else 0
    points = zip(person.seconds, person.frame_scores, gaps > max_gap, strict=True)
    return "".join(
        f"{'M' if is_first else 'L'}{x:.2f} {1 - y:.2f}{'h0' * bool(is_first)}" for x, y, is_first in points
    )
