"""A worker's requests to the store, which are repeated while the store is out of reach."""

from __future__ import annotations

import io
import random
import ssl
import time
from collections.abc import Callable
from typing import Any

from keras_fed.core import store_client
from keras_fed.engines.http.protocol import wire
from keras_fed.engines.http.protocol.wire import Message, Refusal
from keras_fed.engines.http.worker.audit import AuditLog
from keras_fed.errors import EngineError, gist, require

_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 4.0  # the store waits 5 s for its workers when it closes


class Connection:
    """A worker's HTTP client for one store. Everything that leaves the worker goes through `once`.

    Attributes:
        patience: Seconds for which `call` tries again.
    """

    def __init__(
        self,
        url: str,
        token: str,
        cafile: Any,
        insecure: bool,
        patience: float,
        say: Callable[[str], None],
        audit: AuditLog | None = None,
    ) -> None:
        self._httpx, _ = (require(name, "deploy", "A worker") for name in ("httpx", "safetensors"))
        self.url, self.patience, self._say, self.audit = url, patience, say, audit
        self.ended: Refusal | None = None  # set once the store has said that it closes, and may stop answering
        self._client = store_client.connect(url, f"v{wire.VERSION}/", token, cafile, insecure)

    def close(self) -> None:
        self._client.close()

    def call(self, path: str, message: Message | None = None) -> Message | None:
        """Sends a request until the store answers, and returns its message or raises its `Refusal`.

        Any request is safe to repeat, since a result counts only once, under its lease.
        """
        content, pause, since = (message or Message()).encode(), _FIRST_PAUSE, None
        while True:
            if self.ended is not None and not path.startswith("final"):
                raise self.ended.again()
            try:
                return self.once(path, content)
            except Unreachable as trouble:
                if since is None:
                    since = time.monotonic()
                    self._say(f"Waiting for the store at {self.url} ({trouble})")
                if time.monotonic() - since >= self.patience:
                    raise EngineError(
                        f"The store at {self.url} has been out of reach for {self.patience:g} s ({trouble}). Check "
                        "the address and that the server runs, or raise `patience`."
                    ) from trouble.__cause__
            time.sleep(pause * random.SystemRandom().uniform(0.5, 1))
            pause = min(2 * pause, _LONGEST_PAUSE)

    def once(self, path: str, content: bytes = b"") -> Message | None:
        """Sends a request once. Raises `Unreachable` for a failure that is worth another try."""
        if self.audit is not None:
            self.audit.record(path, content)
        try:
            # Over TLS, bytes go out in one write, under one timeout. A file goes in pieces, and keeps Content-Length.
            # A response is in a reference cycle, so a body that it kept would stay until the next garbage collection.
            with io.BytesIO(content) as upload, self._client.stream("POST", path, content=upload) as response:
                body = b"".join(response.iter_bytes()) if response.status_code == 200 else response.read()
        except self._httpx.TransportError as error:
            if "CERTIFICATE_VERIFY_FAILED" in str(error) or "WRONG_VERSION_NUMBER" in str(error):
                raise EngineError(
                    f"TLS to {self.url} failed ({gist(error)}). Check that the store has a certificate for this name, "
                    "and pass its authority as `cafile=`."
                ) from error
            if not isinstance(error, self._httpx.ConnectError | self._httpx.TimeoutException):
                self._refuse_plain_http_to_tls()
            raise Unreachable(gist(error)) from error
        if response.status_code in (200, 204):
            return Message.decode(body) if response.status_code == 200 else None
        refusal = _refusal_of_store(response) or Refusal(
            response.status_code, "foreign", self._explain_foreign(response.status_code, len(content))
        )
        if response.status_code >= 500 or response.status_code in (408, 429):
            raise Unreachable(str(refusal))
        if (refusal.status, refusal.code) == (400, "foreign"):  # which is how proxies answer plain HTTP
            self._refuse_plain_http_to_tls()
        if (theirs := wire.version_in(refusal)) != wire.VERSION:  # an older store does not say which side to upgrade
            raise wire.other_version(theirs, wire.VERSION)
        raise refusal

    def _refuse_plain_http_to_tls(self) -> None:
        """Raises if `url` is plain HTTP and the server speaks TLS.

        Such a server just hangs up. A TLS handshake finds that out, and sends nothing of ours.
        """
        url = self._client.base_url
        if url.scheme != "http":
            return
        try:
            ssl.get_server_certificate((url.host, url.port or 80), timeout=2)
        except OSError:
            return
        raise EngineError(
            f"The store at {self.url} uses TLS, but `url` asks for plain HTTP. Use https{self.url[4:]}, and if its "
            "certificate is not from a public authority, pass that authority as `cafile=`."
        )

    def _explain_foreign(self, status: int, sent: int) -> str:
        """Returns advice for a response that is not the store's, and so is most likely a proxy's."""
        said = f"Something other than a store answered, with status {status}."
        if status == 413:
            return (
                f"{said} A proxy in front of the store finds a request of {sent:,} bytes too large. Raise its limit "
                "on request bodies (`client_max_body_size` in nginx) to the store's `max_body_bytes`."
            )
        if status in (404, 405):
            return (
                f"{said} Check the host, port and path in `url`. A proxy must pass POST requests under "
                f"{self._client.base_url} on to /v{wire.VERSION}/ of the store."
            )
        if 300 <= status < 400:
            return f"{said} That is a redirect, which a worker does not follow. Pass the final address as `url`."
        return said


def _refusal_of_store(response: Any) -> Refusal | None:
    """Returns the refusal in an error response, or None if the response is not a store's."""
    try:
        code, message = response.json()["code"], response.json()["message"]
    except (ValueError, LookupError, TypeError):
        return None
    # Gateways use these two names as well, but with a number for the code.
    return Refusal(response.status_code, code, message) if isinstance(code, str) else None


class Unreachable(Exception):
    """A failure to reach the store that may be temporary."""
