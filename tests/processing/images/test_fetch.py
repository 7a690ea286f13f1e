"""The limits on URLs and files.

Every name resolves through a stub, and every connection is to this test's server.
"""

import socket
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest

from isoserve.processing.images import fetch
from isoserve.processing.images.fetch import Fetcher, ImageError, is_public

# Nothing connects to this address: `network` sends every connection to the test's own server.
PUBLIC = "93.184.215.14"


class Handler(BaseHTTPRequestHandler):
    """The first part of the path chooses the response. An ordinary one echoes the `Host` header."""

    def do_GET(self):
        self.server.paths.append(self.path)
        _, kind, rest = self.path.split("/", 2)
        if kind == "drip":
            with suppress(OSError):
                self.wfile.write(b"HTTP/1.0 200 OK\r\n" + unquote(rest).encode())
                for _ in range(500):
                    self.wfile.write(b"x")
                    time.sleep(0.02)
            return
        self.send_response({"redirect": 302, "loop": 302, "missing": 404}.get(kind, 200))
        self.send_header("Location", unquote(rest) if kind == "redirect" else "/loop/")
        self.end_headers()
        self.wfile.write(b"x" * 2000 if kind == "large" else self.headers["Host"].encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def network(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.paths, server.dialled = [], []
        server.answers = {
            "inner.test": ["127.0.0.1"],
            "changing.test": [PUBLIC, "127.0.0.1"],
            "public.test": [PUBLIC],
        }

        def resolve(host, port, **_):
            # Each lookup takes the host's next answer, and the last answer repeats.
            answers = server.answers.get(host, [host])
            return [(0, 0, 0, "", (answers.pop(0) if answers[1:] else answers[0], port))]

        def connect(address, timeout):
            server.dialled.append(address[0])
            connection = socket.socket()
            connection.settimeout(timeout)
            connection.connect(server.server_address)
            return connection

        monkeypatch.setattr(socket, "getaddrinfo", resolve)
        monkeypatch.setattr(socket, "create_connection", connect)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_only_public_addresses_are_public():
    private = (
        "127.0.0.1 0.0.0.0 10.1.2.3 172.16.0.1 192.168.0.1 169.254.0.1 100.64.0.1 224.0.0.1 ::1 :: fe80::1"
    )
    ipv6 = "fd00::1 fec0::1 ::ffff:127.0.0.1 64:ff9b::10.0.0.1 2002:7f00:1::"
    assert not any(map(is_public, f"{private} {ipv6}".split()))
    assert all(map(is_public, (PUBLIC, "2606:2800::1", f"64:ff9b::{PUBLIC}")))


def test_a_host_is_resolved_once_and_fetched_once(network):
    assert Fetcher((), None).fetch("http://changing.test/image/é 1.png?a=%20") == b"changing.test"
    assert (network.dialled, network.paths) == ([PUBLIC], ["/image/%C3%A9%201.png?a=%20"])


@pytest.mark.parametrize(
    ("url", "cause", "requests"),
    [
        ("http://inner.test/image/", "private address", 0),
        ("http://[::1]/image/", "private address", 0),
        ("http://public.test/redirect/http://inner.test/image/", "private address", 1),
        ("http://changing.test/redirect//image/", "private address", 1),
        ("http://public.test/redirect/file:///image", "not a valid HTTP URL", 1),
        ("http://public.test/loop/", "more than 3 times", 4),
        ("http://public.test/missing/", "status 404", 1),
        ("http://public.test/large/", "larger than", 1),
        ("http://public.test/drip/", "seconds", 1),
        ("http://public.test/drip/%0D%0A", "seconds", 1),
        ("https://public.test/image/", "can't be read|seconds", 0),
        ("http://public.test:port/", "can't be read", 0),
    ],
)
def test_refusals(network, monkeypatch, url, cause, requests):
    monkeypatch.setattr(fetch, "MAX_BYTES", 1000)
    monkeypatch.setattr(fetch, "MAX_SECONDS", 0.5 if "seconds" in cause else 10)
    with pytest.raises(ImageError, match=cause):
        Fetcher((), None).fetch(url)
    assert len(network.paths) == requests and set(network.dialled) <= {PUBLIC}


def test_allowed_domains_may_be_private_and_exclude_all_others(network):
    fetcher = Fetcher(["Inner.test"], None)
    assert fetcher.fetch("http://INNER.test:81/redirect//image/") == b"inner.test:81"
    for url in ("http://public.test/image/", "http://inner.test/redirect/http://public.test/image/"):
        with pytest.raises(ImageError, match="not in --allowed-media-domains"):
            fetcher.fetch(url)


def test_files_come_only_from_the_allowed_folder(tmp_path):
    (folder := tmp_path / "images").mkdir()
    (folder / "a b.png").write_bytes(b"inside")
    (tmp_path / "images-private").write_bytes(b"outside")
    (folder / "link").symlink_to(tmp_path / "images-private")
    fetcher = Fetcher((), str(folder))
    assert fetcher.fetch((folder / "a b.png").as_uri()) == b"inside"
    for name in ("images-private", "images/../images-private", "images/link", "absent"):
        with pytest.raises(ImageError, match="outside"):
            fetcher.fetch(f"file://{tmp_path}/{name}")
    with pytest.raises(ImageError, match="doesn't exist"):
        fetcher.fetch(folder.as_uri())
