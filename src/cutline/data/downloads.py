"""Downloading image URLs into the cache, with limits on size, time and address."""

import functools
import hashlib
import ipaddress
import os
import re
import socket
import string
import time
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote, unquote, urljoin

from cutline.errors import PictureError
from cutline.utils.atomic_io import atomic_write_file
from cutline.utils.cache_directory import get_cache_path
from cutline.utils.parameter_names import format_parameter
from cutline.utils.version import __version__

if TYPE_CHECKING:
    from urllib3 import BaseHTTPResponse, ProxyManager, Retry
    from urllib3.util import Url


MAX_DOWNLOAD_BYTES = 100_000_000
READ_TIMEOUT_SECONDS = 15.0
TOTAL_TIMEOUT_SECONDS = 120.0

_MAX_REDIRECTS = 5
_POOL_SIZE = 16
_PRIVATE_HOST_NAME = re.compile(
    r"[^.]*|.*\.(localhost|localdomain|local|internal|intranet|private|corp|home|lan|arpa|\d+|0x\w*)"
)
"""A name that is not in the public DNS: one label, a private suffix or a numeric address."""
_NAT64_NETWORK = ipaddress.ip_network("64:ff9b::/96")


def is_url(name: str) -> bool:
    return name[:8].lower().startswith(("http://", "https://"))


def get_download_name(url: str) -> str:
    return "url-" + hashlib.sha256(url.encode()).hexdigest()[:32]


def get_download_path(url: str) -> Path:
    return get_cache_path("pictures", get_download_name(url))


class Downloader:
    """A thread-safe HTTP client that refuses private addresses unless they are allowed."""

    def __init__(self, allow_private: bool) -> None:
        import urllib3

        self._allow_private = allow_private
        self._headers = {
            "User-Agent": os.environ.get("CUTLINE_USER_AGENT")
            or f"cutline/{__version__} (image captioning dataset downloader)"
        }
        self._retries = urllib3.Retry(
            3, backoff_factor=0.5, status_forcelist=(429, 500, 502, 503, 504), retry_after_max=30
        )
        self._pools = urllib3.PoolManager(maxsize=_POOL_SIZE, timeout=READ_TIMEOUT_SECONDS)
        self._get_proxy_manager = functools.cache(self._create_proxy_manager)
        self._failed_addresses: set[str] = set()  # tried last, so each times out only once

    def download_image(self, url: str) -> None:
        from cutline.data.images import load_picture

        content = self.download_content(url)
        try:
            load_picture(content, at_least=1)  # so that an error page is never cached as an image
        except PictureError as error:
            raise PictureError(url, error.reason) from None
        with atomic_write_file(get_download_path(url)) as temporary_path:
            temporary_path.write_bytes(content)

    def download_content(self, url: str) -> bytes:
        """Return the body at `url`, or raise a PictureError with the reason."""
        from urllib3.exceptions import HTTPError, LocationParseError

        try:
            return self._follow_redirects(url)
        except PictureError as error:
            raise PictureError(url, error.reason) from None
        except LocationParseError:  # its message quotes fragments of the user info
            raise PictureError(url, "the URL, or that of the proxy, is malformed") from None
        except (HTTPError, OSError, ValueError) as error:
            raise PictureError(
                url, f"the download failed ({getattr(error, 'reason', error)})"
            ) from None

    def _follow_redirects(self, url: str) -> bytes:
        deadline = time.monotonic() + TOTAL_TIMEOUT_SECONDS
        for _ in range(_MAX_REDIRECTS + 1):
            with self._send_request(url, deadline) as response:
                if location := response.get_redirect_location():
                    url = urljoin(url, _decode_location(str(location)))
                    continue
                if response.status != 200:
                    raise PictureError(url, f"the server returned status {response.status}")
                content = bytearray()
                content_length = int(response.headers.get("Content-Length", 0))
                while chunk := response.read1(1 << 16):
                    content += chunk
                    if max(content_length, len(content)) > MAX_DOWNLOAD_BYTES:
                        raise PictureError(
                            url, f"it has over {MAX_DOWNLOAD_BYTES:,} bytes, the limit"
                        )
                    if time.monotonic() > deadline:
                        raise PictureError(
                            url, f"the download took over {TOTAL_TIMEOUT_SECONDS:.0f} seconds"
                        )
                return bytes(content)
        raise PictureError(url, f"it redirects more than {_MAX_REDIRECTS} times")

    def _send_request(self, url: str, deadline: float) -> "BaseHTTPResponse":
        from urllib3.util import parse_url

        parts = parse_url(url)._replace(auth=None, fragment=None)
        if not is_url(url) or not parts.host:
            raise PictureError(url, "it does not lead to an HTTP or HTTPS URL")
        host = parts.host.strip("[]")
        if (proxy_url := _find_proxy(parts)) is None:
            addresses = _resolve_host(host)
            self._check_addresses(host, addresses)
            return self._request_addresses(parts, host, addresses, deadline)
        if not self._allow_private:
            try:
                self._check_addresses(host, _resolve_host(host))
            except socket.gaierror:  # Behind a proxy, often only the proxy resolves public names.
                if _PRIVATE_HOST_NAME.fullmatch(host.rstrip(".")):
                    raise _create_private_address_error(host) from None
        response: BaseHTTPResponse = self._get_proxy_manager(proxy_url).urlopen(
            "GET", parts.url, headers=self._headers, redirect=False, preload_content=False
        )
        return response

    def _check_addresses(self, host: str, addresses: list[str]) -> None:
        if not self._allow_private and not all(map(is_public_address, addresses)):
            raise _create_private_address_error(host)

    def _request_addresses(
        self, parts: "Url", host: str, addresses: list[str], deadline: float
    ) -> "BaseHTTPResponse":
        """Try each checked address. Connecting by name would allow DNS rebinding."""
        from urllib3.exceptions import ConnectTimeoutError, MaxRetryError

        def request_address(address: str, retries: "Retry") -> "BaseHTTPResponse":
            tls_options = {"server_hostname": host} if parts.scheme == "https" else {}
            pool = self._pools.connection_from_host(address, parts.port, parts.scheme, tls_options)
            return pool.urlopen(
                "GET",
                parts.request_uri,
                headers={"Host": parts.netloc or host, **self._headers},
                retries=retries,
                redirect=False,
                preload_content=False,
            )

        *first_addresses, last_address = sorted(addresses, key=self._failed_addresses.__contains__)
        for address in first_addresses:
            try:
                return request_address(address, self._retries.new(connect=0))
            except MaxRetryError as error:
                # NewConnectionError, for a refused or unreachable address, is a subclass.
                if not isinstance(error.reason, ConnectTimeoutError) or time.monotonic() > deadline:
                    raise
                self._failed_addresses.add(address)
        return request_address(last_address, self._retries)

    def _create_proxy_manager(self, proxy_url: str) -> "ProxyManager":
        import urllib3

        if not is_url(proxy_url):
            raise ValueError("the proxy must be an HTTP or HTTPS proxy")
        parts = urllib3.util.parse_url(proxy_url)
        credentials = parts.auth and unquote(parts.auth, "latin-1")
        return urllib3.ProxyManager(
            parts._replace(auth=None).url,
            proxy_headers=urllib3.make_headers(proxy_basic_auth=credentials) | self._headers,
            maxsize=_POOL_SIZE,
            timeout=READ_TIMEOUT_SECONDS,
            retries=self._retries,
        )


