"""The workers that have joined a store, and their tasks. Requests and rounds share this state under one lock."""

from __future__ import annotations

import collections
import secrets
import threading
import time
import warnings
from collections.abc import Callable, Collection, Sequence
from typing import Any

from keras_fed.engines.http.protocol import tasks
from keras_fed.engines.http.protocol.final_model import FinalChoice, FinalModel
from keras_fed.engines.http.protocol.joining import DECLINED, WAITING, ExpectedWorker, Introduction
from keras_fed.engines.http.protocol.offers import Offer
from keras_fed.engines.http.protocol.wire import Limits, Message, Refusal, malformed
from keras_fed.engines.http.store import status
from keras_fed.engines.http.store.offering import ASKED, Offering
from keras_fed.engines.http.store.posted_task import PostedTask, WorkerLeft
from keras_fed.engines.http.store.status import JoinedWorker
from keras_fed.engines.http.store.study.record import StopRequested, Study
from keras_fed.errors import ClientWarning, EngineError, gist


class TaskQueue:
    """The workers of a store, and the task that each has yet to finish.

    Attributes:
        final: Chooses what workers fetch once the store has closed.
        forks: By run id, the clients' states in each `FederatedModel` that has trained that run here.
        on_wait: During `fit`, is called several times a second with the clients awaited, and the seconds so far.
        wrong_tokens: How many times someone has tried to join with a token that is none of the store's.
        awaiting: While a run waits for sites to answer its offer: since when, and the state of each that it waits for.
    """

    def __init__(self, lease: float, limits: Limits, study: Study, takes_pages: bool = False) -> None:
        self.lease, self.limits, self.study, self.takes_pages = lease, limits, study, takes_pages
        self.deadline, self._offering = limits.deadline, Offering()
        self.awaiting: tuple[float, dict[str, str]] = 0.0, {}
        self.changed = threading.Condition()
        self._members: dict[str, JoinedWorker] = {}
        self._open: dict[str, PostedTask] = {}  # by client, the task that it has yet to finish
        self.refused: dict[str, str] = {}  # by client, the reason
        self._expected = ExpectedWorker()
        self._ended: Refusal | None = None
        self._records: dict[str, status.ClientStatus] = collections.defaultdict(status.ClientStatus)
        self._told: dict[str, str] = {}  # the refusals that the server has been warned of
        self._left: dict[str, list[str]] = {}  # each client's last few sessions that have left
        self.final = FinalChoice()
        self.forks: dict[str, dict[object, Any]] = collections.defaultdict(dict)
        self.on_wait: Callable[[str, float], None] | None = None
        self.wrong_tokens = 0

    # Called by the server.

    @property
    def is_open(self) -> bool:
        return self._ended is None

    def members(self) -> dict[str, JoinedWorker]:
        """Returns the workers that have joined and are not refused, by client."""
        with self.changed:
            return {client: member for client, member in self._members.items() if member.refusal is None}

    def present(self) -> set[str]:
        """Returns the members that have been heard from within the lease."""
        return {client for client, member in self.members().items() if time.monotonic() - member.heard < self.lease}

    def ready(self) -> dict[str, Introduction]:
        """Returns what members have said of themselves, without standing sites that lack the present run's model."""
        with self.changed:
            return {c: m.introduction for c, m in self.members().items() if self._offering.is_ready(c, m.introduction)}

    def able_to_train(self) -> set[str]:
        """Returns the members that are present and have examples, as a standing site always has."""
        workers = {client: member.introduction for client, member in self.members().items()}
        return self.present() & {client for client, w in workers.items() if w.site or (w.page_forms or w.forms)["data"]}

    def idle(self, began: float, whom: str = "a worker") -> None:
        """Waits a moment for workers to come, on the user's thread."""
        if not self.is_open:
            raise EngineError("The store has closed while a round was waiting for workers.")
        if (operator := self.study.stopped_by) is not None:
            raise StopRequested(f"The operator {operator!r} has stopped the run, which was waiting for {whom}.")
        self.tell_refusals()
        if self.on_wait is not None:
            self.on_wait(whom, time.monotonic() - began)
        with self.changed:
            self.changed.wait(0.5)

    def expect(self, expected: ExpectedWorker) -> None:
        """Sets what the run expects of workers, and refuses those that do not meet it, now and when they join."""
        with self.changed:
            if expected != self._expected:
                self._expected = expected
                self._refuse_unfit()

    @property
    def has_sites(self) -> bool:
        """Whether any member is a standing site."""
        return any(member.introduction.site for member in self.members().values())

    def offer(self, offer: Offer, clients: Collection[str], expected: ExpectedWorker) -> bool:
        """Offers a run to the standing sites among these clients. Returns whether it is new to any but latecomers."""
        with self.changed:
            before, asked = self._offering, set(clients)
            if is_new := before.offer is None or before.offer.id != offer.id:
                self.study.tell_of(offer.run, "offered", "is offered to the sites")
            elif asked.issubset(before.clients):
                return False
            else:
                asked.update(before.clients)
            self._offering, self._expected = Offering(offer, asked, self._members.keys() - asked), expected
            self._refuse_unfit()
            for member in self._members.values():
                if member.introduction.site:
                    member.wake()
            return is_new or not asked.isdisjoint(before.others)

    @property
    def offered(self) -> Offer | None:
        return self._offering.offer

    def answers(self, clients: Collection[str]) -> dict[str, str]:
        """Returns where each of these members stands on the offer."""
        with self.changed:
            return {c: self._offering.state(c, m.introduction) for c, m in self.members().items() if c in clients}

    def why_not(self, client: str) -> BaseException | None:
        """Returns why a client takes no part in the present run, if that is known."""
        with self.changed:
            if client in self.refused:
                return EngineError(self.refused[client])
            member = self._members.get(client)
            return None if member is None else self._offering.why_not(client, member.introduction)

    def stop(self, operator: str) -> str:
        """Asks the run to stop, and returns what will happen in words."""
        with self.changed, self.study.lock:
            if (run := self.study.training) is None and not self.awaiting[1]:
                raise Refusal(409, "no_run", "No run is training, or waiting for approval.")
            self.study.stopped_by = operator
            self.study.tell("stop_requested", f"{operator!r} has asked the run to stop", operator=operator)
            self.changed.notify_all()
            if run is None:
                return "The run, which waits for approval, stops now."
            when = "now" if self.awaiting[1] else f"after round {run.round + 1}"
            return f"The run {run.name or run.id!r} stops {when}, and is saved in the study's folder."

    def stop_awaiting(self) -> None:
        with self.changed, self.study.lock:
            self.awaiting = 0.0, {}
            if self.study.training is None:
                self.study.stopped_by = None

    def _refuse_unfit(self) -> None:
        for client, member in self.members().items():
            if refusal := self._why_unfit(client, member.introduction):
                self.refuse(client, refusal)

    def _why_unfit(self, client: str, worker: Introduction) -> Refusal | None:
        if not self._offering.is_ready(client, worker):
            return None
        if worker.page_forms:  # a page has no model or code to compare: it runs a program that the store compiles
            closed = Refusal(409, "unable", "This store takes no pages. List the page's origin in `browser_origins`.")
            return None if self.takes_pages else closed
        return self._expected.refusal(worker)

    def refuse(self, client: str, refusal: Refusal) -> None:
        with self.changed:
            if client in self._members:  # it may have left since the caller looked
                self._members[client].refusal = self.turn_away(client, refusal)
                self._members[client].wake()

    def refuse_pages(self, refusal: Refusal) -> None:
        """Refuses all web pages, and waits a moment for them to be told, since the server is about to raise."""
        with self.changed:
            pages = {client: member for client, member in self.members().items() if member.introduction.page_forms}
            for client in pages:
                self.refuse(client, refusal)
            self._told |= dict.fromkeys(pages, str(refusal))
            self.changed.wait_for(lambda: all(member.dismissed for member in pages.values()), 2)

    def has_untold_refusals(self) -> bool:
        with self.changed:
            return self.refused != self._told

    def tell_refusals(self) -> None:
        """Warns once about each refused worker. It is called on the user's thread."""
        with self.changed:
            new, self._told = self.refused.items() - self._told.items(), dict(self.refused)
        for client, why in sorted(new):
            warnings.warn(f"The store refused client {client!r}. {why}", ClientWarning, stacklevel=2)

    def awaited(self) -> list[str]:
        """Returns the clients that have yet to finish their task, for the progress line."""
        with self.changed:
            return [
                f"{client}{' (silent)' * (self._records[client].silence() > status.QUIET)}" for client in self._open
            ]

    def statuses(self, with_token: Collection[str]) -> dict[str, status.ClientStatus]:
        """Returns a copy of the record of each client that has or had a token, with what it is doing now."""
        with self.changed:
            return {
                client: self._status(client, client in with_token) for client in sorted({*with_token, *self._records})
            }

    def _status(self, client: str, has_token: bool) -> status.ClientStatus:
        record = status.ClientStatus(**vars(self._records[client]) if client in self._records else {})
        member, task, offer, cause = self._members.get(client), self._open.get(client), self.offered, None
        if member and offer and (state := self._offering.state(client, member.introduction)):
            record.approval, record.asked_for = state, offer.run.name or offer.run.id
            cause = self._offering.why_not(client, member.introduction)
        refused = self.refused.get(client) if has_token else "Its token has been revoked."
        record.state, record.why = status.state_of(record, member, refused, cause, self.lease)
        if task is not None or client in self.awaiting[1]:
            record.awaited = status.why_awaited(record, member, None if task is None else task.fields)
            record.awaited_seconds = time.monotonic() - (self.awaiting[0] if task is None else task.began)
        return record

    def post(self, open_task: PostedTask, cohort: Sequence[str]) -> None:
        """Gives a task to these clients, and wakes their polls."""
        with self.changed:
            self._open |= dict.fromkeys(cohort, open_task)
            for member in filter(None, map(self._members.get, cohort)):
                member.lease = None
                member.wake()

    def expire(self, late: BaseException | None = None) -> None:
        """Ends the tasks of clients that are gone or refused. With `late`, ends all others with that error too."""
        with self.changed:
            for client in list(self._open):
                member = self._members.get(client)
                if member is None or time.monotonic() - member.heard > self.lease:
                    self._end(client, TimeoutError(f"its worker was not heard from for {self.lease:g} s (`lease`)"))
                    if member is not None and member.introduction.page_forms:  # most visitors never come back
                        self._remove(client, "its page fell silent")
                elif (cause := member.refusal or self._declines(client, member) or late) is not None:
                    self._end(client, cause)

    def _declines(self, client: str, member: JoinedWorker) -> BaseException | None:
        """Returns why a standing site will not do its open task, if that is of a run which it has not approved."""
        return self._offering.why_not(client, member.introduction) if self._open[client].fields["run"] else None

    def end(self, open_task: PostedTask, clients: Collection[str], cause: BaseException) -> None:
        """Ends this task with `cause` for those of the clients that still have it."""
        with self.changed:
            for client in clients:
                if self._open.get(client) is open_task:
                    self._end(client, cause)

    def close(self, finished: bool, patience: float) -> None:
        """Closes the queue. Workers return if the run has `finished`, and otherwise wait for a store to come back.

        After a finished run, this waits up to the `deadline` for workers to fetch the final weights, but not for one
        that falls silent.

        Args:
            patience: Seconds for a worker to learn that the store has closed.
        """
        began = time.monotonic()

        def is_awaited(client: str, member: JoinedWorker) -> bool:
            if member.gone or self._records[client].silence() >= self.lease:
                return False
            if member.dismissed:
                return member.introduction.wants_final and time.monotonic() - began < self.deadline
            return time.monotonic() - began < patience

        with self.changed:
            self._ended = (
                Refusal(410, "closed", "The store has closed.")
                if finished
                else Refusal(503, "stopping", "The store is stopping.")
            )
            for member in self._members.values():
                member.wake()
            while finished and any(is_awaited(*each) for each in self.members().items()):
                self.changed.wait(0.1)

    def _end(self, client: str, result: Any) -> None:
        """Ends a client's task with a result or an exception, and updates its record."""
        open_task, record = self._open.pop(client), self._records[client]
        is_round = open_task.fields["kind"] == "train"
        if isinstance(result, BaseException):
            record.rounds_failed += is_round
            cause = gist(result)
            record.last_failure = f"{tasks.label(open_task.fields)} ({cause})"
            if record.last_cause != cause:  # a site may decline thousands of rounds for one reason
                self.study.tell("failed", f"{client!r} is left out of {record.last_failure}", client=client)
            record.last_cause = cause
        elif result is not None:
            record.rounds_done += is_round
            record.last_cause = None
        open_task.results.put((client, result))
        if client in self._members:
            self._members[client].lease = None

    # Called for requests, whose client is known from their token.

    def join(self, client: str, introduction: Introduction) -> str:
        """Admits a worker, and returns its session. A restarted worker replaces the old one, and gets its task."""
        with self.changed:
            self._records[client].heard = time.time()
            if self._ended is not None and (introduction.page_forms or not self._has_finished):
                raise self._ended.again()
            if self._has_finished and not self._may_return(client, introduction):
                raise Refusal(503, "stopping", "Its run is over, so this worker waits for the next.")
            if refusal := self._why_unfit(client, introduction):
                raise self.turn_away(client, refusal)
            if introduction.session in self._left.get(client, ()):
                raise Refusal(409, "left", "This worker has left. Join with a new session.")
            self.refused.pop(client, None)
            session = introduction.session or secrets.token_hex(16)
            if before := self._members.get(client):
                before.wake()
            self._tell_joined(client, introduction, before is None or before.session != session)
            self._members[client] = JoinedWorker(introduction, session, dismissed=self._has_finished)
            self.changed.notify_all()
            return session

    def _may_return(self, client: str, worker: Introduction) -> bool:
        """Returns whether a worker may join a store that has closed, to fetch a final model."""
        if worker.site is not None:
            return client in self._members and not self._members[client].gone
        return (final := self.final.chosen) is not None and worker.run == final.cache.config.run.id

    def _tell_joined(self, client: str, worker: Introduction, is_new: bool) -> None:
        if is_new:
            self.study.tell("joined", f"{client!r} has joined", client=client)
        state, offer = self._offering.state(client, worker), self._offering.offer
        if worker.site and offer and state not in ("", ASKED):
            what = {WAITING: "has yet to approve", DECLINED: "has declined"}.get(state, "takes part in")
            why = f": {worker.site.why}" * (state == DECLINED)
            text = f"{client!r} {what} run {offer.run.name or offer.run.id!r}{why}"
            self.study.tell(state, text, client=client, run=offer.run.id, name=offer.run.name)

    def turn_away(self, client: str, refusal: Refusal) -> Refusal:
        """Records why a worker cannot join, so that the server is warned, and returns the refusal."""
        with self.changed:
            if self.refused.get(client) != str(refusal):
                self.study.tell("refused", f"{client!r} is refused. {refusal}", client=client)
            self.refused[client] = str(refusal)
            self.changed.notify_all()
            return refusal

    def note_wrong_token(self) -> None:
        with self.changed:
            self.wrong_tokens += 1

    def poll(self, client: str, session: str, wake: Callable[[], Any]) -> Message | None:
        """Returns the client's task under a new lease, or None if it has none.

        A worker polls only when it is idle, so its earlier lease no longer counts.
        """
        with self.changed:
            member = self._member(client)
            if member.session != session:
                raise Refusal(409, "replaced", f"Another worker has joined as {client!r}. Give each its own token.")
            member.heard, member.wake = time.monotonic(), wake
            task, offer = self._open.get(client), self._offering.offer
            if (
                offer
                and self._offering.state(client, member.introduction) == ASKED
                and not (task and task.fields["run"] is None)
            ):
                return offer.message()
            if task is None or self._declines(client, member):
                return None
            member.lease = secrets.token_hex(16)
            return self._open[client].task(client, member.lease, member.introduction)

    def renew(self, client: str) -> None:
        """Records that a standing site without a task is alive, and ends its poll."""
        with self.changed:
            member = self._member(client)
            member.heard = time.monotonic()
            member.wake()

    def leased(self, client: str, lease: str) -> PostedTask:
        """Returns the task that the client holds under this lease, and renews the lease."""
        with self.changed:
            member = self._member(client)
            if member.lease != lease or client not in self._open:
                raise Refusal(409, "stale", "This task is over, or is not this worker's. Poll for the next.")
            member.heard = time.monotonic()
            return self._open[client]

    def finish(self, client: str, lease: str, result: Any, leaving: bool = False) -> None:
        """Accepts a client's result, and ends its lease. No result counts in any other way."""
        with self.changed:
            self.leased(client, lease)
            self._end(client, result)
            if leaving:
                self._remove(client, str(result))

    def withdraw(self, client: str, session: str) -> None:
        """Removes a worker that stops before the run has ended, so that no round waits for it or samples it."""
        with self.changed:
            self._left[client] = [*self._left.get(client, ())[-7:], session]  # its `join` may still be on the way
            if client in self._members and self._members[client].session == session:
                if client in self._open:
                    self._end(client, WorkerLeft("it has left"))
                self._remove(client, "it has left")

    def _remove(self, client: str, why: str) -> None:
        self._members.pop(client).wake()
        self._records[client].left = why
        self.study.tell("left", f"{client!r} has stopped ({why})", client=client)
        self.changed.notify_all()

    def final_offer(self, client: str, number: int) -> FinalModel | None:
        """Chooses the model that a standing site fetches next, by its number. Returns None after the last."""
        with self.changed:
            member, finals = self._at_end(client), self.final.for_site(client)
            if member.introduction.site is None or number < 0:
                raise malformed("only a standing site chooses among final models, by a 'number' from 0")
            member.final = finals[number] if number < len(finals) else None
            return member.final

    def _at_end(self, client: str) -> JoinedWorker:
        member = self._heard(client)
        if not self._has_finished:
            raise Refusal(409, "open", "The run has not finished, so there are no final weights. Poll.")
        return member

    def final_model(self, client: str) -> FinalModel:
        """Returns the model that this client may fetch, or raises the reason why there is none."""
        with self.changed:
            if (member := self._at_end(client)).introduction.site is not None:
                if member.final is None:
                    raise Refusal(409, "no_model", "A standing site must first choose a model, with final/offer.")
                return member.final
            if member.refusal is not None:
                raise member.refusal.again()
            if (final := self.final.chosen) is None:
                raise Refusal(409, "no_model", self.final.why_none())
            if refusal := final.expected.other_model(member.introduction):  # skipped at `join` if it had no data
                raise refusal
            return final

    def leave(self, client: str, has_final_model: bool) -> None:
        """Records that a worker needs nothing more from a store that has closed."""
        with self.changed:
            member = self._heard(client)
            member.gone = self._has_finished
            self._records[client].has_final_model = member.gone and has_final_model
            if member.gone and has_final_model:
                self.study.tell("final_model", f"{client!r} has fetched the final weights", client=client)
            self.changed.notify_all()

    @property
    def _has_finished(self) -> bool:
        return self._ended is not None and self._ended.code == "closed"

    def _heard(self, client: str) -> JoinedWorker:
        """Records a request, and returns the client's worker."""
        self._records[client].heard = time.time()
        if client not in self._members:
            raise Refusal(409, "unknown", "The store does not know this worker. Join again.")
        return self._members[client]

    def _member(self, client: str) -> JoinedWorker:
        """Is like `_heard`, but raises if the store has closed or has refused the worker."""
        member = self._heard(client)
        if self._has_finished or member.refusal:
            member.dismissed = True
            self.changed.notify_all()
        if (refusal := self._ended or member.refusal) is not None:
            raise refusal.again()
        return member
