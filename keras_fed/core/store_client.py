"""Makes the HTTP client with which workers and operators reach a store, and refuses unsafe addresses."""

import ipaddress
import os
import ssl
import urllib.parse
from typing import Any

from keras_fed.errors import ArgumentError, gist, require

_TIMEOUT = 60.0  # seconds for each read or write, not for a whole request


def is_loopback(host: str) -> bool:
    """Returns whether a host is this machine, with which both sides allow plain HTTP."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def connect(url: str, path: str, token: str, cafile: Any, insecure: bool) -> Any:
    """Returns an `httpx.Client` for the routes under `path`, which sends the token with each request."""
    httpx = require("httpx", "deploy", "Connecting to a store")
    parts = urllib.parse.urlsplit(url) if isinstance(url, str) else None
    if parts is None or parts.scheme not in ("http", "https") or not parts.hostname:
        raise ArgumentError(f'`url` must be that of the store, such as "https://example.org:8470". Received: {url!r}.')
    local = is_loopback(parts.hostname)
    if parts.scheme == "http" and not (local or insecure):
        raise ArgumentError(
            f"Without TLS, the token and updates can be read on the way to {url}. Use https, or pass `insecure=True`."
        )
    if not isinstance(token, str) or not (token := token.strip()).isascii() or not token.isprintable() or not token:
        raise ArgumentError("`token` must be the text that `keras-fed token` printed for this client.")
    try:
        verify = True if cafile is None else ssl.create_default_context(cafile=os.fspath(cafile))
    except (OSError, TypeError) as error:
        raise ArgumentError(f"`cafile` must be a file of certificates in PEM ({gist(error)}).") from error
    return httpx.Client(
        base_url=f"{url.rstrip('/')}/{path}",
        headers={"Authorization": f"Bearer {token}", "Content-Type": "application/octet-stream"},
        verify=verify,
        timeout=_TIMEOUT,
        trust_env=not local,  # a proxy is for other machines
    )
