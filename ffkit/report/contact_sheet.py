"""A contact sheet: a store's faces in one PNG file."""

import itertools
from collections.abc import Sequence
from pathlib import Path

from matplotlib import get_data_path
from PIL import Image, ImageDraw, ImageFont

from ffkit.store import Store
from ffkit.system.files import StrPath, expand_user_path, write_atomically

from .sections import Section, build_review_sections, build_sample_sections
from .strips import FACES_PER_STRIP, THUMBNAIL_PX, Strip, read_thumbnails

COLUMNS = 2
REVIEWS_PER_SECTION, SAMPLES_PER_SECTION = 2, 4
MARGIN_PX, TITLE_PX, CAPTION_PX, GAP_PX = 16, 30, 20, 2
STRIP_PX = FACES_PER_STRIP * (THUMBNAIL_PX + GAP_PX)
SHEET_PX = MARGIN_PX + COLUMNS * (STRIP_PX + MARGIN_PX)
TEXT_COLOUR, MARK_COLOUR = "#1c2024", "#e5484d"


def save_contact_sheet(store: Store, path: StrPath) -> None:
    """Draw the videos that most need review, then samples of each class and method."""
    draw_sections(store, build_review_sections(store), build_sample_sections(store), expand_user_path(path))


def draw_sections(store: Store, reviews: Sequence[Section], samples: Sequence[Section], path: Path) -> None:
    titles = {0: f"{store.path.resolve().name}: {store.face_count:,} faces from {len(store.videos):,} videos"}
    tiles, top = [], TITLE_PX
    for sections, limit in ((reviews, REVIEWS_PER_SECTION), (samples, SAMPLES_PER_SECTION)):
        for title, strips in sections:
            titles[top] = f"{title} ({len(strips[:limit])} of {len(strips):,})"
            top += TITLE_PX
            for row in itertools.batched((_render_strip(store, strip) for strip in strips[:limit]), COLUMNS):
                lefts = range(MARGIN_PX, SHEET_PX, STRIP_PX + MARGIN_PX)
                tiles += [(image, (left, top)) for image, left in zip(row, lefts, strict=False)]
                top += max(image.height for image in row) + 2 * GAP_PX
    sheet = Image.new("RGB", (SHEET_PX, top + MARGIN_PX), "white")
    for title_top, title in titles.items():
        ImageDraw.Draw(sheet).text((MARGIN_PX, title_top + 8), title, TEXT_COLOUR, _load_font(17))
    for image, position in tiles:
        sheet.paste(image, position)
    with write_atomically(path) as file:
        sheet.save(file, "PNG", compress_level=3)


def _load_font(size: int) -> ImageFont.FreeTypeFont:
    """Pillow's default font lacks most accented letters."""
    return ImageFont.truetype(Path(get_data_path(), "fonts/ttf/DejaVuSans.ttf"), size)


def _render_strip(store: Store, strip: Strip) -> Image.Image:
    thumbnails = read_thumbnails(store, strip)
    image = Image.new("RGB", (STRIP_PX, CAPTION_PX + THUMBNAIL_PX * bool(thumbnails)), "white")
    draw, caption = ImageDraw.Draw(image), f"{strip.video.id} {strip.caption and f'({strip.caption})'}"
    draw.text((0, 3), " ".join(caption.split()), TEXT_COLOUR, _load_font(12))
    for column, thumbnail in enumerate(thumbnails):
        left = column * (THUMBNAIL_PX + GAP_PX)
        image.paste(thumbnail.image, (left, CAPTION_PX))
        if thumbnail.marked:
            box = (left, CAPTION_PX, left + THUMBNAIL_PX - 1, image.height - 1)
            draw.rectangle(box, outline=MARK_COLOUR, width=3)
    return image
