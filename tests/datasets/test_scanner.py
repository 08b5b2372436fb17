"""The scan command and its options."""

import json
import os
import subprocess
import sys

import pytest

from ffkit.core.errors import InputError
from ffkit.core.selection import Selection
from ffkit.datasets import scan_dataset
from tests.datasets.trees import create_records, create_small_ffpp, get_scan_error, touch_files, write_text
from tests.support import run_ffkit


def test_scan_reports_missing_empty_and_unlisted_files_without_opening_them(tmp_path):
    root = create_small_ffpp(tmp_path / "ffpp")
    reals = "original_sequences/youtube/c23/videos"
    for name in ("000", "001", "002"):
        (root / reals / f"{name}.mp4").unlink()
    os.mkfifo(root / reals / "001.mp4")
    (root / reals / "002.mp4").symlink_to("nowhere")
    touch_files(root, [f"{reals}/999.mp4"])
    report = json.loads(run_ffkit("scan", "--dataset", "FF++", "--root", root, "--json").stdout)
    assert report["missing"] == [f"{reals}/000"]
    assert report["empty"] == [f"{reals}/001.mp4", f"{reals}/002.mp4"]
    assert report["unlisted"] == [f"{reals}/999.mp4"]
    assert (report["videos"][-1]["split"], len(report["videos"])) == (None, 40)
    assert report["store_bytes"] == 40 * 32 * 256 * 256 * 3
    text = run_ffkit("scan", "--dataset", "ffpp", "--root", root).stdout
    assert all(
        part in text for part in ("8/1,000", "3/4", "Missing: 1", "Empty: 2", "Unlisted: 1", "0.25 GB")
    )


def test_deeperforensics_errors_name_the_required_inputs(tmp_path):
    root = touch_files(tmp_path / "df", ["manipulated_videos/end_to_end_level_1/000_M101.mp4"])
    assert "Pass --set end_to_end_level_1" in get_scan_error("DeeperForensics-1.0", "--root", root)
    options = ("deeperforensics", "--root", root, "--set", "end_to_end_level_1")
    assert "--ffpp-root" in get_scan_error(*options)
    create_small_ffpp(tmp_path / "ffpp")
    assert "--clean-reals" in get_scan_error(*options)
    meta = root / "lists/manipulated_videos_distortions_meta/manipulated_videos_end_to_end_level_1_meta.txt"
    write_text(meta, "manipulated_videos\\end_to_end_level_1\\000_M101.mp4 GB:6\r\n")
    assert "line 1" in get_scan_error(*options)
    write_text(meta, meta.read_text().replace("6", "1"))
    videos = scan_dataset("deeperforensics", root, subset="end_to_end_level_1").videos
    assert [video.distortions for video in videos] == [(), (("blur", 1),)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["celeb"], "celebdf"),
        (["ffpp", "--compression", "c24"], "c23, raw"),
        (["ffpp", "--method", "Swap"], "FaceSwap"),
        (["ffpp", "--set", "end_to_end"], "not support --set (got 'end_to_end')"),
        (["ffpp", "--splits", "data"], "train.json"),
    ],
)
def test_invalid_option_error_lists_valid_values(options, message, tmp_path):
    create_small_ffpp(tmp_path / "data/ffpp")
    assert message in get_scan_error(*options)


def test_scan_imports_no_decoding_libraries(celebdf_root):
    code = f"import sys, ffkit.datasets as d; d.scan_dataset('celebdf', {str(celebdf_root)!r}); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"av", "cv2", "h5py", "numpy"} & set(modules.split())


def test_empty_split_error_names_the_scheme_option():
    with pytest.raises(InputError, match="`scheme`"):
        Selection.from_arguments("train").filter_videos(create_records([(0, "a", "", "test")]))


def test_json_counts_keep_their_keys(celebdf_root):
    real, _ = json.loads(run_ffkit("scan", "--dataset", "celebdf", "--root", celebdf_root, "--json").stdout)[
        "counts"
    ]
    assert (real["found"], real["expected"], real["found_in_split"]["test"]) == (3, 890, 1)
