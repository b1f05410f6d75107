"""A listening socket, on which Uvicorn runs an application until the process is interrupted."""

import contextlib
import ipaddress
import logging
import socket
from typing import Self

import uvicorn
from fastapi import FastAPI

from cutline.errors import CutlineError
from cutline.utils.parameter_names import format_parameter

_SHUTDOWN_TIMEOUT_SECONDS = 30


def is_loopback_host(host: str) -> bool:
    """No DNS lookup is made, so any host name except localhost counts as non-loopback."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


class Listener:
    def __init__(self, host: str, port: int) -> None:
        if not 0 <= port < 2**16:
            raise CutlineError(f"{format_parameter('port', port)} must be from 0 to 65535.")
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            self._socket = socket.create_server((host, port), family=family, backlog=2048)
        except OSError as error:
            raise CutlineError(f"Cannot listen on {host}, port {port}: {error.strerror}.") from None
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        address, port = self._socket.getsockname()[:2]
        self.is_loopback = ipaddress.ip_address(address).is_loopback
        url_host = socket.gethostname() if ipaddress.ip_address(address).is_unspecified else host
        self.url = f"http://[{url_host}]:{port}" if ":" in url_host else f"http://{url_host}:{port}"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._socket.close()

    def run(self, app: FastAPI) -> None:
        config = uvicorn.Config(
            app,
            log_level="error",
            access_log=False,
            timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_SECONDS,
        )
        # The client gets the error for a malformed form, so the parser's log is redundant.
        parser_logger = logging.getLogger("python_multipart")
        with contextlib.ExitStack() as cleanup, contextlib.suppress(KeyboardInterrupt):
            cleanup.callback(parser_logger.setLevel, parser_logger.level)
            parser_logger.setLevel(logging.CRITICAL)
            uvicorn.Server(config).run([self._socket])
