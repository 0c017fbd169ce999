"""The routes for a study's operators: the status page, its data, Prometheus's metrics, and the request to stop."""

from __future__ import annotations

import base64
import dataclasses
import functools
import gzip
import importlib.resources
import json
from collections.abc import Callable

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from keras_fed.core.token_file import TokenFile, Unreadable
from keras_fed.engines.http.protocol.wire import Refusal
from keras_fed.engines.http.store.study.view import StudyView

Handler = Callable[[str, Request], Response]

_HEADERS = {
    # Plotly sets styles inline. Nothing may come from elsewhere, or go there.
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; connect-src 'self'; img-src data:; "
    "style-src 'self' 'unsafe-inline'; frame-ancestors 'none'; base-uri 'none'; form-action 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
}
_FILES = {
    "": ("page.html", "text/html"),
    "page.js": ("page.js", "text/javascript"),
    "page.css": ("page.css", "text/css"),
}


@dataclasses.dataclass
class OperatorRoutes:
    """Serves those who have an operator's token. Starlette runs each handler on a thread."""

    view: StudyView
    tokens: TokenFile

    def routes(self) -> list[Route]:
        pages: dict[str, Handler] = {path: functools.partial(_file, *file) for path, file in _FILES.items()}
        pages |= {"plotly.js": _plotly, "status": self._status, "metrics": self._metrics}
        routes = [Route(f"/{path}", functools.partial(self._serve, handler)) for path, handler in pages.items()]
        return [*routes, Route("/stop", functools.partial(self._serve, self._stop), methods=["POST"])]

    def _serve(self, handler: Handler, request: Request) -> Response:
        try:
            response = handler(self._operator(request), request)
        except Refusal as refusal:
            response = _json({"code": refusal.code, "message": str(refusal)}, refusal.status)
            if refusal.status == 401:  # with which a browser asks for a name and a password
                response.headers["WWW-Authenticate"] = 'Basic realm="The password is an operator\'s token"'
        response.headers.update(_HEADERS)
        response.headers.setdefault("Cache-Control", "no-store")
        return response

    def _operator(self, request: Request) -> str:
        """Returns the operator whose token the request has.

        A browser sends it as a password, and does so whichever page makes the request. So that form can only read.
        """
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        try:
            if scheme.lower() == "basic" and request.method != "POST":
                token = base64.b64decode(token).decode().partition(":")[2].strip()
            elif scheme.lower() != "bearer":
                token = ""
            operator = self.tokens.operator(token)
        except ValueError:
            operator = None
        except Unreadable:
            raise Refusal(503, "no_tokens", "The store cannot read its file of tokens just now.") from None
        if operator is None:
            raise Refusal(401, "bad_token", "This needs an operator's token. Make one with: keras-fed token --operator")
        return operator

    def _status(self, operator: str, request: Request) -> Response:
        return _json(self.view.snapshot(request.query_params.get("metric")))

    def _metrics(self, operator: str, request: Request) -> Response:
        return Response(self.view.prometheus(), media_type="text/plain; version=0.0.4")

    def _stop(self, operator: str, request: Request) -> Response:
        return _json({"message": self.view.task_queue.stop(operator)})


def _json(content: object, status: int = 200) -> Response:
    return Response(json.dumps(content), status, media_type="application/json")


def _file(name: str, media_type: str, operator: str, request: Request) -> Response:
    return Response(importlib.resources.files(__package__).joinpath(name).read_bytes(), media_type=media_type)


def _plotly(operator: str, request: Request) -> Response:
    headers = {"Content-Encoding": "gzip", "Cache-Control": "private, max-age=86400"}
    return Response(_packed_plotly(), headers=headers, media_type="text/javascript")


@functools.cache
def _packed_plotly() -> bytes:
    from plotly.offline import get_plotlyjs

    return gzip.compress(get_plotlyjs().encode(), compresslevel=4)
