import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest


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
    return hosts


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
        if name not in self.server.files:
            self.send_error(404)
            return
        content = self.server.files[name]
        self.send_response(200)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content[: self.server.cut])
        self.server.hang_up.wait(10)

    def log_message(self, *args):
        pass


@pytest.fixture
def server():
    """Serves ``files``, only their first ``cut`` bytes if that is set.

    It answers only while ``gate`` is set, and closes a connection only while ``hang_up`` is.
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.files, server.requests, server.cut = {}, [], None
        server.asked, server.gate, server.hang_up = (threading.Event() for _ in range(3))
        server.gate.set()
        server.hang_up.set()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.gate.set()
        server.hang_up.set()
        server.shutdown()
