"""Prepares each job for the pages that have joined, and refuses the runs that they could not take part in."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import weakref
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np

from keras_fed.backends.contract import Program
from keras_fed.client.trainer_cache import TrainerCache
from keras_fed.core import seeds
from keras_fed.core.task import Task
from keras_fed.data.batches.signature import Signature
from keras_fed.engines.contract import layout
from keras_fed.engines.http.protocol.wire import Refusal
from keras_fed.engines.http.store.pages.page_data import PageData
from keras_fed.engines.http.store.pages.served_program import ServedProgram
from keras_fed.engines.http.store.task_queue import TaskQueue
from keras_fed.errors import ArgumentError, DataError, Error, ModelError, gist


@dataclasses.dataclass(frozen=True)
class PageTask:
    """What pages get in addition to the task that all workers get.

    Attributes:
        data: Each form of data that the program serves, by its `_key`.
    """

    task: Task
    program: ServedProgram
    data: Mapping[str, PageData]

    def fields(self, client: str, form: Signature | None, seed: int | None = None) -> dict[str, Any] | None:
        """Returns one page's part of the task, or None if it has no such data or has since joined with another form.

        Args:
            seed: The seed that the page joined with. Without one, it draws its own seeds, which the store never learns.
        """
        if form is None or _key(form) not in self.data:
            return None
        source, shuffling = self.program.source, None
        values = source.scalars(self.task)
        if seed is not None:
            seed = seeds.stable_hash(seed, self.task.round, client)
            values |= source.seeds(seed >> 1)  # as `PackedBatches.seeds` has it
            shuffling = {name: str(n) for name, n in np.random.PCG64(seed).state["state"].items()}
        return {
            "program": self.program.version,
            "columns": self.data[_key(form)].columns(self.program.plan),
            "seeds": source.seed_forms(),
            "shuffling": shuffling,
            "values": {name: [v.dtype.name, v.shape, list(map(str, v.flat))] for name, v in values.items()},
        }


class Pages:
    """Compiles programs for pages. A `StoreRunner` has one only if its store has `browser_origins`."""

    def __init__(self, cache: TrainerCache, task_queue: TaskQueue) -> None:
        self._cache, self._task_queue = cache, task_queue
        self._programs: weakref.WeakKeyDictionary[Program, ServedProgram] = weakref.WeakKeyDictionary()
        self._refuse_any({"`secure`": cache.config.secure, "`update_transforms`": cache.config.update_transforms})

    def refuse_adapt(self) -> None:
        if any(member.introduction.page_forms for member in self._task_queue.members().values()):
            raise ArgumentError(
                "Workers in browsers cannot answer fed.adapt. Call it before they join, or adapt the layers on the "
                "server."
            )

    def forms(self, data: str) -> dict[str, Signature]:
        """Returns, by client, the form of each page's "data" or "validation_data" as the model takes it."""
        return {client: matched.signature for client, (_, matched) in self._matched(data).items()}

    def prepare(self, task: Task, data: str, program: Program, by_rows: Collection[int]) -> PageTask:
        """Returns what pages need for a task, or raises if they could not run it.

        It compiles even if no page has joined yet, so that a run fails before its first round and not when the first
        page comes.

        Args:
            program: The program by which the server reads results.
            by_rows: The positions of the tables whose changes must come back row by row.
        """
        whole = [w.path for i, w in enumerate(program.plan.weights) if i in by_rows and w.returns and not w.sparse]
        self._refuse_any(
            {
                "`sampler`": task.batching.sampler is not None,
                "`class_weight`": task.batching.class_weight is not None,
                f"a rule that goes by readers for {', '.join(map(repr, whole))}, which travels whole": whole,
            }
        )
        with self._telling_pages():
            self._served(program)
        return PageTask(task, self._served(self._covering(task, data, program)), dict(self._matched(data).values()))

    def _served(self, program: Program) -> ServedProgram:
        if program not in self._programs:
            self._programs[program] = ServedProgram.of(program.plan)
        return self._programs[program]

    def _matched(self, data: str) -> dict[str, tuple[str, PageData]]:
        """Returns each page's matched data with the key of its form, and refuses pages whose data fits no input."""
        found, known = {}, dict[str, PageData]()
        for client, member in self._task_queue.members().items():
            if (form := member.introduction.page_forms.get(data)) is not None:
                with self._refusing([client]):
                    if (key := _key(form)) not in known:
                        known[key] = PageData.of(client, form, self._cache.adapter)
                    found[client] = key, known[key]
        return found

    def _covering(self, task: Task, data: str, program: Program) -> Program:
        """Returns one program for all pages' forms. Of two that conflict, the pages with the rarer one are refused."""
        holders, forms = collections.defaultdict(list), {}
        for client, (key, matched) in self._matched(data).items():
            holders[key].append(client)
            forms[key] = matched.signature
        widest = None
        for key in sorted(holders, key=lambda key: -len(holders[key])):
            with self._refusing(holders[key]):
                form = widest.plan.signature.covering(forms[key]) if widest else forms[key]
                wider = self._cache.program_for(form, task, alone=True)
                if layout(wider) != layout(program):
                    raise DataError("it gives other sparse tables or metrics than the data of the other workers")
                self._served(wider)
                widest = wider
        return widest or program

    @contextlib.contextmanager
    def _refusing(self, clients: Collection[str]) -> Iterator[None]:
        """Refuses these clients, and does not raise, if the block finds that the model cannot take their data."""
        try:
            yield
        except (DataError, ModelError) as error:
            problem = f"The server's model cannot take the page's data ({gist(error)})."
            for client in clients:
                self._task_queue.refuse(client, Refusal(409, "other_model", problem))

    def _refuse_any(self, settings: Mapping[str, Any]) -> None:
        for name in (name for name, used in settings.items() if used):
            with self._telling_pages():
                raise ArgumentError(
                    f"Workers in browsers cannot follow {name}. Leave it out, or leave out the store's "
                    "`browser_origins` and use Python workers."
                )

    @contextlib.contextmanager
    def _telling_pages(self) -> Iterator[None]:
        """Passes an error on to all pages too, since they would otherwise wait for a round that never comes."""
        try:
            yield
        except Error as error:
            self._task_queue.refuse_pages(Refusal(409, "unable", str(error)))
            raise


def _key(form: Signature) -> str:
    return repr(form.plain())
