"""A web site on loopback for the examples: one page, and the files that `keras-fed browser` writes."""

import contextlib
import http.server
import json
import pathlib
import shutil
import sys
import tempfile
import threading

import keras_fed.cli


@contextlib.contextmanager
def serving(page, port, sign_in=None):
    """Yields the folder that is served, and the site's origin. `sign_in` turns the text of a POST into its answer."""

    class Handler(http.server.SimpleHTTPRequestHandler):
        def __init__(self, *arguments):
            super().__init__(*arguments, directory=folder)

        def handle(self):
            with contextlib.suppress(ConnectionError):  # a tab can close at any moment
                super().handle()

        def do_POST(self):
            if sign_in is None or self.headers["Origin"] != origin:
                return self.send_error(403)
            answer = sign_in(self.rfile.read(int(self.headers.get("Content-Length", 0))).decode())
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

        def log_message(self, *_):
            pass

    try:
        server = http.server.ThreadingHTTPServer(("127.0.0.1", port), Handler)
    except OSError as error:
        sys.exit(f"The page cannot be served on port {port} ({error.strerror}). Choose another with --port.")
    with tempfile.TemporaryDirectory() as folder, server:
        shutil.copy(pathlib.Path(__file__).with_name(page), f"{folder}/index.html")
        if keras_fed.cli.main(["browser", f"{folder}/keras-fed"]):
            sys.exit(1)
        origin = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield pathlib.Path(folder), origin
        finally:
            server.shutdown()
