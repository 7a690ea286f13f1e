"""Reads an image's URL. Private addresses (SSRF) and local files are refused unless a flag allows them."""

import base64
import http.client
import ipaddress
import os
import socket
import ssl
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import SplitResult, quote, unquote, unquote_to_bytes, urljoin, urlsplit

from isoserve import __version__
from isoserve.bounds import brief

MAX_BYTES = 32 * 2**20
MAX_REDIRECTS = 3
# All the URLs of one request together get this long.
MAX_SECONDS = 10.0
_MAX_URL_LENGTH = 2**14
_PORTS = {"http": 80, "https": 443}
# These addresses hold an IPv4 address in their last 32 bits, which a gateway may forward to.
_WRAPPERS_OF_IPV4 = tuple(map(ipaddress.IPv6Network, ("::ffff:0:0/96", "64:ff9b::/96", "::/96")))
_TOO_LARGE = f"it is larger than {MAX_BYTES >> 20} MiB"


class ImageError(ValueError):
    """An image can't be used. The message is a clause that says why."""


def is_public(address: str) -> bool:
    """Return whether an address is public. An IPv6 address that wraps an IPv4 one is judged by that one."""
    parsed = ipaddress.ip_address(address)
    if isinstance(parsed, ipaddress.IPv6Address):
        if parsed.is_site_local:
            return False
        is_wrapper = any(parsed in network for network in _WRAPPERS_OF_IPV4)
        parsed = ipaddress.IPv4Address(parsed.packed[-4:]) if is_wrapper else parsed.sixtofour or parsed
    return parsed.is_global and not (parsed.is_multicast or parsed.is_reserved)


@contextmanager
def _cut_off(connection: socket.socket, seconds: float) -> Iterator[None]:
    """Shut a connection down after `seconds`. A socket's timeout can't, as each new byte restarts it."""

    def cut() -> None:
        with suppress(OSError):
            duplicate.shutdown(socket.SHUT_RDWR)

    # TLS takes over the original socket object, so the timer needs a duplicate.
    with connection.dup() as duplicate:
        timer = threading.Timer(seconds, cut)
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            timer.join()


class Fetcher:
    """Fetches the images of one request. The two arguments are the flags of the same names."""

    def __init__(self, allowed_media_domains: Sequence[str], allowed_local_media_path: str | None) -> None:
        self._domains = {name.lower() for name in allowed_media_domains}
        self._folder, self._seconds_left = allowed_local_media_path, MAX_SECONDS

    def fetch(self, url: str) -> bytes:
        scheme, _, rest = url.partition(":")
        try:
            if scheme.lower() == "data":
                return _decode_data(rest)
            if scheme.lower() == "file":
                return self._read_file(urlsplit(url))
            if scheme.lower() in _PORTS:
                return self._download(url)
        except ImageError:
            raise
        except (OSError, ValueError, http.client.HTTPException) as error:
            reason = getattr(error, "strerror", None) or str(error)
            raise ImageError(f"its URL can't be read: {brief(reason)}") from None
        raise ImageError("its URL must start with data:, https:, http: or file:")

    def _read_file(self, url: SplitResult) -> bytes:
        if not self._folder:
            raise ImageError("a file needs --allowed-local-media-path")
        host = "" if url.netloc == "localhost" else url.netloc
        path = Path(os.path.realpath(unquote(host + url.path)))
        if not path.is_relative_to(os.path.realpath(self._folder)):
            raise ImageError("its file is outside --allowed-local-media-path")
        if not path.is_file():
            raise ImageError("its file doesn't exist")
        with path.open("rb") as file:
            return _within_limit(file.read(MAX_BYTES + 1))

    def _download(self, url: str) -> bytes:
        deadline = time.monotonic() + self._seconds_left
        try:
            for _ in range(MAX_REDIRECTS + 1):
                result = self._get(url, deadline)
                if isinstance(result, bytes):
                    return result
                url = urljoin(url, result)
        finally:
            # Whatever else went wrong once the connection was cut off, this is the cause.
            self._seconds_left = deadline - time.monotonic()
            if self._seconds_left <= 0:
                raise ImageError(f"the request's URLs take more than {MAX_SECONDS:g} seconds")
        raise ImageError(f"its URL redirects more than {MAX_REDIRECTS} times")

    def _get(self, url: str, deadline: float) -> bytes | str:
        """Return the body, or where the response redirects to."""
        parts = urlsplit(url)
        if parts.scheme not in _PORTS or not parts.hostname or len(url) > _MAX_URL_LENGTH:
            raise ImageError("its URL, or one that it redirects to, is not a valid HTTP URL")
        host, port = parts.hostname, parts.port or _PORTS[parts.scheme]
        client = http.client.HTTPConnection(host, port)
        client.default_port = _PORTS[parts.scheme]
        with self._connect(host, port, deadline) as plain, _cut_off(plain, deadline - time.monotonic()):
            is_secure = parts.scheme == "https"
            client.sock = (
                ssl.create_default_context().wrap_socket(plain, server_hostname=host) if is_secure else plain
            )
            with client.sock:
                target = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
                client.request(
                    "GET",
                    quote(target, safe="%/:=&?~+!$,;'@()*[]"),
                    headers={"User-Agent": f"isoserve/{__version__}"},
                )
                with client.getresponse() as response:
                    return _body_or_location(response)

    def _connect(self, host: str, port: int, deadline: float) -> socket.socket:
        """Connect to an allowed host. It is resolved only once, so the checked addresses are those used."""
        if self._domains and host not in self._domains:
            raise ImageError(f"its host {brief(host)} is not in --allowed-media-domains")
        addresses = [str(each[4][0]) for each in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)]
        if not self._domains and not all(map(is_public, addresses)):
            raise ImageError(
                f"its host {brief(host)} has a private address, which needs --allowed-media-domains"
            )
        # Each address gets a share of the time, so that one which never answers leaves some for the others.
        seconds = max(0.001, deadline - time.monotonic())
        for address in addresses[:-1]:
            with suppress(OSError):
                connection = socket.create_connection((address, port), seconds / len(addresses))
                connection.settimeout(seconds)
                return connection
        return socket.create_connection((addresses[-1], port), max(0.001, deadline - time.monotonic()))


def _body_or_location(response: http.client.HTTPResponse) -> bytes | str:
    if response.status in (301, 302, 303, 307, 308) and (location := response.getheader("Location")):
        return location
    if response.status != 200:
        raise ImageError(f"its URL answers with the status {response.status}")
    if (response.length or 0) > MAX_BYTES:
        raise ImageError(_TOO_LARGE)
    return _within_limit(response.read(MAX_BYTES + 1))


def _decode_data(text: str) -> bytes:
    """Decode what follows `data:` in a URL. The MIME type is ignored, since the bytes decide the format."""
    header, _, data = text.partition(",")
    # This rough check comes before decoding. It leaves room for base64's extra third and for line breaks.
    if len(data) > 2 * MAX_BYTES:
        raise ImageError(_TOO_LARGE)
    raw = unquote_to_bytes(data)
    if not header.lower().endswith(";base64"):
        return _within_limit(raw)
    # This skips line breaks, and takes either alphabet, with or without padding.
    return _within_limit(base64.urlsafe_b64decode(raw + b"=="))


def _within_limit(data: bytes) -> bytes:
    if len(data) > MAX_BYTES:
        raise ImageError(_TOO_LARGE)
    return data
