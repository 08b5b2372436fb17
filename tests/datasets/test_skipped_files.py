"""Every file that is not extracted is counted."""

import json
import shutil
import subprocess

from ffkit.datasets import scan_dataset
from tests.datasets.trees import create_small_ffpp, get_scan_error, touch_files
from tests.support import run_ffkit


def test_unsupported_formats_are_named(tmp_path):
    stills = [f"set/real/{name}" for name in ("a.TIF", "b.tiff", "c.avif", "d.jfif")]
    touch_files(tmp_path, [*stills, "set/real/e.psd", "set/real/a.txt", "cover.heic"])
    result = run_ffkit("scan", "--dataset", "folder", "--root", tmp_path, "--json")
    report = json.loads(result.stdout)
    assert (len(report["videos"]), report["skipped"]) == (4, ["../cover.heic", "real/e.psd", "real/a.txt"])
    assert "Left out 2 files" in result.stderr


def test_other_compressions_are_counted_without_a_warning(tmp_path):
    root = create_small_ffpp(create_small_ffpp(tmp_path / "ffpp"), "c40")
    scan = scan_dataset(
        "ffpp", touch_files(root, ["manipulated_sequences/Deepfakes/masks/videos/000_003.mp4"])
    )
    assert len(scan.skipped) == 40 + 3
    assert not any("Left out" in note for note in scan.notes)


def test_printed_command_unpacks_the_named_archives(tmp_path):
    root = tmp_path / "it's wild"
    for part in ("real_test", "fake_test"):
        for name in "01":
            touch_files(root / part, [f"{name}/real/3/000.png"])
            shutil.make_archive(root / part / name, "gztar", root / part, name)
            shutil.rmtree(root / part / name)
    assert "4 archives may still be packed" in get_scan_error("wilddeepfake", "--root", root)
    shutil.unpack_archive(root / "real_test/0.tar.gz", root / "real_test", filter="data")
    scan = scan_dataset("wilddeepfake", root)
    names, _, command = scan.notes[0].partition(". To unpack them, run: ")
    assert names.endswith(": fake_test/0.tar.gz, fake_test/1.tar.gz, real_test/1.tar.gz")
    assert not scan.expected_in_split
    subprocess.run(command, shell=True, check=True)
    scan = scan_dataset("wilddeepfake", root)
    assert (len(scan.videos), scan.notes) == (4, [])