def _find_proxy(parts: "Url") -> str | None:
    """Apply HTTP_PROXY, HTTPS_PROXY, ALL_PROXY and NO_PROXY, or else the system's settings."""
    from urllib.request import getproxies, proxy_bypass

    proxies = getproxies()
    proxy_url = proxies.get(parts.scheme or "") or proxies.get("all")
    if not proxy_url or proxy_bypass(parts.netloc or ""):
        return None
    return proxy_url if "://" in proxy_url else f"http://{proxy_url}"


def _resolve_host(host: str) -> list[str]:
    """Return the distinct addresses of `host`, IPv4 first."""
    entries = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    entries.sort(key=lambda entry: entry[0])
    return list(dict.fromkeys(str(entry[4][0]) for entry in entries))


def _create_private_address_error(host: str) -> PictureError:
    parameter = format_parameter("allow_private", True)
    return PictureError(host, f"{host} is a private address; pass {parameter} to use it")


def _decode_location(header: str) -> str:
    """`http.client` decodes a header as Latin-1, but servers send a Location in UTF-8."""
    content = header.encode("latin-1")
    try:
        return content.decode()
    except UnicodeDecodeError:
        return quote(content, safe=string.punctuation)


def is_public_address(address: str) -> bool:
    parsed = ipaddress.ip_address(address)
    if isinstance(parsed, ipaddress.IPv6Address):
        translated = (
            ipaddress.IPv4Address(int(parsed) % 2**32) if parsed in _NAT64_NETWORK else None
        )
        parsed = parsed.ipv4_mapped or parsed.sixtofour or translated or parsed
    return parsed.is_global and not parsed.is_multicast
