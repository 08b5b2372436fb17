import os
import shlex
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import av
import pytest
from msgspec.structs import replace

from ffkit import FaceDataset, Store
from ffkit.experiments import demo
from tests.experiments.support import get_modification_times
from tests.stores import make_synthetic_video, write_store
from tests.support import run_ffkit

MAIN_WITHOUT_LIBRARY = "import sys; sys.modules[{!r}] = None; from ffkit.cli import main; main()"


def run_demo_without(library, working_directory):
    command = [sys.executable, "-c", MAIN_WITHOUT_LIBRARY.format(library), "demo", "my demo"]
    environment = {name: value for name, value in os.environ.items() if name != "FFKIT_MODELS"}
    environment["XDG_CACHE_HOME"] = str(working_directory / ".cache")
    process = subprocess.run(command, capture_output=True, text=True, cwd=working_directory, env=environment)
    assert process.returncode == 0, process.stderr
    return process.stdout


@pytest.fixture(scope="module")
def demo_without_torch(tmp_path_factory):
    """The working directory and output of a first demo run. Later runs reuse its stores."""
    directory = tmp_path_factory.mktemp("demo")
    return directory, run_demo_without("torch", directory)


def test_demo_skips_training_without_its_libraries(demo_without_torch):
    directory, first_output = demo_without_torch
    for output in (first_output, run_demo_without("tensorboard", directory)):
        assert "Skipped training and evaluation" in output and "[train]" in output
    assert len(FaceDataset(directory / "my demo/shards/celebdf-blur-1")) == 320


def test_demo_is_repeatable_and_prints_equivalent_commands(demo_without_torch, torch, monkeypatch):
    directory, output_without_torch = demo_without_torch
    monkeypatch.chdir(directory)
    monkeypatch.setattr(demo, "_TRAINING", replace(demo._TRAINING, epochs=1))
    monkeypatch.delenv("FFKIT_MODELS", raising=False)
    output = run_ffkit("demo", "my demo").stdout
    assert output.startswith(output_without_torch.partition("\nSkipped")[0])
    assert "are not detection accuracy" in output
    assert {video.status for video in FaceDataset("my demo/shards/celebdf").videos} == {"ok"}
    assert Path("my demo/preview.png").is_file() and Path("my demo/preview.html").is_file()

    Path("my demo/notes.txt").write_text("mine")
    assert run_ffkit("demo", "my demo").stdout == output
    assert Path("my demo/notes.txt").read_text() == "mine"

    # A command with other settings than the demo's would be rejected, or would write shards or weights.
    def get_shard_and_weight_times():
        return {
            path: time
            for path, time in get_modification_times(".").items()
            if path.suffix in (".h5", ".safetensors")
        }

    before = get_shard_and_weight_times()
    commands = [shlex.split(line)[2:] for line in output.splitlines() if line.strip().startswith("$ ffkit")]
    assert [command[0] for command in commands] == ["extract", "preview", "perturb", "train", "eval", "eval"]
    for command in commands:
        run_ffkit(*command)
    assert get_shard_and_weight_times() == before


@pytest.mark.parametrize("name", ["preview.html", "GENERATED.txt"])
def test_demo_rejects_a_directory_with_other_files(name):
    Path("mine").mkdir()
    Path("mine", name).write_text("mine")
    before = get_modification_times(".")
    assert "new or empty" in run_ffkit("demo", "mine", status=2).stderr
    assert "new or empty" in run_ffkit("demo", f"mine/{name}", status=2).stderr
    assert get_modification_times(".") == before


def test_generated_reals_and_fakes_have_the_same_encoding(generated_celebdf):
    def read_encoding(path):
        with av.open(str(path)) as container:
            stream = container.streams.video[0]
            return (
                stream.codec_context.width,
                stream.codec_context.height,
                stream.frames,
                stream.average_rate,
                stream.codec_context.extradata,
            )

    paths = list(generated_celebdf.rglob("*.mp4"))
    assert len(set(map(read_encoding, paths))) == 1
    assert len({path.read_bytes() for path in paths}) == len(paths) == 40


def test_demo_fails_if_extraction_finds_no_face(monkeypatch):
    def extract_nothing(videos, out, *_, **__):
        return Store(write_store(out, [make_synthetic_video("a.mp4", faces=0, reason="cannot be decoded")]))

    monkeypatch.setattr("ffkit.experiments.demo.generate_dataset", lambda name, data: data)
    monkeypatch.setattr("ffkit.experiments.demo.scan_dataset", lambda *_: SimpleNamespace(videos=[]))
    monkeypatch.setattr("ffkit.experiments.demo.extract", extract_nothing)
    error = run_ffkit("demo", status=1).stderr
    assert "extraction failed" in error and "cannot be decoded" in error and "ffkit doctor" in error
    assert Path("ffkit-demo/GENERATED.txt").is_file()
