import base64
import io
import json
from html.parser import HTMLParser

import numpy as np
import pytest
from PIL import Image

from ffkit.perturb import perturb_image
from ffkit.report import save_contact_sheet
from ffkit.store import Store
from tests.stores import make_synthetic_video, write_store
from tests.support import run_ffkit

ORANGE = (250, 130, 10)


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.images, self.text = set(), [], {}, ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        self.tags.add(tag)
        self.links += [attributes[name] for name in ("src", "href") if name in attributes]
        if tag == "img":
            content = base64.b64decode(attributes["src"].partition(",")[2])
            self.images[attributes["alt"]] = np.asarray(Image.open(io.BytesIO(content)), float)

    def handle_data(self, data):
        self.text += data


def create_orange_video(name, faces=3, **fields):
    return make_synthetic_video(name, images=np.full((faces, 32, 32, 3), ORANGE, np.uint8), **fields)


@pytest.fixture
def store(tmp_path):
    videos = {
        name: make_synthetic_video(f"{name}.mp4", faces=12)
        for name in ("fine", "low", "lower", "leap", "zoom", "two")
    }
    videos["low"].rows["score"][2], videos["lower"].rows["score"][7] = 0.68, 0.61
    videos["leap"].rows["box"][8:] += 400
    videos["zoom"].rows["box"][3] = (50, 40, 250, 280)
    videos["two"].rows["box"][6:] += 400
    videos["two"].rows["track"][6:] = 1
    others = [
        make_synthetic_video("<b>&.mp4", label=1, method="<script>", masks=True),
        make_synthetic_video(
            "half.mp4", faces=2, sampled_frames=4, status="partial", reason="no face in 2 frames"
        ),
        make_synthetic_video("empty.mp4", faces=0),
        make_synthetic_video("broken.mp4", faces=0, status="failed", reason="<i>not a video"),
    ]
    return write_store(tmp_path / "shards/mine", [*videos.values(), *others])


def test_review_sections_come_first_in_severity_order(store, tmp_path):
    assert json.loads(run_ffkit("preview", "--json").stdout)["doubtful"] == {
        "Jumps in the track": ["leap.mp4", "zoom.mp4"],
        "Low scores": ["lower.mp4", "low.mp4"],
        "Partial videos": ["half.mp4"],
        "No face": ["empty.mp4"],
        "Unreadable": ["broken.mp4"],
    }
    text = Page(tmp_path / "runs/preview-mine.html").text
    markers = ["leap.mp4", "lower.mp4", "#70 · 0.61", "low.mp4", "empty.mp4", "Coverage", "Fake: <script>"]
    assert sorted(markers, key=text.index) == markers
    assert Image.open(tmp_path / "runs/preview-mine.png").format == "PNG"


def test_page_is_self_contained_and_escapes_names(store, tmp_path):
    run_ffkit("preview", store, "--out", "report")
    page = Page(tmp_path / "report/preview.html")
    assert all(link.startswith(("data:", "#")) for link in page.links)
    assert not page.tags & {"b", "i", "script", "link"}
    assert "<b>&.mp4" in page.text


def test_page_shows_correct_colours_for_each_perturbation(tmp_path):
    video = create_orange_video("a.mp4")
    run_ffkit("preview", write_store(tmp_path / "store", [video]), "--out", "page.html")
    images = Page(tmp_path / "page.html").images
    assert np.abs(images["frame 0"] - ORANGE).max() < 3
    kinds = ("saturation", "contrast", "noise", "blur", "pixel", "block")
    assert {f"{kind} {level}" for kind in kinds for level in range(1, 6)} < images.keys()
    assert np.abs(images["contrast 4"] - perturb_image(video.images[0], "contrast", level=4)).max() < 3


def test_contact_sheet_shows_six_faces_per_video(tmp_path):
    save_contact_sheet(
        Store(write_store(tmp_path / "store", [create_orange_video("é\n.mp4", 9)])), tmp_path / "a/b.png"
    )
    assert (np.asarray(Image.open(tmp_path / "a/b.png")) == ORANGE).all(axis=2).sum() == 6 * 112 * 112


def test_page_size_is_independent_of_store_size(tmp_path):
    sizes = []
    for count in (250, 2500):
        videos = [create_orange_video(f"{n:05d}.mp4", n % 2, status="partial") for n in range(count)]
        run_ffkit(
            "preview",
            write_store(tmp_path / str(count), videos, videos_per_shard=count),
            "--out",
            "page.html",
        )
        sizes.append((tmp_path / "page.html").stat().st_size)
    assert sizes[1] < 1.01 * sizes[0] < 1e6


def test_store_without_faces_has_a_page(tmp_path):
    run_ffkit(
        "preview",
        write_store(tmp_path / "store", [make_synthetic_video("a.mp4", faces=0)]),
        "--out",
        "page.html",
    )
    page = Page(tmp_path / "page.html")
    assert "a.mp4" in page.text
    assert not page.images
