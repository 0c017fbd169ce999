"""A worker's requests, as a server on loopback that is no store sees and answers them."""

import contextlib
import http.server
import ssl
import threading

import pytest

import keras_fed as kf
from keras_fed.engines.http.worker.connection import Connection
from keras_fed.errors import EngineError
from tests.models import keras3_only, scalar, towards

VERSION_1 = b'{"code":"no_route","message":"This store speaks version 1 of the keras_fed protocol, by POST."}'


@contextlib.contextmanager
def answering(status, body=b"", tls=None):
    """Gives the server's port, and a list of the (headers, body) that it gets."""
    requests = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            requests.append((self.headers, self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls is not None:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server.server_port, requests
        finally:
            server.shutdown()


@keras3_only  # the other stack has no trustme
def test_a_large_body_goes_over_tls_in_small_writes_and_keeps_its_length(tmp_path, monkeypatch):
    import trustme

    authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    content, writes, send = bytes(range(256)) * 5000, [], ssl.SSLSocket.send
    monkeypatch.setattr(ssl.SSLSocket, "send", lambda self, data: writes.append(len(data)) or send(self, data))
    with answering(204, tls=tls) as (port, requests):
        connection = Connection(f"https://127.0.0.1:{port}", "token", tmp_path / "ca.pem", False, 0, print)
        with contextlib.closing(connection):
            connection.once("result", content)
            connection.once("renew")
    assert [body for _, body in requests] == [content, b""]
    assert not any("Transfer-Encoding" in headers for headers, _ in requests)
    assert max(writes) <= 2**16  # the timeout holds for each


@pytest.mark.parametrize(
    "status, body, message",
    [
        (413, b"<html>Too large</html>", r"status 413.*request of [\d,]+ bytes.*`client_max_body_size`"),
        (404, b"<html>Not found</html>", r"status 404.*under http://127.0.0.1:\d+/fed/v2/ on to /v2/"),
        (404, b'{"code": 404, "message": "Not found"}', r"status 404.*A proxy must pass"),
        (301, b"", "redirect"),
        (
            404,
            VERSION_1,
            "version 1 .* the worker version 2. Upgrade keras_fed on the server",
        ),
        (413, b'{"code": "too_large", "message": "At most 5."}', r"refused this worker\. At most 5\.$"),
    ],
)
def test_the_answer_of_a_proxy_or_an_older_store_is_explained(status, body, message):
    with answering(status, body) as (port, _), pytest.raises(EngineError, match=message):
        kf.run_worker(f"http://127.0.0.1:{port}/fed", scalar(), towards(1), token="token", verbose=0)
