"""Which steps a run repeats, and what it rejects before the first step."""

import os
from pathlib import Path

import onnx
import pytest

from ffkit.experiments.footage import draw_clip, write_clip
from tests.experiments.support import (
    BLUR_PIPELINE,
    EXTRACT_COMMAND,
    PIPELINE,
    add_column,
    find_scores,
    get_modification_times,
    get_pending_steps,
    read_csv,
    read_report,
    read_report_table,
    run_pipeline,
    write_pipeline,
)
from tests.support import SHARED, needs_shared, require_module, run_ffkit

require_module("torch")
pytestmark = pytest.mark.usefixtures("torch")


def test_change_repeats_only_dependent_steps(small_celebdf):
    def run_steps(text=PIPELINE, *options):
        return get_pending_steps(run_pipeline(write_pipeline(text), *options))

    def replace_video(name):
        write_clip(small_celebdf / "Celeb-real" / name, draw_clip(f"another {name}"))

    all_steps = ["extract", "train", "test", "write"]
    assert run_steps() == all_steps
    assert run_steps(PIPELINE.replace("Clean", "Plain")) == ["write"]
    assert run_steps(PIPELINE, "--seed", 0, "--seed", 1) == ["train", "test", "write"]
    assert run_steps(PIPELINE.replace("frames = 2", "frames = 3"), "--dry-run") == all_steps

    assert run_steps(BLUR_PIPELINE) == ["test", "write"]
    before = get_modification_times("runs/models")
    assert run_steps(BLUR_PIPELINE.replace("[1]", "[1, 2]")) == ["test", "write"]
    written = [
        path.parent.name[:14] for path, _ in get_modification_times("runs/models").items() - before.items()
    ]
    assert written == ["celebdf-blur-2"]

    os.utime(small_celebdf / "Celeb-real/id120_0000.mp4")
    assert run_steps() == ["extract"]
    replace_video("id116_0000.mp4")  # in the test split
    assert run_steps() == ["extract", "test", "write"]
    replace_video("id120_0000.mp4")  # in the training split
    assert run_steps() == all_steps


def test_missing_initial_weights_fail_before_extraction(celebdf):
    pipeline = write_pipeline(BLUR_PIPELINE + 'init = "absent.safetensors"')
    assert "absent.safetensors" in run_ffkit("run", pipeline, "--model", "sfdt-tiny", status=2).stderr
    assert not Path("shards").exists()


def test_default_store_is_reused_and_unreadable_video_is_reported(small_celebdf):
    (small_celebdf / "Celeb-real/id116_0000.mp4").write_bytes(b"no video")
    run_ffkit(*EXTRACT_COMMAND, status=3)
    result = run_pipeline(write_pipeline(BLUR_PIPELINE), status=3)
    assert get_pending_steps(result) == ["train", "test", "write"]
    assert [video["id"] for video in result["unreadable"]] == ["Celeb-real/id116_0000.mp4"]
    assert read_report_table(result, "Test videos")["Blur"][-3:] == ["1", "2", "1"]


def test_store_with_another_split_seed_is_not_reused(small_celebdf):
    run_ffkit(*EXTRACT_COMMAND, "--split-seed", 1)
    extraction = run_pipeline(write_pipeline(BLUR_PIPELINE), "--dry-run")["steps"][0]
    assert "shards/celebdf-" in extraction["step"]


@needs_shared
def test_changed_face_detector_file_repeats_extraction(small_celebdf):
    network = onnx.load(next((SHARED / "models").glob("*yunet*.onnx")))
    onnx.save(network, "mine.onnx")
    text = PIPELINE.replace("size = 64", 'size = 64\ndetector = "mine.onnx"')
    pipeline = write_pipeline(text)
    run_pipeline(pipeline)
    assert get_pending_steps(run_pipeline(pipeline, "--dry-run")) == []

    network.doc_string = "trained again"
    onnx.save(network, "mine.onnx")
    assert get_pending_steps(run_pipeline(pipeline)) == ["extract", "train", "test", "write"]
    assert get_pending_steps(run_pipeline(pipeline, "--dry-run")) == []


def write_csv_dataset(name, rows):
    Path("data/celebdf", name).write_text("\n".join(["path,label,split", *rows]))
    return f'{{ dataset = "folder", root = "data/celebdf/{name}" }}'


def list_pair_rows(split, *people):
    return [
        row
        for person in people
        for row in (
            f"Celeb-real/id{person}_0000.mp4,real,{split}",
            f"Celeb-synthesis/id{person}_id{person ^ 1}_0000.mp4,fake,{split}",
        )
    ]


def get_scored_people(result, column):
    rows = read_csv(find_scores(result, column=column))
    return {int(Path(row["video"]).name[2:5]) for row in rows}


def test_video_removed_from_test_list_is_not_scored(celebdf):
    rows = (
        list_pair_rows("train", 120, 121) + list_pair_rows("val", 122) + list_pair_rows("test", 123, 124, 125)
    )
    text = PIPELINE.replace('{ dataset = "celebdf" }', write_csv_dataset("all.csv", rows))
    pipeline = write_pipeline(text)
    assert read_report_table(run_pipeline(pipeline), "Test videos")["Clean"][-3:-1] == ["3", "3"]

    rows.remove("Celeb-real/id125_0000.mp4,real,test")  # this moves no other video under any scheme
    write_csv_dataset("all.csv", rows)
    result = run_pipeline(pipeline)
    assert read_report_table(result, "Test videos")["Clean"][-3:-1] == ["2", "3"]
    assert get_pending_steps(result) == ["extract", "test", "write"]

    # A deleted video cannot be extracted again, so its faces stay, with a warning.
    (celebdf / "Celeb-real/id124_0000.mp4").unlink()
    again = run_ffkit("run", pipeline)
    assert "id124_0000.mp4" in again.stderr and "Steps run: 0" in again.stdout


def test_two_csv_files_in_one_directory_are_two_datasets(celebdf):
    training = write_csv_dataset(
        "a.csv", list_pair_rows("train", 120, 121) + list_pair_rows("val", 122) + list_pair_rows("test", 123)
    )
    other = write_csv_dataset("b.csv", list_pair_rows("test", 120, 126, 127))
    text = PIPELINE.replace('{ dataset = "celebdf" }', training)
    result = run_pipeline(write_pipeline(add_column(text, f'{{ name = "Other", test_on = {other} }}')))
    assert (get_scored_people(result, "Clean"), get_scored_people(result, "Other")) == ({123}, {126, 127})


def test_column_of_seen_footage_is_omitted_before_training(celebdf):
    trained = write_csv_dataset(
        "a.csv", list_pair_rows("train", 120, 121) + list_pair_rows("val", 122) + list_pair_rows("test", 123)
    )
    seen = write_csv_dataset("b.csv", list_pair_rows("test", 120))
    text = PIPELINE.replace('{ dataset = "celebdf" }', trained)
    text = add_column(text, f'{{ name = "Seen", test_on = {seen} }}')
    seen_only = write_pipeline(text.replace('{ name = "Clean" }, ', ""))
    error = run_ffkit("run", seen_only, "--workers", 1, status=2).stderr.splitlines()[-1]
    assert "another test_on" in error and "overlap" not in error and "--" not in error
    assert not Path("runs/models").exists()

    result = run_pipeline(write_pipeline(text))
    assert list(read_report_table(result, "Test videos")) == ["Clean"]
    assert "The column Seen is omitted" in read_report(result)
    assert get_pending_steps(run_pipeline("pipeline.toml", "--dry-run")) == []
