"""The life of a standing site: it joins store after store, answers their offers, and does their tasks."""

from __future__ import annotations

import contextlib
import itertools
import logging
import math
import pathlib
import secrets
import time
from collections.abc import Callable, Mapping
from typing import Any

from keras_fed import keras_internals
from keras_fed.core import token_file
from keras_fed.data.statistics.flat_columns import Columns
from keras_fed.engines.http.protocol import descriptions, offers
from keras_fed.engines.http.protocol.joining import APPROVED, DECLINED, WAITING, SiteAnswer
from keras_fed.engines.http.protocol.wire import Declined, Message, Refusal
from keras_fed.engines.http.site import settings
from keras_fed.engines.http.site.approvals import MAX_WAITING, Approvals
from keras_fed.engines.http.site.data_file import DataFile, SiteData
from keras_fed.engines.http.site.site_run import SiteRun, SiteSetup
from keras_fed.engines.http.worker import answering, consent, final_fetch
from keras_fed.engines.http.worker.answering import Session
from keras_fed.engines.http.worker.audit import AuditLog
from keras_fed.engines.http.worker.connection import Connection
from keras_fed.engines.http.worker.describing import DescribeHandler
from keras_fed.engines.http.worker.state_store import ClientStateStore
from keras_fed.errors import ArgumentError, ArgumentTypeError, EngineError, Error, ModelError, WriteError, gist
from keras_fed.plumbing import atomic, checks, terminal

_LOG = logging.getLogger("keras_fed.site")
_BUILDS = 8  # models after which the site asks for a new process, since frameworks never free all of one


class Site:
    """Serves the stores at one address, with the settings in a site's file.

    Args:
        restart: Replaces this process with a new one that serves the same file. It is called only between runs.
    """

    _offer: Message | None
    _run: SiteRun | None
    _answer: SiteAnswer
    _news: Any  # the state of the files when the answer was settled

    def __init__(self, path: pathlib.Path, restart: Callable[[], None] = lambda: None) -> None:
        if not keras_internals.KERAS3:
            raise ModelError("A standing site needs Keras 3. With Keras 2, use kf.run_worker.")
        self._path, self._restart = path, restart
        self._settings = chosen = settings.read(path)
        self._setup = _setup(chosen, path.resolve().parent)
        self._file, self._approvals = DataFile(chosen.data), Approvals(chosen.directory)
        token, audit = token_file.read_token(chosen.token_file), AuditLog(chosen.directory / "audit.jsonl", by_run=True)
        self._connection = Connection(chosen.url, token, chosen.cafile, chosen.insecure, math.inf, _say, audit)
        self._secret, self._builds, self._said = secrets.token_hex(16), 0, dict[str, Any]()
        self._forget_run()
        self._read()

    def serve(self) -> None:
        """Serves run after run. It raises only if the store refuses the site itself, as for a revoked token."""
        with contextlib.closing(self._connection):
            while True:
                self.serve_store()
                if self._builds:
                    self._restart()

    def serve_store(self) -> None:
        """Waits for a store, and works for it until it closes. Then fetches the final models of its runs."""
        self._connection.patience, self._connection.ended, session = math.inf, None, None
        while True:
            try:
                session = self._join()
                self._work(session)
            except Refusal as refusal:
                if refusal.code == "closed" and session is not None:
                    break
                if refusal.code == "unknown":
                    self._said.pop("joined", None)
                    if self._answer.state == DECLINED:  # a store that has restarted may have mended the cause
                        self._forget_run()
                elif self._answer.state == APPROVED and refusal.code not in ("bad_token", "replaced", "no_route"):
                    self._decline(Declined(f"the store has refused the site. {str(refusal).rstrip('.')}"))
                else:
                    raise EngineError(f"The store at {self._settings.url} refused this site. {refusal}") from None
        _say("The store has closed")
        self._said.pop("joined", None)
        self._forget_run()
        self._fetch_models(session)

    def _join(self) -> Session:
        """Joins, or joins again to tell the store of a new answer."""
        of_model = self._run.introduction if self._run and self._answer.state == APPROVED else {}
        own = {"site": self._answer._asdict(), "session": self._secret, "final_weights": True}
        fields = {**of_model, **own, "require_secure": bool(self._setup.consent.secure_floor)}
        joined = self._connection.call("join", Message(fields)) or Message()
        session = Session(self._connection, joined, _say, _warn, leaves=False)
        self._say_if_new("joined", f"Joined {self._settings.url} as {session.client!r}")
        return session

    def _work(self, session: Session) -> None:
        """Does tasks until the site's answer to the present offer has changed."""
        answer = self._answer
        while self._answer == answer:
            with session.renewing("renew", when=self._has_news):  # which ends the poll
                message = session.poll()
            if message is not None and message.fields["kind"] == offers.KIND:
                if self._builds >= _BUILDS:
                    self._restart()
                self._forget_run()
                self._offer = message
                return self._consider(session)
            if self._has_news():
                return self._consider(session)  # a task comes again after the next `join`
            if message is not None:
                self._take(session, message)

    def _take(self, session: Session, task: Message) -> None:
        if task.fields["kind"] == descriptions.KIND:
            return session.take(DescribeHandler(self._setup.consent, self._columns), task)
        try:
            session.take(self._run if self._run and self._answer.state == APPROVED else _NoRun(), task)
        except WriteError:
            raise
        except Error as error:
            self._decline(Declined(answering.told(error, "secure" in task.fields), f" {error}"))

    def _columns(self, part: str) -> Columns:
        return self._data().columns(part)

    # Offers.

    def _forget_run(self) -> None:
        self._offer, self._run, self._answer, self._news = None, None, SiteAnswer(), None

    def _state_of_files(self) -> Any:
        """Returns what the answer depends on. Only a declined run looks at the data, since others keep theirs."""
        stamp = self._answer.state == DECLINED and self._file.stamp()
        return self._run and self._approvals.decision(self._run.code), stamp

    def _has_news(self) -> bool:
        return self._offer is not None and self._state_of_files() != self._news

    def _consider(self, session: Session) -> None:
        """Builds the offer's model, and settles the site's answer."""
        assert self._offer is not None
        offer, stamp, decision = self._offer, self._file.stamp(), None
        try:
            with session.renewing("renew"):
                self._run = None
                self._run = run = self._build(offer)
                decision = self._approvals.decision(run.code)
                state = self._verdict(run, decision)
        except Declined as declined:
            self._decline(declined)
        except WriteError:
            raise
        except Exception as error:
            self._decline(Declined(f"the site cannot set the run up ({answering.told(error, False)})", f" {error}"))
        else:
            self._answer = SiteAnswer(offer.field("offer", str), state)
        self._news = decision, self._answer.state == DECLINED and stamp

    def _build(self, offer: Message) -> SiteRun:
        self._builds += 1
        return SiteRun(offer, self._setup, self._data())

    def _verdict(self, run: SiteRun, decision: bool | None) -> str:
        name = run.run.name or run.code
        if decision is False:
            raise Declined("the site has rejected the run")
        if decision is None and not self._approvals.ask(run.code, run.run.name, run.text, not self._is_trusting):
            raise Declined(f"{MAX_WAITING} runs wait for the site's approval already")
        run.check_gaps()
        if decision is None and not self._is_trusting:
            _say(f"The run {name!r} waits for approval. To see it, run: keras-fed approve {self._path}")
            return WAITING
        _ = run.introduction
        _say(f"Taking part in the run {name!r}")
        return APPROVED

    @property
    def _is_trusting(self) -> bool:
        return self._settings.approve == "stock"

    def _decline(self, declined: Declined) -> None:
        assert self._offer is not None
        fields = self._offer.fields
        _warn(f"The run {fields['run_name'] or fields['run']!r} is declined: {declined}.{declined.detail}")
        self._answer = SiteAnswer(self._offer.field("offer", str), DECLINED, str(declined))
        self._news = self._state_of_files()

    # The data.

    def _read(self) -> SiteData:
        data = self._file.current()
        rows = f"{len(data.held_out):,} rows, {data.held_out.sum():,} of them for validation"
        gaps = "".join(f". Column {name!r} has {count:,} gaps" for name, count in data.gaps(data.table).items())
        self._say_if_new("data", f"Read {self._settings.data.path}: {rows}{gaps}")
        return data

    def _data(self) -> SiteData:
        """Returns the data as it is now, or raises `Declined`."""
        try:
            return self._read()
        except Error as error:
            raise Declined("the site cannot read its data, and its own log says why", f" {error}") from None

    def _say_if_new(self, topic: str, text: str) -> None:
        if self._said.get(topic) != text:
            self._said[topic] = text
            _say(text)

    # Final models.

    def _fetch_models(self, session: Session) -> None:
        try:
            with final_fetch.finishing(session) as fetch, session.renewing("renew"):
                for number in itertools.count():
                    if (offer := self._connection.call("final/offer", Message({"number": number}))) is None:
                        break
                    self._keep(offer, fetch)
        except (Refusal, EngineError) as error:
            _warn(f"The site did not get every final model. To get them, run the coordinator's script again. {error}")
            time.sleep(1)

    def _keep(self, offer: Message, fetch: Callable[..., Message]) -> None:
        """Fetches and saves the final model of a run, if the site has approved that run."""
        try:
            run = self._build(offer)
            if not (self._is_trusting if (decision := self._approvals.decision(run.code)) is None else decision):
                raise Declined("it has not approved the run as it was last trained")
            _ = run.introduction
            _say(f"Saved {run.save(fetch(run.handler).field('names', dict))}")
        except Exception as error:
            why = f"{error}.{error.detail}" if isinstance(error, Declined) else gist(error)
            _warn(f"The site has no final model of the run {offer.fields['run_name'] or offer.fields['run']!r}: {why}")


