"""Downloading FaceForensics++'s split lists, from a server on loopback."""

import hashlib
import re
import socket
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from importlib.resources import files
from threading import Thread

import pytest

from ffkit.datasets import scan_dataset
from ffkit.datasets.manifest import load_manifest
from ffkit.system import downloads
from tests.datasets.trees import LISTS, create_small_ffpp, write_text
from tests.support import needs_shared, run_ffkit


@pytest.fixture
def published(tmp_path):
    return create_small_ffpp(tmp_path / "published") / "splits"


@pytest.fixture
def port(published):
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=published)) as server:
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server.server_port
        server.shutdown()


@pytest.fixture
def scan_with_server(published, tmp_path, monkeypatch):
    """Scan a tree without lists, with FaceForensics++'s manifest pointed at a local port."""
    monkeypatch.delenv("HF_HUB_OFFLINE")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    root = create_small_ffpp(tmp_path / "ffpp", lists=False)
    text = files("ffkit.manifests").joinpath("ffpp.toml").read_text()
    for split, pinned in load_manifest("ffpp").official.sha256.items():
        text = text.replace(pinned, hashlib.sha256((published / f"{split}.json").read_bytes()).hexdigest())

    def scan(port):
        local = re.sub(r'https://[^"]+', f"http://127.0.0.1:{port}", text)
        return scan_dataset(str(write_text(tmp_path / "local.toml", local)), root)

    return scan


def test_lists_are_cached_and_a_corrupt_copy_is_downloaded_again(scan_with_server, port, published, tmp_path):
    first = scan_with_server(port).videos
    assert first[0].splits["official"] == "train"
    next((tmp_path / ".cache/ffkit/lists").iterdir()).write_text("[]")
    assert scan_with_server(port).videos == first
    (published / "train.json").unlink()
    assert scan_with_server(port).videos == first


def test_list_with_wrong_checksum_is_rejected(scan_with_server, port, published):
    (published / "test.json").write_text('[["000", "003"]]')
    scan = scan_with_server(port)
    assert "SHA-256 mismatch" in scan.notes[0]
    assert list(scan.videos[0].splits) == ["grouped"]


def test_offline_mode_disables_download(scan_with_server, port, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert "HF_HUB_OFFLINE" in scan_with_server(port).notes[0]


def test_download_times_out(scan_with_server, monkeypatch):
    monkeypatch.setattr(downloads, "TIMEOUT_SECONDS", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as unresponsive_server:
        assert "timed out" in scan_with_server(unresponsive_server.getsockname()[1]).notes[0]


def test_missing_lists_are_an_error_only_for_the_official_split(tmp_path):
    options = ("scan", "--dataset", "ffpp", "--root", create_small_ffpp(tmp_path / "ffpp", lists=False))
    assert "Warning: No official split" in run_ffkit(*options).stderr
    assert "set --splits to their directory" in run_ffkit(*options, "--split", "test", status=2).stderr


@needs_shared
@pytest.mark.parametrize("dataset", ["ffpp", "faceshifter"])
def test_pinned_checksums_match_published_lists(dataset):
    hashes = {
        path.stem: hashlib.sha256(path.read_bytes()).hexdigest() for path in (LISTS / "ffpp/splits").iterdir()
    }
    assert load_manifest(dataset).official.sha256 == hashes
