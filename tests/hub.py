"""A mock of the Hugging Face hub on loopback."""

import hashlib
import os
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextmanager
def serve_requests(respond, requests=None):
    """Yield the URL of a server that answers with `respond(request)`: a status, a dict of headers and a body.

    Each request's (method, path, headers) is appended to `requests`.
    """

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if requests is not None:
                requests.append((self.command, self.path, dict(self.headers)))
            status, headers, body = respond(self)
            self.send_response(status)
            for name, value in ({"Content-Length": str(len(body))} | headers).items():
                self.send_header(name, value)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def build_hub_response(content):
    return 200, {"X-Repo-Commit": "a" * 40, "ETag": f'"{hashlib.sha256(content).hexdigest()}"'}, content


@contextmanager
def mock_hub(content, name="", requests=None):
    """Yield environment variables for a hub that serves `content` under every path that ends with `name`."""

    def respond(request):
        return build_hub_response(content) if request.path.endswith(name) else (404, {}, b"")

    with serve_requests(respond, requests) as url:
        yield os.environ | {
            "HF_ENDPOINT": url,
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_CACHE": "hub",
            "FFKIT_MODELS": "",
        }


def use_hub(url, monkeypatch, cache_directory):
    """Point this process at the hub `url`, with the cache in `cache_directory`."""
    monkeypatch.setenv("HF_ENDPOINT", url)
    monkeypatch.setenv("HF_HUB_OFFLINE", "0")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(cache_directory))