class _NoRun:
    """Declines the tasks of a run that the site has not approved."""

    def describe(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        return consent.describe(fields, None)

    def perform(self, client: str, message: Message, connection: Connection) -> Message:
        raise Declined("the site has not approved the run")


def _setup(chosen: settings.SiteSettings, folder: pathlib.Path) -> SiteSetup:
    """Imports and checks the code that the site's file names, and makes the site's directory."""
    limits, code = chosen.limits, dict[str, Any]()
    for key, default in ("accept", None), ("update_transforms", ()), ("sampler", None), ("custom_objects", None):
        code[key] = settings.imported(f"limits.{key}", getattr(limits, key), folder, default)
    try:
        custom_objects = checks.custom_objects(code.pop("custom_objects"))
        terms = consent.Consent.of(**limits.model_dump(include={"min_examples", "min_count", "require_secure"}), **code)
    except (ArgumentError, ArgumentTypeError) as error:
        raise ArgumentError(f"[limits]: {error}") from None
    builders = settings.imported("models", chosen.models, folder, {})
    if not isinstance(builders, Mapping) or not all(map(callable, builders.values())):
        raise ArgumentError(
            f"models: {chosen.models!r} must be a dict from models' names to functions that build them."
        )
    with contextlib.suppress(OSError):  # the check below says why
        chosen.directory.mkdir(0o700, parents=True)
    atomic.check_writable(chosen.directory)
    return SiteSetup(chosen, terms, builders, custom_objects, ClientStateStore(chosen.directory))


def _say(text: str) -> None:
    _LOG.info("%s", terminal.plain(text))


def _warn(text: str) -> None:
    _LOG.warning("%s", terminal.plain(text))
