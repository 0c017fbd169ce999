"""`keras-fed site` and `keras-fed approve`, which a site's staff run."""

import argparse
import contextlib
import logging
import os
import shlex
import signal
import sys

from keras_fed.errors import ArgumentError, require
from keras_fed.plumbing.terminal import plain


def serve(given: argparse.Namespace) -> None:
    require("pydantic", "deploy", "A site")
    from keras_fed.engines.http.site import settings

    settings.read(given.file)  # a mistake shows at once, and not after Keras has loaded
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    log, handler = logging.getLogger("keras_fed.site"), logging.StreamHandler(sys.stdout)
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False

    def restart() -> None:
        if os.name == "posix":  # elsewhere, the new process would not take the place of this one
            os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])

    with contextlib.suppress(KeyboardInterrupt):
        from keras_fed.engines.http.site.service import Site

        Site(given.file, restart).serve()


def approve(given: argparse.Namespace) -> None:
    require("pydantic", "deploy", "A site")
    from keras_fed.engines.http.site import approvals, settings

    folder = approvals.Approvals(settings.read(given.file).directory)
    if given.run is not None:
        request = folder.decide(given.run, not given.reject)
        print(f"{'Rejected' if given.reject else 'Approved'} {_title(request.name, request.code)}")
        return
    if given.reject:
        raise ArgumentError("--reject needs a run. Without both, this command lists those that wait.")
    for request in (waiting := folder.waiting()):
        print(f"{_title(request.name, request.code)}, offered on {request.time[:16].replace('T', ' at ')} UTC\n")
        print(*(f"  {line}".rstrip() for line in request.text.splitlines()), sep="\n")
        print(f"\nTo approve it: keras-fed approve {shlex.quote(str(given.file))} {request.code}\n")
    if not waiting:
        print("No run waits for this site.")


def _title(name: str | None, code: str) -> str:
    return f"Run {plain(repr(name))} ({code})" if name else f"Run {code}"
