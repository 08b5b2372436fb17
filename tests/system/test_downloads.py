import hashlib
import os
import socket
import sys
import threading
import zipfile

import pytest

from ffkit.core.errors import InputError
from ffkit.system import downloads
from ffkit.system.downloads import DownloadError, OfflineError, fetch_file, fetch_hub_file, fetch_wheel
from tests.hub import build_hub_response, serve_requests, use_hub

CONTENT = b"weights" * 100
SHA256 = hashlib.sha256(CONTENT).hexdigest()
SUCCESS = build_hub_response(CONTENT)
WHEEL_FILE = "example-1.0-cp313-cp313-manylinux2014_x86_64.whl"


@pytest.fixture(autouse=True)
def online(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "0")


@pytest.mark.parametrize(
    "failure",
    [
        (503, {}, b""),
        (429, {}, b""),
        (200, {}, b"a login page"),
        (200, {"Content-Length": "700"}, b"weights"),
    ],
    ids=["503", "429", "wrong content", "truncated"],
)
def test_transient_failure_is_retried(failure):
    responses = [failure, failure, SUCCESS]
    with serve_requests(lambda _: responses.pop(0)) as url:
        assert fetch_file(url, SHA256, "models").read_bytes() == CONTENT
    assert responses == []


@pytest.mark.parametrize(
    ("failure", "message", "request_count"),
    [
        ((503, {}, b""), "HTTP 503", 3),
        ((403, {}, b""), "HTTP 403", 1),
        ((200, {}, b"a login page"), f"SHA-256 mismatch .* expected {SHA256}", 3),
        ((200, {"Content-Length": "700"}, b"weights"), "7 of 700 bytes", 3),
    ],
)
def test_persistent_failure_raises_and_caches_nothing(failure, message, request_count, tmp_path):
    requests = []
    with (
        serve_requests(lambda _: failure, requests) as url,
        pytest.raises(DownloadError, match=message) as error,
    ):
        fetch_file(url, SHA256, "models")
    assert not isinstance(error.value, OfflineError)
    assert len(requests) == request_count
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []


