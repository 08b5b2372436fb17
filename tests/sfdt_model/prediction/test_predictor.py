import hashlib
import io
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image

from ffkit import FaceDataset
from ffkit.core.errors import InputError
from ffkit.extract import extract_video, make_settings
from tests.sfdt_model.prediction.support import draw_frame, write_shots
from tests.sfdt_model.support import QUICK_OPTIONS, make_marked_videos, run_ffkit_json
from tests.stores import write_store
from tests.support import CLIPS, needs_shared, require_module, run_ffkit
from tests.videos import decode_sequentially

torch = require_module("torch")

from sfdt_model import load_run, predict  # noqa: E402

pytestmark = needs_shared
FACE = CLIPS / "grid_bbaf2n.mpg"
REAL, FAKE = draw_frame("real"), draw_frame("fake")


@pytest.fixture(scope="module")
def sbi_run(tmp_path_factory):
    """Trained on faces that were not extracted with the defaults."""
    directory = tmp_path_factory.mktemp("sbi")
    videos = make_marked_videos("train", 2, size=48) + make_marked_videos("val", 1, size=48)
    store = write_store(directory / "store", videos, crop="sbi", frames=5)
    run_ffkit("train", store, *QUICK_OPTIONS, "--epochs", 1, "--out", directory / "run")
    return directory / "run"


def test_raw_video_scores_match_stored_faces(sbi_run):
    images = decode_sequentially(FACE, range(0, 64, 8)).values()
    video = write_shots("videos/real/a.mp4", *((0.25, 4, image) for image in images))
    settings = ("--crop", "sbi", "--size", 48, "--frames", 8, "--face", "people", "--device", "cpu")
    run_ffkit("extract", "--dataset", "folder", "--root", "videos", "--out", "store", *settings)
    expected = load_run(sbi_run).score(FaceDataset("store").read_images(range(8)))

    (prediction,) = run_ffkit_json("predict", sbi_run, video)["videos"]
    assert prediction["frames"] == list(range(8))  # by time, although the run had 5 frames a video
    assert prediction["frame_scores"] == pytest.approx(expected.tolist())
    assert prediction["score"] == pytest.approx(np.mean(expected))
    assert prediction["verdict"] == ("fake" if np.mean(expected) >= 0.5 else "real")


def test_video_without_face_has_no_verdict(sbi_run):
    blank = write_shots("blank.mp4", (1, 10, draw_frame(None)))
    (prediction,) = run_ffkit_json("predict", sbi_run, blank)["videos"]
    assert (prediction["status"], prediction["score"], prediction["verdict"]) == ("no_face", None, None)
    output = run_ffkit("predict", sbi_run, blank).stdout
    assert "no face in 4 of 4" in output and "trained on store (6 videos" in output and "an AUC of" in output


def test_unreadable_video_does_not_stop_batch(sbi_run):
    Path("text.mp4").write_text("not a video")
    unreadable, readable = run_ffkit_json("predict", sbi_run, "text.mp4", FACE, status=3)["videos"]
    assert (unreadable["status"], unreadable["verdict"], readable["status"]) == ("failed", None, "ok")


def test_missing_video_is_rejected_before_scoring(sbi_run):
    assert "absent.mp4" in run_ffkit("predict", sbi_run, FACE, "absent.mp4", status=2).stderr


def test_run_on_imported_crops_crops_only_raw_videos():
    videos = make_marked_videos("train", 2, size=48) + make_marked_videos("val", 1, size=48)
    write_store(Path("store"), videos, crop="none", precropped=True, frames=2)
    run_ffkit("train", "store", *QUICK_OPTIONS, "--epochs", 1, "--out", "run")
    crop = extract_video(FACE, make_settings(frames=1, size=48)).images[0]
    Path("frames").mkdir()
    Image.fromarray(crop).save("frames/7.png")
    Image.fromarray(crop).save("frames/8.png")
    still, directory, video = run_ffkit_json("predict", "run", "frames/7.png", "frames", FACE)["videos"]
    assert [still["score"], directory["score"]] == pytest.approx(
        load_run("run").score([crop, crop]), abs=1e-5
    )
    assert (directory["frames"], len(video["frames"])) == ([0, 1], 12)


def test_predict_skips_compiler_and_plotting_imports():
    run = Path(__file__).parents[1] / "run_v1"
    command = [sys.executable, "-X", "importtime", "-m", "ffkit", "predict", run, FACE]
    imported = set(subprocess.run(command, capture_output=True, text=True, check=True).stderr.split())
    assert "torch" in imported and not imported & {"torch._dynamo", "matplotlib", "tensorboard", "timm"}


def list_segments(prediction):
    return [(segment.start, segment.end, segment.track) for segment in prediction.segments]


