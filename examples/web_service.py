"""A web service that returns a prediction as JSON for each uploaded video or image. It has no authentication.

    python examples/web_service.py detector.onnx
    curl --data-binary @interview.mp4 http://127.0.0.1:8000

`create_app` returns a WSGI application, so a production server such as gunicorn can run it.
"""

import sys
from socketserver import ThreadingMixIn
from wsgiref.simple_server import WSGIServer, make_server

import msgspec

from sfdt_model import load_onnx, predict

MAX_UPLOAD_BYTES = 200 << 20


def create_app(detector):
    def handle_request(request, start_response):
        length = request.get("CONTENT_LENGTH", "")
        if request["REQUEST_METHOD"] == "POST" and length.isdecimal() and int(length) <= MAX_UPLOAD_BYTES:
            result = predict(detector, request["wsgi.input"].read(int(length)))
            status = "422 Unprocessable Content" if result.status == "failed" else "200 OK"
        else:
            result = {"reason": f"POST one file, with a Content-Length of at most {MAX_UPLOAD_BYTES}."}
            status = "400 Bad Request"
        start_response(status, [("Content-Type", "application/json")])
        return [msgspec.json.encode(result)]

    return handle_request


class ThreadingServer(ThreadingMixIn, WSGIServer):
    daemon_threads = True


if __name__ == "__main__":
    make_server("127.0.0.1", 8000, create_app(load_onnx(sys.argv[1])), ThreadingServer).serve_forever()
