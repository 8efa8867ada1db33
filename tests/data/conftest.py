import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from snn.data import download


@pytest.fixture(autouse=True)
def refused_hosts(monkeypatch):
    """Cut every test off from all but the loopback address, and list the hosts that it asked for."""
    hosts = []
    resolve = socket.getaddrinfo

    def loopback_only(host, *args, **kwargs):
        if host != "127.0.0.1":
            hosts.append(host)
            raise socket.gaierror("no network in tests")
        return resolve(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", loopback_only)
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.delenv("SNN_DATA_MIRROR", raising=False)
    return hosts


@pytest.fixture(autouse=True)
def _no_pause_between_tries(monkeypatch):
    monkeypatch.setattr(download, "BACKOFF_SECONDS", 0)


@pytest.fixture(autouse=True)
def cache(monkeypatch, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder))
    return folder / "snn"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        name = self.path.lstrip("/")
        self.server.requests.append(name)
        self.server.asked.set()
        self.server.gate.wait(10)
        if name.startswith("hop/"):
            time.sleep(self.server.delay)
            return self.answer(302, {"Location": name.removeprefix("hop")})
        if self.server.statuses or name not in self.server.files:
            return self.answer(self.server.statuses.pop(0) if self.server.statuses else 404)
        content, span = self.server.files[name], self.server.ranges and self.headers["Range"]
        start = int(span.removeprefix("bytes=").removesuffix("-")) if span else 0
        if span and start >= len(content):
            return self.answer(416)
        headers = {"Content-Range": f"bytes {start}-{len(content) - 1}/{len(content)}"} if span else {}
        body = content[start : start + self.server.breaks.pop(0) if self.server.breaks else self.server.cut]
        self.server.sent.append((start, start + len(body)))
        self.answer(206 if span else 200, headers | {"Content-Length": len(content) - start})
        self.wfile.write(body)
        return self.server.hang_up.wait(10)

    def answer(self, status, headers=()):
        self.send_response(status)
        for key, value in ({"Content-Length": 0} | dict(headers)).items():
            self.send_header(key, value)
        self.end_headers()

    def log_message(self, *args):
        pass


@pytest.fixture
def server():
    """Serves ``files``, only their first ``cut`` bytes if that is set.

    The first answers have the ``statuses``, and no body; the first bodies end after the numbers of bytes in ``breaks``.
    ``sent`` has each body's span in its file. ``hop/NAME`` redirects to ``NAME`` after ``delay`` seconds.
    It answers only while ``gate`` is set, and closes a connection only while ``hang_up`` is.
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.files, server.requests, server.cut = {}, [], None
        server.statuses, server.breaks, server.sent, server.ranges, server.delay = [], [], [], True, 0
        server.asked, server.gate, server.hang_up = (threading.Event() for _ in range(3))
        server.gate.set()
        server.hang_up.set()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.gate.set()
        server.hang_up.set()
        server.shutdown()
