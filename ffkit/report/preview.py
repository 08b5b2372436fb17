"""The preview page of a store."""

from functools import partial
from pathlib import Path

from msgspec import Struct
from PIL import Image

from ffkit.perturb import IMAGE_KINDS, LEVELS, perturb_image
from ffkit.store import Store
from ffkit.system.files import StrPath, expand_user_path

from .contact_sheet import draw_sections
from .overview import describe_store
from .pages import save_page
from .sections import Section, build_review_sections, build_sample_sections
from .strips import FACES_PER_STRIP, read_thumbnails
from .tables import build_tables, format_summary, format_warnings

VIDEOS_PER_SECTION = {"review": 20, "faceless": 100, "samples": 6}
"""Limits that make the page size independent of the store size."""


class Preview(Struct, frozen=True):
    page: Path
    contact_sheet: Path
    doubtful: dict[str, list[str]]
    """The ids of all videos that need review, by section, in descending severity."""


def save_preview(store: Store, out: StrPath | None = None) -> Preview:
    """Save the page as `out`, or inside `out` if that is no `.html` path, and the contact sheet beside it."""
    name = store.path.resolve().name
    page = expand_user_path(out or f"runs/preview-{name}.html")
    if page.suffix.lower() not in (".html", ".htm"):
        page /= "preview.html"
    overview = describe_store(store)
    reviews, samples = build_review_sections(store), build_sample_sections(store)
    save_page(
        page,
        "preview.html.j2",
        name=name,
        summary=format_summary(overview),
        warnings=format_warnings(overview),
        tables=build_tables(overview),
        review_sections=reviews,
        sample_sections=samples,
        limits=VIDEOS_PER_SECTION,
        faces_per_strip=FACES_PER_STRIP,
        read_thumbnails=partial(read_thumbnails, store),
        levels=LEVELS,
        perturbed=_perturb_one_face(store, samples),
    )
    draw_sections(store, reviews, samples, sheet := page.with_suffix(".png"))
    return Preview(page, sheet, {title: [strip.video.id for strip in strips] for title, strips in reviews})


def _perturb_one_face(store: Store, sample_sections: list[Section]) -> dict[str, list[Image.Image]]:
    """For each kind, return the stored face and its five levels. Empty for a perturbed store."""
    if not sample_sections or store.settings.perturbation:
        return {}
    video = sample_sections[0].strips[0].video
    face = store.read(video, [int(store.read_rows(video)["score"].argmax())]).images[0]
    rows = {kind: [face, *(perturb_image(face, kind, level) for level in LEVELS)] for kind in IMAGE_KINDS}
    return {kind: list(map(Image.fromarray, images)) for kind, images in rows.items()}
