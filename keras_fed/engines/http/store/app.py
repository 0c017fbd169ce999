"""The store's HTTP side: tokens, limits and routes. It needs Starlette, so only a store imports it."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import functools
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Any

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route

from keras_fed.core.token_file import TokenFile, Unreadable
from keras_fed.engines.http.protocol import joining, wire
from keras_fed.engines.http.protocol.wire import Limits, Message, Refusal
from keras_fed.engines.http.store.posted_task import WorkerLeft
from keras_fed.engines.http.store.secure import SecureTask
from keras_fed.engines.http.store.task_queue import TaskQueue

Handler = Callable[[str, Request], Awaitable[Message | None]]


@dataclasses.dataclass
class App:
    """The routes of a store."""

    task_queue: TaskQueue
    tokens: TokenFile
    limits: Limits
    origins: Sequence[str] = ()  # of the web pages that may call the store
    of_operators: Sequence[Route] = ()  # none without a study
    _allowance: dict[str, tuple[float, float]] = dataclasses.field(
        default_factory=dict
    )  # by client: requests left, as of when

    def starlette(self) -> Starlette:
        handlers = {"join": self._join, "poll": self._poll, "renew": self._renew_site, "leave": self._leave}
        handlers |= {
            f"tasks/{{lease}}/{name}": getattr(self, f"_{name}")
            for name in ("renew", "program", "weights", "payloads", "rows", "adapted", "order", "answer", "result")
        }
        handlers |= {"final": self._final}
        handlers |= {
            f"final/{name}": getattr(self, f"_final_{name}") for name in ("offer", "adapted", "weights", "done")
        }
        routes = [
            Route(f"/v{wire.VERSION}/{path}", functools.partial(self._serve, handler), methods=["POST"])
            for path, handler in handlers.items()
        ]
        routes.append(
            Route("/v{version:int}/{path:path}", functools.partial(self._serve, self._other), methods=["POST"])
        )
        routes += [Route("/healthz", self._health), *self.of_operators]
        if not self.of_operators:
            routes += [Route(path, _no_study, methods=["GET", "POST"]) for path in ("/status", "/stop", "/metrics")]
        cors = Middleware(
            CORSMiddleware, allow_origins=self.origins, allow_methods=["POST"], allow_headers=["Authorization"]
        )
        middleware = [cors] if self.origins else []
        return Starlette(routes=routes, middleware=middleware, exception_handlers={404: _no_route, 405: _no_route})

    async def _serve(self, handler: Handler, request: Request) -> Response:
        """Answers one request with a handler's message, with 204 if it has none, or with its refusal."""
        try:
            answer = await handler(self._admit(request), request)
        except Refusal as refusal:
            return _response(refusal)
        except ClientDisconnect:
            return Response(status_code=400)
        if answer is None:
            return Response(status_code=204)
        content = await run_in_threadpool(answer.encode) if answer.tensors else answer.encode()
        return Response(content, media_type="application/octet-stream")

    def _admit(self, request: Request) -> str:
        """Checks a request's origin, token and rate, and returns its client."""
        if self.origins and request.headers.get("origin") not in (None, *self.origins):
            raise Refusal(403, "bad_origin", "The page's origin is not among the store's `browser_origins`.")
        client, rate, now = self._client(request), self.limits.requests_per_second, time.monotonic()
        left, then = self._allowance.get(client, (rate, now))
        left = min(rate, left + (now - then) * rate)
        self._allowance[client] = left - (left >= 1), now
        if left < 1:
            raise Refusal(429, "too_many", f"A client may make {rate:g} requests a second (`max_requests_per_second`).")
        return client

    def _client(self, request: Request) -> str:
        """Returns the client whose token the request has."""
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        try:
            client = self.tokens.client(token) if scheme.lower() == "bearer" else None
        except Unreadable:
            raise Refusal(503, "no_tokens", "The store cannot read its file of tokens just now.") from None
        if client is None:
            if request.url.path.endswith("/join"):
                self.task_queue.note_wrong_token()
            raise Refusal(401, "bad_token", "The token is wrong or has been revoked. Ask for a new one.")
        return client

    async def _body(self, request: Request, limit: int) -> bytes:
        """Reads a request's body, and refuses one that is too large or too slow."""
        limit, declared = min(limit, self.limits.body_bytes), request.headers.get("content-length", "0")
        too_large = Refusal(413, "too_large", f"This request may have at most {limit:,} bytes (`max_body_bytes`).")
        if int(declared) > limit:
            raise too_large
        chunks, size = [], 0
        try:
            async with asyncio.timeout(self.limits.deadline):
                async for chunk in request.stream():
                    if (size := size + len(chunk)) > limit:
                        raise too_large
                    chunks.append(chunk)
        except TimeoutError:
            raise Refusal(408, "too_slow", f"The body did not arrive within {self.limits.deadline:g} s.") from None
        return b"".join(chunks)

    async def _health(self, request: Request) -> Response:
        return PlainTextResponse("ok") if self.task_queue.is_open else PlainTextResponse("closing", 503)

    async def _other(self, client: str, request: Request) -> None:
        """Refuses a request for an unknown route, or for another version of the protocol."""
        if (version := request.path_params["version"]) == wire.VERSION:
            raise HTTPException(404)
        raise self.task_queue.turn_away(client, wire.other_version(wire.VERSION, version))

    async def _join(self, client: str, request: Request) -> Message:
        body = await self._body(request, wire.FIELD_BYTES)
        session = await run_in_threadpool(lambda: self.task_queue.join(client, joining.read(Message.decode(body))))
        return Message({"client": client, "session": session, "lease_seconds": self.task_queue.lease})

    async def _poll(self, client: str, request: Request) -> Message | None:
        session = Message.decode(await self._body(request, 2**12)).field("session", str)
        return await self._long_poll(client, request, lambda client, wake: self.task_queue.poll(client, session, wake))

    async def _leave(self, client: str, request: Request) -> None:
        self.task_queue.withdraw(client, Message.decode(await self._body(request, 2**12)).field("session", str))

    async def _long_poll(
        self, client: str, request: Request, look: Callable[[str, Callable[[], None]], Message | None]
    ) -> Message | None:
        """Returns what `look` finds, and waits up to 20 seconds if there is nothing yet.

        `look` gets the client, and a function to call when it is worth looking again.
        """
        woken, loop = asyncio.Event(), asyncio.get_running_loop()

        def wake() -> None:
            with contextlib.suppress(RuntimeError):  # the loop has ended
                loop.call_soon_threadsafe(woken.set)

        if (task := look(client, wake)) is None:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(woken.wait(), min(20, self.task_queue.lease / 3))
            if woken.is_set() and not await request.is_disconnected():
                task = look(self._client(request), wake)
        return task

    async def _renew_site(self, client: str, request: Request) -> None:
        self.task_queue.renew(client)

    async def _renew(self, client: str, request: Request) -> None:
        self.task_queue.leased(client, request.path_params["lease"])

    async def _weights(self, client: str, request: Request) -> Message:
        open_task = self.task_queue.leased(client, request.path_params["lease"])
        body = await self._body(request, wire.FIELD_BYTES)
        return await run_in_threadpool(lambda: open_task.weights(Message.decode(body)))

    async def _program(self, client: str, request: Request) -> Message:
        return self.task_queue.leased(client, request.path_params["lease"]).program()

    async def _payloads(self, client: str, request: Request) -> Message:
        return self.task_queue.leased(client, request.path_params["lease"]).payloads()

    async def _adapted(self, client: str, request: Request) -> Message:
        return self.task_queue.leased(client, request.path_params["lease"]).adapted.message()

    async def _rows(self, client: str, request: Request) -> Message:
        open_task = self.task_queue.leased(client, request.path_params["lease"])
        body = await self._body(request, 8 * self.limits.rows + 2**12)
        return await run_in_threadpool(lambda: open_task.rows(client, Message.decode(body)))

    async def _order(self, client: str, request: Request) -> Message | None:
        lease = request.path_params["lease"]
        secure_task = self._secure(client, lease)
        with self._dropping(client, secure_task):
            asked = Message.decode(await self._body(request, 2**12))
            return await self._long_poll(
                client, request, lambda c, wake: self._secure(c, lease).mailboxes.order(c, asked, wake)
            )

    async def _answer(self, client: str, request: Request) -> None:
        secure_task = self._secure(client, request.path_params["lease"])
        with self._dropping(client, secure_task):
            body = await self._body(request, secure_task.answer_bytes)
            await run_in_threadpool(lambda: secure_task.mailboxes.answer(client, Message.decode(body)))

    def _secure(self, client: str, lease: str) -> SecureTask:
        if not isinstance(open_task := self.task_queue.leased(client, lease), SecureTask):
            raise wire.malformed("only a secure task has orders")
        return open_task

    @contextlib.contextmanager
    def _dropping(self, client: str, secure_task: SecureTask) -> Iterator[None]:
        """Ends a member's secure task if its request is refused, so that its group does not wait for it."""
        try:
            yield
        except Refusal as refusal:
            self.task_queue.end(secure_task, [client], refusal.again())
            raise

    async def _result(self, client: str, request: Request) -> None:
        lease = request.path_params["lease"]
        open_task = self.task_queue.leased(client, lease)
        try:
            body = await self._body(request, open_task.result_bytes)
            result: Any = await run_in_threadpool(lambda: open_task.result(client, Message.decode(body)))
        except Refusal as refusal:  # a refused result ends the task, so the round does not wait for another
            self.task_queue.finish(client, lease, refusal.again())
            raise
        self.task_queue.finish(client, lease, result, leaving=isinstance(result, WorkerLeft))

    async def _final(self, client: str, request: Request) -> Message:
        final, body = self.task_queue.final_model(client), await self._body(request, wire.FIELD_BYTES)
        places = Message.decode(body).field("names", list, None) if body else None
        return await run_in_threadpool(final.outline, client, places or ())

    async def _final_offer(self, client: str, request: Request) -> Message | None:
        number = Message.decode(await self._body(request, 2**12)).field("number", int)
        final = self.task_queue.final_offer(client, number)
        return None if final is None or final.offer is None else final.offer.message()

    async def _final_adapted(self, client: str, request: Request) -> Message:
        final = self.task_queue.final_model(client)
        return await run_in_threadpool(lambda: final.adapted.message())

    async def _final_weights(self, client: str, request: Request) -> Message:
        final = self.task_queue.final_model(client)
        return await run_in_threadpool(final.piece, Message.decode(await self._body(request, 2**12)))

    async def _final_done(self, client: str, request: Request) -> None:
        self.task_queue.leave(client, Message.decode(await self._body(request, 2**12)).field("complete", bool))


def _response(refusal: Refusal) -> Response:
    headers = (
        {"Retry-After": "1"}
        if refusal.status == 429
        else {"WWW-Authenticate": "Bearer"}
        if refusal.status == 401
        else {}
    )
    return JSONResponse(
        {"code": refusal.code, "message": str(refusal).encode(errors="replace").decode()}, refusal.status, headers
    )


async def _no_study(request: Request) -> Response:
    return _response(Refusal(404, "no_study", "This store keeps no study. Start it with TaskStore(study=folder)."))


async def _no_route(request: Request, _: Exception) -> Response:
    message = f"This store speaks version {wire.VERSION} of the keras_fed protocol, by POST under /v{wire.VERSION}/."
    return _response(Refusal(404, "no_route", message))
