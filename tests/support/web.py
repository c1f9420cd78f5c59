"""A web server on loopback that serves a folder, counts its bytes, and can misbehave."""

import contextlib
import itertools
import re
import threading
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote, urlsplit


def file_answer(path, request_headers):
    """The status, headers and body of a well-behaved server."""
    body, changed = path.read_bytes(), path.stat().st_mtime_ns
    headers = {"ETag": f'"{changed}"', "Last-Modified": formatdate(changed / 1e9, usegmt=True)}
    wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", request_headers.get("Range", ""))
    if not wanted:
        return 200, headers, body
    headers["Content-Range"] = f"bytes {wanted[1]}-{wanted[2]}/{len(body)}"
    return 206, headers, body[int(wanted[1]) : int(wanted[2]) + 1]


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_HEAD(self):
        self._answer(send=False)

    def do_GET(self):
        self._answer(send=True)

    def _answer(self, send):
        server, url = self.server, urlsplit(self.path)
        path = server.root / unquote(url.path).lstrip("/")
        status, headers, body = 200, {}, b""
        if server.token and url.query != f"token={server.token}":
            status = 403
        elif path.is_dir() and server.lists:
            links = (quote(entry.name + "/" * entry.is_dir()) for entry in path.iterdir())
            body = "".join(f'<a href="{link}">x</a>' for link in links).encode()
            headers["Content-Type"] = "text/html"
        elif path.is_file():
            status, headers, body = file_answer(path, self.headers if server.ranges else {})
        else:
            status = 404
        status, headers, body = server.meddle(self, status, headers, body) or (
            status,
            headers,
            body,
        )
        number = next(server.requests)
        drops = server.sent > server.dies_after or (server.drops and number % server.drops == 0)
        if drops and not send:
            self.close_connection = True
            return
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if send:
            body, self.close_connection = (body[: len(body) // 3], True) if drops else (body, False)
            server.sent += len(body)
            with contextlib.suppress(ConnectionError):
                self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def serve(root, *, lists=False, ranges=True, drops=0, token=None, meddle=lambda *answer: None):
    """`drops` cuts every nth answer short, and so does `dies_after` all beyond so many bytes.

    `meddle(request, status, headers, body)` may return other status, headers and body.
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        vars(server).update(root=root, lists=lists, ranges=ranges, drops=drops, token=token)
        server.meddle = meddle
        server.sent, server.dies_after, server.requests = 0, float("inf"), itertools.count(1)
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.handle_error = lambda *arguments: None
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