@pytest.mark.parametrize("frame_rate", [1, 12])
def test_person_who_appears_for_two_seconds_across_windows_is_found(detector, frame_rate):
    host, both = draw_frame("real", None), draw_frame("real", "fake")
    video = write_shots("a.mp4", (11, 4, host), (2, frame_rate, both), (3, 4, host))
    prediction = predict(detector, video)
    assert (prediction.verdict, list_segments(prediction)) == ("fake", [(11, 13, 1)])
    assert [person.verdict for person in prediction.people] == ["real", "fake"]
    assert prediction.score == prediction.people[1].score > 0.5 > prediction.people[0].score
    assert prediction.frames == prediction.people[1].frames
    assert 128 < prediction.segments[0].box[0] < 192


def test_sampling_follows_time_at_a_variable_frame_rate(detector):
    prediction = predict(detector, write_shots("a.mp4", (1, 60, REAL), (6, 1, FAKE)))
    assert prediction.people[0].seconds == [0, 0.25, 0.5, 0.75, 1, 2, 3, 4, 5, 6]
    assert list_segments(prediction) == [(1, 7, 0)]


def test_clip_detector_scores_consecutive_frames(detector):
    video = write_shots("a.mp4", (2, 10, REAL), (2, 10, FAKE))
    prediction = predict(clip_detector := load_run("net.py:Clips"), video, rate=1)
    assert (prediction.frames, list_segments(prediction)) == ([1, 11, 21, 31], [(2, 4, 0)])
    assert predict(clip_detector, FAKE).reason == "no face in 3 consecutive frames"


@pytest.mark.parametrize(
    ("image", "reason"),
    [
        (draw_frame("fake", side=64), "too small"),
        (cv2.GaussianBlur(FAKE, (0, 0), 2.2), "too blurred"),
        (FAKE // 20, "too dark"),
    ],
)
def test_poor_face_is_inconclusive(detector, image, reason):
    prediction = predict(detector, image)
    assert (prediction.verdict, prediction.segments) == ("inconclusive", [])
    assert reason in prediction.reason


def test_threshold_changes_verdict_but_not_score(detector):
    score = predict(detector, FAKE).score
    below, above = (predict(detector, FAKE, threshold=value) for value in (score, (1 + score) / 2))
    assert (below.verdict, above.verdict, below.score, above.score) == ("fake", "real", score, score)
    for options in ({"threshold": 50}, {"threshold": float("nan")}, {"rate": 0}):
        with pytest.raises(InputError, match=next(iter(options))):
            predict(detector, FAKE, **options)


def test_every_kind_of_input_gives_the_same_result_in_threads(detector):
    Image.fromarray(FAKE).save("a.png")
    content, video = Path("a.png").read_bytes(), Path(write_shots("a.mp4", (1, 8, FAKE)))
    rotated = Image.fromarray(np.rot90(FAKE))
    (exif := rotated.getexif())[0x0112] = 6
    rotated.save("rotated.png", exif=exif)
    precision = torch.backends.cudnn.conv.fp32_precision
    with ThreadPoolExecutor(4) as pool, Image.open("rotated.png") as image:
        stills = list(
            pool.map(lambda v: predict(detector, v), ["a.png", content, io.BytesIO(content), FAKE, image])
        )
        videos = list(pool.map(lambda v: predict(detector, v), [video, video.read_bytes()]))
    assert len({still.score for still in stills}) == 1 and stills[0].verdict == "fake"
    assert videos[0].people == videos[1].people and videos[0].face_count == 4
    assert stills[0].sha256 == stills[1].sha256 == hashlib.sha256(content).hexdigest()
    assert torch.backends.cudnn.conv.fp32_precision == precision
    assert list_segments(predict(detector, np.stack([FAKE] * 25))) == [(0, 1, 0)]
    assert predict(detector, b"text").status == "failed"
    for value in (FAKE / 255, FAKE.transpose(2, 0, 1), 7):
        with pytest.raises(InputError, match="must be"):
            predict(detector, value)


@pytest.mark.parametrize(
    ("head", "is_probability"),
    [
        (lambda x: x.sigmoid(), True),
        (lambda x: torch.nn.Sigmoid()(x / 1000)[:, None], True),
        (lambda x: 1 / (1 + (-x).exp()), True),
        (lambda x: torch.stack([0 * x, x], 1).softmax(1), True),
        (lambda x: x / 1000 + 0.2, False),
    ],
)
def test_probabilities_get_no_second_sigmoid(detector, head, is_probability):
    class Network(type(detector.model)):
        def forward(self, images):
            return head(super().forward(images))

    crops = np.stack([REAL, FAKE])
    output = Network()(
        torch.nn.functional.interpolate(
            torch.from_numpy(crops).permute(0, 3, 1, 2) / 255, 32, mode="bilinear", antialias=True
        )
    ).reshape(2, -1)[:, -1]
    expected = output if is_probability else output.sigmoid()
    assert load_run(Network()).score(crops) == pytest.approx(expected.numpy(), abs=1e-4)
