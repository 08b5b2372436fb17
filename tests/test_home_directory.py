"""`~` is the home directory in every path argument. No shell expands it in Python, or after `--out=`."""

from pathlib import Path

import pytest

from ffkit import FaceDataset, Store
from ffkit.datasets import scan_dataset
from ffkit.export import export_store
from ffkit.extract import extract, extract_video, make_settings
from ffkit.perturb import perturb_store
from ffkit.report import save_contact_sheet, save_preview
from ffkit.store import verify_store
from ffkit.video import sample_frames
from tests.sfdt_model.support import write_marked_store
from tests.support import require_module, run_ffkit
from tests.videos import write_face_video


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    write_face_video(tmp_path / "home/videos/real/a.mp4", frames=4)
    yield tmp_path / "home"
    assert not Path("~").exists()


def test_ffkit_expands_tilde(home):
    settings = make_settings(size=32)
    extract(scan_dataset("folder", "~/videos").videos, "~/faces", settings)
    assert len(FaceDataset("~/faces")) == len(extract_video("~/videos/real/a.mp4", settings).images) == 4
    assert sample_frames("~/videos/real/a.mp4").indices == [0, 1, 2, 3]
    assert verify_store("~/faces").faces == 4
    perturb_store("~/faces", [("blur", 1)], "~/blurred")
    export_store("~/faces", "~/pngs")
    save_preview(Store("~/faces"), "~/page.html")
    save_contact_sheet(Store("~/faces"), "~/sheet.png")
    run_ffkit("extract", "--like=~/faces", "--size=48", "--out=~/larger")
    assert Store(home / "larger").settings.size == 48
    assert {"faces", "blurred", "pngs", "page.html", "sheet.png"} < {path.name for path in home.iterdir()}


def test_sfdt_model_expands_tilde(home):
    require_module("torch")
    import sfdt_model as sfdt

    write_marked_store(home / "faces")
    settings = sfdt.TrainSettings(model=sfdt.ModelSpec(name="sfdt-pico"), epochs=1, batch_size=16)
    assert sfdt.train("~/faces", "~/run", settings, sfdt.Compute(device="cpu")).path == home / "run"
    run = sfdt.load_run("~/run")
    auc = sfdt.evaluate(run, "~/faces", "~/results").video.auc
    sfdt.write_scores("~/copy.csv", sfdt.read_scores("~/results/scores.csv"))
    assert sfdt.read_evaluation("~/results").video.auc == sfdt.score_file("~/copy.csv").video.auc == auc
    assert sfdt.compare("~/results", "~/copy.csv").video["auc"].difference == 0
