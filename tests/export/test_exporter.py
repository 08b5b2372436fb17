import json
import os
import signal

import pytest

from ffkit.export import export_store
from ffkit.store.catalogue import load_catalogue
from tests.faults import flip_byte, mount_small_disk, start_ffkit, wait_until
from tests.stores import make_synthetic_video, write_store
from tests.support import run_ffkit

FORMATS = {"images": (), "deepfakebench": ("--path-prefix", "."), "webdataset": ()}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    videos = [
        make_synthetic_video(
            f"{n}.mp4", label=n % 2, split=("train", "val", "test")[n % 3], faces=8, size=448, masks=n % 2
        )
        for n in range(9)
    ]
    return write_store(tmp_path_factory.mktemp("export") / "store", videos)


@pytest.fixture(scope="module", params=FORMATS)
def export(request, store):
    """The command up to `--out`, and the files of an uninterrupted export."""
    command = ("export", store, "--format", request.param, *FORMATS[request.param], "--workers", 1, "--out")
    run_ffkit(*command, store.parent / request.param)
    return command, read_files(store.parent / request.param)


def read_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def start_and_wait_for_output(command, out):
    process = start_ffkit(*command, out)
    wait_until(lambda: any(out.glob("*.tar")) or any(out.rglob("*.png")))
    return process


@pytest.mark.parametrize("stop_signal", [signal.SIGKILL, signal.SIGINT])
def test_interrupted_export_resumes(export, stop_signal, tmp_path):
    command, expected = export
    process = start_and_wait_for_output(command, tmp_path / "out")
    process.send_signal(stop_signal)
    assert "Traceback" not in process.communicate()[1]
    assert process.returncode != 0
    inodes = {path: path.stat().st_ino for path in tmp_path.rglob("*") if path.suffix in (".png", ".tar")}
    run_ffkit(*command, tmp_path / "out")
    assert read_files(tmp_path / "out") == expected
    assert all(path.stat().st_ino == inode for path, inode in inodes.items())


def test_concurrent_export_is_rejected(export, tmp_path):
    command, expected = export
    process = start_and_wait_for_output(command, tmp_path / "out")
    process.send_signal(signal.SIGSTOP)
    try:
        assert "Another process" in run_ffkit(*command, tmp_path / "out", status=1).stderr
    finally:
        process.send_signal(signal.SIGCONT)
        process.communicate()
    assert read_files(tmp_path / "out") == expected


def test_export_resumes_after_a_full_disk(export, tmp_path):
    command, expected = export
    with mount_small_disk(tmp_path / "disk", 2000) as enlarge:
        message = run_ffkit(*command, tmp_path / "disk/out", status=1).stderr
        assert "requires about" in message
        assert "No space left on device" in message
        assert read_files(tmp_path / "disk/out").items() < expected.items()
        enlarge()
        run_ffkit(*command, tmp_path / "disk/out")
        assert read_files(tmp_path / "disk/out") == expected


def test_truncated_pngs_are_rewritten(tmp_path):
    store = write_store(tmp_path / "store", [make_synthetic_video("a.mp4", masks=True)])
    run_ffkit("export", store, "--out", "out")
    expected = read_files(tmp_path / "out")
    for index, path in enumerate(sorted(tmp_path.rglob("*.png"))):
        content = path.read_bytes()
        path.write_bytes((b"", content[:100], bytes(len(content)))[index % 3])
    run_ffkit("export", store, "--out", "out")
    assert read_files(tmp_path / "out") == expected


@pytest.mark.parametrize(
    ("format", "index"), [("images", "faces.csv"), ("deepfakebench", "dataset_json/folder.json")]
)
def test_index_is_written_after_its_files_are_synced(format, index, tmp_path, monkeypatch):
    store, out = (
        write_store(tmp_path / "store", [make_synthetic_video("a.mp4", masks=True)]),
        tmp_path / "out",
    )
    synced_inodes = set()

    def record_fsync(descriptor):
        if not (out / index).exists():
            synced_inodes.add(os.fstat(descriptor).st_ino)

    monkeypatch.delattr(os, "sync")  # it would wait for every disk
    monkeypatch.setattr(os, "fsync", record_fsync)
    for _ in ("new export", "export interrupted before its index"):
        export_store(store, out, format=format)
        pngs = list(out.rglob("*.png"))
        assert len(pngs) == 8
        assert {
            path.stat().st_ino for png in pngs for path in (png, png.parent, png.parent.parent)
        } <= synced_inodes
        (out / index).unlink()
        synced_inodes.clear()


@pytest.mark.parametrize("format", FORMATS)
def test_damaged_shard_is_named_and_no_index_is_written(format, tmp_path):
    video = make_synthetic_video("a.mp4")
    store = write_store(tmp_path / "store", [video])
    shard = next(store.glob("*.h5"))
    flip_byte(shard, shard.read_bytes().index(video.images[3].tobytes()))
    assert shard.name in run_ffkit("export", store, "--format", format, "--out", "out", status=1).stderr
    assert not [path for path in (tmp_path / "out").rglob("*") if path.suffix in (".csv", ".json", ".tar")]
    assert not any((tmp_path / "out").rglob("030.png"))


def test_user_files_are_never_overwritten(tmp_path):
    store = write_store(tmp_path / "store", [make_synthetic_video("a.mp4")])
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/faces.csv").write_text("mine")
    for out, cause in {
        "mine": "mine contains other files, such as faces.csv",
        "mine/faces.csv": "mine/faces.csv is a file",
        store: f"{store} contains other files",
    }.items():
        assert cause in run_ffkit("export", store, "--out", out, status=2).stderr
    assert list(read_files(tmp_path / "mine").values()) == [b"mine"]
    run_ffkit("export", store, "--out", "out")
    (tmp_path / "out/faces.csv").write_text("edited")
    run_ffkit("export", store, "--out", "out")
    assert (tmp_path / "out/faces.csv").read_text() == "edited"


def test_changed_settings_or_store_are_rejected(tmp_path):
    store = write_store(tmp_path / "store", [make_synthetic_video("a.mp4")])
    run_ffkit("export", store)
    assert (
        "--scheme is official there, paper requested"
        in run_ffkit("export", store, "--scheme", "paper", status=2).stderr
    )
    write_store(store, [make_synthetic_video("b.mp4")])
    assert "store_fingerprint" in run_ffkit("export", store, status=2).stderr


@pytest.mark.parametrize(("has_masks", "status"), [(False, 0), (True, 2)])
def test_older_export_resumes_only_without_masks(has_masks, status, tmp_path):
    store = write_store(tmp_path / "store", [make_synthetic_video("a.mp4", masks=has_masks)])
    spec_path = export_store(store, "out").path / ".ffkit-export"
    spec = json.loads(spec_path.read_text())
    del spec["binary_masks"]
    spec_path.write_text(json.dumps(spec))
    assert ("binary_masks" in run_ffkit("export", store, "--out", "out", status=status).stderr) == has_masks


def test_video_id_cannot_escape_the_output_directory(tmp_path):
    store = write_store(tmp_path / "store", [make_synthetic_video("../../../../a.mp4")])
    assert "not a safe relative path" in run_ffkit("export", store, "--out", "out", status=2).stderr
    assert not any(tmp_path.rglob("*.png"))


def test_unfinished_store_is_refused(tmp_path):
    catalogue = load_catalogue(store := write_store(tmp_path / "store", [make_synthetic_video("a.mp4")]))
    catalogue.pending = {"b.mp4"}
    catalogue.save(store)
    assert "1 videos are missing" in run_ffkit("export", store, status=2).stderr
