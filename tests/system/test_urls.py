"""A URL is refused wherever a path is expected."""

from pathlib import Path

import pytest

from ffkit import FaceDataset
from ffkit.core.errors import InputError
from tests.support import run_ffkit

URL = "s3://lab/faces"


@pytest.mark.parametrize(
    "arguments",
    [
        ["extract", "--dataset", "folder", "--root", ".", "--out", URL],
        ["scan", "--dataset", "ffpp", "--root", "r2://lab/videos"],
        ["scan", "--dataset", f"{URL}.toml"],
        ["run", "cross-dataset", "--out", URL],
        ["run", f"{URL}.toml"],
        *(
            [command, URL]
            for command in ("info", "verify", "preview", "export", "perturb", "train", "score", "demo")
        ),
    ],
    ids=" ".join,
)
def test_command_refuses_url(arguments, tmp_path):
    assert "mount the storage" in run_ffkit(*arguments, status=2).stderr
    assert not list(tmp_path.glob("s3*"))


@pytest.mark.parametrize("path", [URL, Path(URL)])
def test_api_refuses_url(path):
    with pytest.raises(InputError, match="is a URL"):
        FaceDataset(path)