def test_hub_download_times_out_and_leaves_no_thread(monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DOWNLOAD_TIMEOUT", 0.05)
    threads = set(threading.enumerate())
    with socket.create_server(("127.0.0.1", 0)) as silent_server:
        use_hub(f"http://127.0.0.1:{silent_server.getsockname()[1]}", monkeypatch, tmp_path)
        with pytest.raises(DownloadError, match="timed out"):
            fetch_hub_file("owner/name", ["a.bin"])
    assert set(threading.enumerate()) <= threads


def test_hub_download_sends_no_telemetry_and_fills_hub_cache(monkeypatch, tmp_path):
    from huggingface_hub import try_to_load_from_cache

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DOWNLOAD_TIMEOUT", 1_500_000_000_000)
    requests = []
    with serve_requests(lambda _: SUCCESS, requests) as url:
        use_hub(url, monkeypatch, tmp_path)
        environment = dict(os.environ)
        path = fetch_hub_file("owner/name", ["a.bin"])
        assert fetch_hub_file("owner/name", ["a.bin"]) == path
    assert os.environ == environment
    assert (path.read_bytes(), str(path)) == (CONTENT, try_to_load_from_cache("owner/name", "a.bin"))
    headers = {"Accept-Encoding": "identity", "Host": url[7:], "User-Agent": "ffkit", "Connection": "close"}
    assert requests == [(method, "/owner/name/resolve/main/a.bin", headers) for method in ("HEAD", "GET")]


def test_offline_mode_uses_cache_and_sends_no_request(monkeypatch, tmp_path):
    requests = []
    with serve_requests(lambda _: SUCCESS, requests) as url:
        use_hub(url, monkeypatch, tmp_path)
        path = fetch_hub_file("owner/name", ["a.bin"])
        requests.clear()
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")
        assert fetch_hub_file("owner/name", ["b.bin", "a.bin"]) == path
        with pytest.raises(OfflineError):
            fetch_hub_file("owner/name", ["b.bin"])
    assert requests == []


def test_only_http_404_selects_next_filename(monkeypatch, tmp_path):
    statuses = {"missing.bin": 404, "failing.bin": 500}

    def respond(request):
        status = statuses.get(request.path.rpartition("/")[2])
        return (status, {}, b"") if status else SUCCESS

    with serve_requests(respond) as url:
        use_hub(url, monkeypatch, tmp_path)
        with pytest.raises(DownloadError, match="HTTP 500"):
            fetch_hub_file("owner/name", ["failing.bin", "a.bin"])
        assert fetch_hub_file("owner/name", ["missing.bin", "a.bin"]).name == "a.bin"


@pytest.mark.parametrize("is_corrupt", [False, True])
def test_hub_redirect_supplies_hash_and_token_stays_on_hub(is_corrupt, monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_IMPLICIT_TOKEN", False)
    monkeypatch.setattr("huggingface_hub.get_token", lambda: "example-token")
    hub_requests, cdn_requests = [], []
    with serve_requests(lambda _: (200, {"ETag": "b" * 64}, CONTENT[is_corrupt:]), cdn_requests) as cdn_url:
        headers = {"Location": cdn_url, "X-Repo-Commit": "a" * 40, "X-Linked-ETag": f'"{SHA256}"'}
        with serve_requests(lambda _: (302, headers, b""), hub_requests) as url:
            use_hub(url, monkeypatch, tmp_path)
            if is_corrupt:
                with pytest.raises(DownloadError, match="SHA-256 mismatch"):
                    fetch_hub_file("owner/name", ["a.bin"])
            else:
                assert fetch_hub_file("owner/name", ["a.bin"]).read_bytes() == CONTENT
    assert {headers.get("Authorization") for *_, headers in hub_requests} == {"Bearer example-token"}
    assert {headers.get("Authorization") for *_, headers in cdn_requests} == {None}


def test_hub_response_without_commit_is_rejected(monkeypatch, tmp_path):
    with serve_requests(lambda _: (200, {}, b"a login page")) as url:
        use_hub(url, monkeypatch, tmp_path)
        with pytest.raises(DownloadError, match="X-Repo-Commit"):
            fetch_hub_file("owner/name", ["a.bin"])


def test_large_download_reports_progress(monkeypatch, capsys):
    monkeypatch.setattr(downloads, "PROGRESS_MIN_BYTES", len(CONTENT))
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    with serve_requests(lambda _: SUCCESS) as url:
        fetch_file(url, SHA256, "models")
    assert "/700" in capsys.readouterr().err


def test_wheel_is_downloaded_with_pip_in_offline_mode_and_verified(monkeypatch, tmp_path):
    with zipfile.ZipFile(tmp_path / WHEEL_FILE, "w") as wheel:
        wheel.writestr(
            "example-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: example\nVersion: 1.0\n"
        )
        wheel.writestr("example-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\n")
    content = (tmp_path / WHEEL_FILE).read_bytes()
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    url = f"http://127.0.0.1/{WHEEL_FILE}"
    assert fetch_wheel(url, hashlib.sha256(content).hexdigest()).read_bytes() == content
    with pytest.raises(DownloadError, match=r"pip: SHA-256 mismatch.*HF_HUB_OFFLINE is set"):
        fetch_wheel(url, SHA256)
    monkeypatch.setenv("FFKIT_MODELS", str(tmp_path))
    with pytest.raises(InputError, match="SHA-256 mismatch"):
        fetch_wheel(url, SHA256)


def test_wheel_is_downloaded_directly_if_pip_fails(monkeypatch):
    monkeypatch.setattr(sys, "executable", "false")
    with serve_requests(lambda _: SUCCESS) as url:
        assert fetch_wheel(f"{url}/{WHEEL_FILE}", SHA256).read_bytes() == CONTENT
