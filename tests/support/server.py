"""A loopback HTTP server that serves a dictionary of routes."""

import mimetypes
import re
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class MockSite:
    url: str = ""
    routes: dict = field(default_factory=dict)
    """Maps a path to a body, a status code, a function of the handler, or a list of those for successive requests."""
    requested_paths: list = field(default_factory=list)


@contextmanager
def serve_mock_site():
    site = MockSite()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            site.requested_paths.append(self.path)
            response = site.routes.get(self.path) or site.routes.get(self.path.split("?")[0], 404)
            if isinstance(response, list):
                response = response.pop(0) if len(response) > 1 else response[0]
            if callable(response):
                response(self)
            elif isinstance(response, int):
                self.send_error(response)
            else:
                self.reply(response)

        def reply(self, data, content_type=None):
            """Send `data` as the response body. An open-ended `Range` header is honored."""
            start = int(re.match(r"bytes=(\d+)", self.headers.get("Range", "bytes=0"))[1])
            self.send_response(206 if start else 200)
            if start:
                self.send_header("Content-Range", f"bytes {start}-{len(data) - 1}/{len(data)}")
            self.send_header("Content-Type", content_type or self.guess_content_type())
            self.send_header("Last-Modified", "Fri, 01 May 2020 10:00:00 GMT")
            self.send_header("Content-Length", str(len(data) - start))
            self.end_headers()
            self.wfile.write(data[start:])

        def guess_content_type(self):
            return mimetypes.guess_type(self.path.split("?")[0])[0] or "application/octet-stream"

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.handle_error = lambda *_: None  # A client may disconnect early.
        site.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield site
        finally:
            server.shutdown()
