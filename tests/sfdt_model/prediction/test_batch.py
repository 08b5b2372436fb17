"""Directories, the resumable table, the report and the web service."""

import base64
import csv
import io
import os
import runpy
from pathlib import Path

import numpy as np
import pytest
from bs4 import BeautifulSoup
from PIL import Image

import ffkit
from sfdt_model import predict_all
from sfdt_model.prediction import batch
from tests.sfdt_model.prediction.support import DETECTOR, draw_frame, write_shots
from tests.sfdt_model.support import run_ffkit_json
from tests.support import run_ffkit

REAL, FAKE = draw_frame("real"), draw_frame("fake")
pytestmark = pytest.mark.usefixtures("detector")


def write_stills(**images):
    Path("inbox").mkdir(exist_ok=True)
    for name, image in images.items():
        Image.fromarray(image).save(f"inbox/{name}.png")


def read_verdicts():
    with Path("out.csv").open(newline="") as file:
        return [(Path(row["video"]).name, row["verdict"]) for row in csv.DictReader(file)]


def test_directory_gives_a_row_for_each_video_and_still(detector):
    write_stills(thumbnail=REAL)
    write_shots("inbox/nested/a.MP4", (1, 4, FAKE))
    for name in ("bad.mp4", "notes.txt", "._a.mp4"):
        Path("inbox", name).write_text("text")
    result = run_ffkit("predict", DETECTOR, "inbox", "--out", "out.csv", "--workers", 2, status=3)
    assert sorted(read_verdicts()) == [("a.MP4", "fake"), ("bad.mp4", ""), ("thumbnail.png", "real")]
    assert "notes.txt" in result.stderr and "0.0 to 1.0 s" in result.stdout


def test_decoder_error_or_undecodable_name_does_not_stop_the_batch(monkeypatch):
    write_stills(**{os.fsdecode(b"a\xe9"): FAKE})
    write_shots("inbox/b.mp4", (1, 4, FAKE))
    monkeypatch.setattr("ffkit.media.video.create_frame", lambda *_: 1 / 0)
    for _ in range(2):
        still, video = run_ffkit_json("predict", DETECTOR, "inbox", "--out", "out.csv", status=3)["videos"]
        assert (still["verdict"], video["status"]) == ("fake", "failed")
    assert "ZeroDivisionError" in video["reason"] and len(Path("out.csv").read_bytes().splitlines()) == 3


def test_numbered_images_are_frames_only_if_similar(detector):
    write_stills(a1=REAL, a2=REAL)
    assert [video.face_count for video in predict_all(detector, "inbox")] == [2]
    assert [video.face_count for video in predict_all(detector, "inbox", images="stills")] == [1, 1]
    write_stills(a2=draw_frame("fake", None))
    assert sorted(video.verdict for video in predict_all(detector, "inbox")) == ["fake", "real"]


def test_interrupted_batch_resumes_with_the_same_result(monkeypatch):
    write_stills(a=REAL, b=FAKE, c=FAKE)
    command = ("predict", DETECTOR, "inbox", "--workers", 1)
    expected, predict, scored = run_ffkit_json(*command), batch.predict, []

    def interrupt_third_call(run, path, **options):
        scored.append(Path(path).stem)
        if len(scored) == 3:
            raise KeyboardInterrupt
        return predict(run, path, **options)

    monkeypatch.setattr(batch, "predict", interrupt_third_call)
    run_ffkit(*command, "--out", "out.csv", status=1)
    assert read_verdicts() == [("a.png", "real"), ("b.png", "fake")]
    with Path("out.csv").open("a") as file:
        file.write("inbox/c.png,fa")
    assert run_ffkit_json(*command, "--out", "out.csv") == expected
    assert expected["version"] == ffkit.__version__ and expected["weights_digest"]

    write_stills(a=FAKE)
    Path(".out.csv.jsonl").unlink()
    run_ffkit(*command, "--out", "out.csv")
    assert scored == list("abcca")
    assert read_verdicts() == [("b.png", "fake"), ("c.png", "fake"), ("a.png", "fake")]


def test_out_never_mixes_settings_or_overwrites_another_file():
    write_stills(a=REAL)
    run_ffkit("predict", DETECTOR, "inbox", "--out", "out.csv")
    Path("labels.csv").write_text("video,label\n")
    for name, options, cause in (
        ("out.csv", ("--threshold", 0.9), "0.5, not 0.9"),
        ("labels.csv", (), "columns"),
    ):
        content = Path(name).read_bytes()
        assert cause in run_ffkit("predict", DETECTOR, "inbox", "--out", name, *options, status=2).stderr
        assert Path(name).read_bytes() == content


def test_report_marks_the_face_in_the_flagged_frame():
    name = "=<b>1.mp4"
    write_shots(name, (2, 4, draw_frame("real", None)), (2, 4, draw_frame("real", "fake")))
    table = run_ffkit("predict", DETECTOR, name, "--report", "report.html", "--out", "out.csv").stdout
    assert all(text in table.splitlines()[-1] for text in ("person 1", "fake", "2.0 to 4.0 s", "at x 19"))
    assert read_verdicts() == [(f"'{name}", "fake")]
    page = BeautifulSoup(Path("report.html").read_text(), "html.parser")
    assert page.select_one("#file-1").text == name and len(page.select("svg.timeline")) == 2
    assert "0:02.0 to 0:04.0" in page.figcaption.text
    assert all(image["src"].startswith("data:") for image in page.select("img"))
    frame = np.asarray(Image.open(io.BytesIO(base64.b64decode(page.figure.img["src"].partition(",")[2]))))
    marked_columns = np.flatnonzero(((frame[..., 0] > 235) & (frame[..., 1] < 70)).any(axis=0))
    assert frame.shape == (128, 256, 3) and 150 < marked_columns.min() < 192 < marked_columns.max()


def test_web_service_returns_the_prediction(detector):
    create_app = runpy.run_path(str(Path(__file__).parents[3] / "examples/web_service.py"))["create_app"]
    write_stills(a=FAKE)
    statuses, content = [], Path("inbox/a.png").read_bytes()

    def post(body, length):
        request = {"REQUEST_METHOD": "POST", "CONTENT_LENGTH": str(length), "wsgi.input": io.BytesIO(body)}
        return b"".join(create_app(detector)(request, lambda status, _: statuses.append(status[:3])))

    assert b'"verdict":"fake"' in post(content, len(content))
    assert b"Cannot read" in post(b"text", 4) and b"Content-Length" in post(b"", 1 << 40)
    assert statuses == ["200", "422", "400"]
