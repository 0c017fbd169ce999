"""Takes in clients' data for one model, and turns it into the batches of a round."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import keras

from keras_fed import backends
from keras_fed.adaptation.column_moments import AdaptedColumns
from keras_fed.backends.common import diagnostics
from keras_fed.client.uneven_inputs import ListLayouts, SharedInputs
from keras_fed.core import seeds
from keras_fed.core.task import Batching, Task
from keras_fed.data import datasets, examples, grouping, names, tf_values, trees
from keras_fed.data.batches.batching import Batcher
from keras_fed.data.batches.client_batches import ClientBatches
from keras_fed.data.batches.collation import Collation
from keras_fed.data.batches.packed_batches import PackedBatches
from keras_fed.data.batches.signature import WEIGHT, Signature
from keras_fed.data.columns import is_instance
from keras_fed.data.matching import text
from keras_fed.data.matching.inputs import Examples, SizeHint
from keras_fed.data.matching.model_inputs import inputs_of
from keras_fed.data.names import Names
from keras_fed.errors import DataError

_REMEMBERED_CLIENTS = 2**15
_NO_EXAMPLES = Examples({}, Signature((None, None, None), {}), 0)


class DataAdapter:
    """Turns clients' data into batches for one model.

    It remembers what the first data has settled, such as the order of columns and the meaning of lists, and holds later
    data to that.
    """

    def __init__(self, model: keras.Model) -> None:
        self._model, self._inputs = model, inputs_of(model)
        self._tables_settled = self._inputs.declared is not None or self._inputs.single
        self._collation = Collation()  # the last one used, so that `predict` pads alike
        self._table: examples.NamedColumns | None = None  # empty; set if the clients' data had named columns
        self._matched: dict[Any, tuple[Any, Examples]] = {}  # by client, in this call: its data and its examples
        self._takes_series = True  # whether its columns were Series, which unlike arrays get an axis of size 1
        self._shared, self._lists = SharedInputs(model, self._inputs.own_step), ListLayouts(model)
        # A Sequential makes itself a dense Input, and so declares its lists padded.
        self._may_be_ragged = self._inputs.declared is None and not isinstance(model, keras.Sequential)
        self._may_preprocess = hasattr(model, "preprocess_samples")
        self._adapted = AdaptedColumns(model, self._inputs.declared is not None)
        self._look_at_moments()

    @property
    def declared(self) -> Any:
        """The nest of inputs that the user gave the model, or None."""
        return self._inputs.declared

    @property
    def names(self) -> dict[str, list[str]]:
        """All that the first data has fixed, as plain data. Later data is reordered to it, or refused.

        The columns of each matrix or label are under its place, such as "x", "x['numbers']" or "y", and the classes of
        datasets under "class_names". `names.merged` compares them with another adapter's.
        """
        return {place: list(fixed) for place, fixed in self._inputs.fixed.items()}

    @names.setter
    def names(self, fixed: Mapping[str, Sequence[str]]) -> None:
        """The names of columns and classes that the first data has fixed. Later data is reordered, or refused."""
        composed = {place: tuple(map(names.composed, fixed[place])) for place in fixed}
        self._inputs = dataclasses.replace(self._inputs, fixed=composed)

    def state(self) -> dict[str, Any]:
        """Returns what has been settled from clients' data, for a checkpoint."""
        return {
            "single": self._inputs.single if self._tables_settled else None,
            "names": self.names,
            "nests": list(self._inputs.nests),
            "padding": [self._collation.fill, self._collation.pad_side],
            "table": None if self._table is None else [self._table.client],
            "series": self._takes_series,
            "lists": dict(self._lists.chosen),
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        if self._inputs.declared is None:
            single = self._inputs.single if state["single"] is None else state["single"]
            self._inputs = dataclasses.replace(self._inputs, single=single, nests=examples.Nests(*state["nests"]))
            self._tables_settled = state["single"] is not None
        # Older checkpoints have no names, or only the columns of a model's one matrix.
        self.names = state.get("names", {"x": state["columns"]} if state.get("columns") else {})
        self._collation = Collation(None, *state["padding"])
        self._table = None if state["table"] is None else examples.NamedColumns(client=state["table"][0])
        self._takes_series = state.get("series", True)
        self._lists.chosen = {**self._lists.chosen, **state.get("lists", {})}

    def trial_batching(self) -> Batching:
        """Returns how to batch data for building the model: as by default, unless its inputs fix the batch size."""
        sizes = {x.shape[0] for x in getattr(self._model, "inputs", None) or () if len(x.shape)}
        return Batching(*sizes) if len(sizes) == 1 and None not in sizes else Batching()

    def look_at(self, clients: Sequence[tuple[Any, Any]], others: Iterable[tuple[Any, Any]]) -> None:
        """Settles from (id, data) pairs how a model without declared inputs takes lists and named columns.

        `others` are looked at only if `clients` leave a doubt.
        """
        if self._inputs.declared is None and not isinstance(self._model, keras.Sequential):
            population = ((client, self._labelled(data)) for client, data in itertools.chain(clients, others))
            found, known = examples.lists_are_nests(population), self._inputs.nests
            nests = examples.Nests(*(old if new is None else new for old, new in zip(known, found, strict=True)))
            self._inputs = self._inputs if nests == known else dataclasses.replace(self._inputs, nests=nests)
        for client, data in clients:
            data = self._labelled(data)
            x = None if datasets.is_dataset(data) else examples.unpack(client, data)[0]
            if not isinstance(x, examples.NamedColumns):
                return
            self._table = examples.NamedColumns(client=x.client)
            self._takes_series = is_instance(next(iter(x.values()), None), "pandas", "Series")
            if not self._tables_settled and (matched := self._inputs.match(client, data)).size:
                single = not backends.active().compiler.accepts(self._model, matched.signature)
                self._inputs, self._tables_settled = dataclasses.replace(self._inputs, single=single), True
            if self._tables_settled:
                return

    def batches_of(
        self, client: Any, data: Any, collation: Collation, task: Task, remember: bool = False
    ) -> ClientBatches:
        """Returns one client's batches for a task.

        `remember` says that the data stays in memory anyway, so that its matched columns can be cached.
        """
        seed, training = seeds.stable_hash(task.seed, task.round, client), task.training
        self._collation, batcher = collation, Batcher(task.batching, task.round)
        if datasets.is_dataset(data):
            if task.batching.sampler is not None or collation.collate is not None:
                raise DataError(
                    f"Client {client!r}: its dataset keeps its own batches, so `sampler` and `collate` cannot take "
                    "effect. Give the client as arrays, or leave them out."
                )
            shuffle = task.batching.shuffle and datasets.is_py_dataset(data)  # as in Keras
            batches = batcher.of_batches(client, self._read(client, data, training), seed, shuffle)
        elif collation.collate is None:
            batches = batcher.of_examples(client, self._examples(client, data, remember, training), seed)
        else:
            collate = functools.partial(self._collated, client, collation.collator(seed), training)
            batches = batcher.of_collated(client, collation.single_examples(client, data), collate, seed)
        if task.batching.class_weight is not None:
            diagnostics.check_class_weight(self._model, batches)
        return batches

    def matched(self, client: Any, data: Any) -> Examples:
        """Matches arrays to the model's inputs, without settling or caching anything."""
        return self._inputs.match(client, data)

    def forget_clients(self) -> None:
        """Drops the cached clients, since the next call may bring other data."""
        self._matched.clear()
        self._look_at_moments()

    def note_adapted(self, layers: Sequence[Any], signature: Signature) -> None:
        """Records which columns these layers have just been adapted to, in data of this signature."""
        self._adapted.note(layers, signature, self._inputs.fixed)

    def follow_moments(self, signature: Signature, given: Names | None = None) -> bool:
        """Fixes the order of columns that the model's layers were adapted in, or raises if it conflicts.

        Returns whether that has fixed any new order.
        """
        if orders := self._adapted.orders(signature, self._inputs.fixed, given or {}):
            self.names = {**self.names, **orders}
        return bool(orders)

    def _look_at_moments(self) -> None:
        """Follows layers that were adapted since the last call: now for declared inputs, else on the next data."""
        self._follows_moments = False
        if (signature := self._inputs.signature()) is not None:
            self.follow_moments(signature)

    def _examples(self, client: Any, data: Any, remember: bool, training: bool) -> Examples:
        """Matches a client's arrays. The result is cached only if it holds those very arrays, so edits still show."""
        if (known := self._matched.get(client)) is not None and known[0] is data:
            return known[1]
        matched = self._laid_out(client, self._match(client, self._labelled(data)), training)
        if remember and type(data) is tuple and len(self._matched) < _REMEMBERED_CLIENTS:
            arrays = [column.values for column in matched.columns.values()]
            if len(arrays) == len(data) and all(map(operator.is_, arrays, data)):
                self._matched[client] = data, matched
        return matched

    def _collated(
        self, client: Any, collate: Callable[[list[Any]], Any], training: bool, chosen: list[Any]
    ) -> Examples:
        def hint(batch: Examples) -> set[int]:
            has_one_each = any(len(column) == len(chosen) for column in batch.columns.values())
            return {len(chosen)} if has_one_each else self._shared.possible_sizes(batch)

        matched = self._laid_out(client, self._match(client, self._labelled(collate(chosen)), hint=hint), training)
        self._shared.check(client, matched)
        return matched

    def is_one_keyed_client(self, data: Any) -> bool:
        """Returns whether `{"x": ..., "y": ...}` is one client's data. As two clients, they would have no labels."""
        is_keyed = isinstance(data, dict) and len(data) <= 3 and examples.is_keyed(data)  # a population can be huge
        return is_keyed and hasattr(data["y"], "dtype") and self._inputs.takes_y_as_label(self._model)

    def _labelled(self, data: Any) -> Any:
        labelled = examples.with_labels(data)
        return labelled if labelled is not data and self._inputs.takes_y_as_label(self._model) else data

    def _match(self, client: Any, data: Any, from_dataset: bool = False, hint: SizeHint | None = None) -> Examples:
        if self._preprocesses() and (data := text.preprocessed(self._model, client, data)) is None:
            return _NO_EXAMPLES
        return self._in_order(client, data, from_dataset, hint)

    def _in_order(self, client: Any, data: Any, from_dataset: bool = False, hint: SizeHint | None = None) -> Examples:
        """Matches data, and matches it again if adapted layers turn out to need its columns in another order."""
        matched = self._inputs.match(client, data, from_dataset, hint)
        if matched.size and not self._follows_moments:
            given = {place: names.keys_of(columns) for place, columns, _ in matched.matrices.values() if place}
            if self.follow_moments(matched.signature, given):
                matched = self._inputs.match(client, data, from_dataset, hint)
            self._follows_moments = True
        return matched

    def _preprocesses(self) -> bool:
        return self._may_preprocess and text.has_preprocessor(self._model)

    def _laid_out(self, client: Any, matched: Examples, training: bool | None) -> Examples:
        """Returns the examples with their lists padded or ragged. `training` is None for a prediction."""
        self._fix_columns(matched)
        if self._may_be_ragged and self._collation.pads_by_default:
            return self._lists.applied(matched, training, self._collation.pad_value is not None)
        return self._collation.padded(client, matched)

    def _fix_columns(self, matched: Examples) -> None:
        for place, columns, _ in matched.matrices.values() if matched.size else ():
            if place is None or (len(columns) == 1 and place.startswith(WEIGHT)):
                continue
            keys = names.keys_of(columns)
            if names.replace(self._inputs.fixed.get(place), keys):
                self.names = {**self.names, place: keys}

    def _fix_classes(self, client: Any, classes: tuple[str, ...]) -> None:
        fixed = self._inputs.fixed.get(names.CLASSES, ())
        if (common := datasets.with_classes(client, classes, fixed)) != fixed:
            self.names = {**self.names, names.CLASSES: common}

    def _read(self, client: Any, dataset: Any, training: bool) -> Iterator[Examples]:
        """Yields each batch of a dataset, matched to the model."""
        classes = datasets.class_names(client, dataset)
        for batch in datasets.batches(client, dataset):
            try:
                matched = self._match(
                    client, self._labelled(batch), from_dataset=True, hint=self._shared.possible_sizes
                )
            except DataError as error:
                if not datasets.may_be_unbatched(dataset):
                    raise
                raise DataError(f"{error} A tf.data.Dataset must be batched: call .batch(size) if it is not.") from None
            if classes and matched.labels():
                self._fix_classes(client, classes)
                classes = ()
            matched = self._laid_out(client, matched, training)
            self._shared.check(client, matched)
            yield matched

    def prediction_inputs(self, x: Any) -> Any:
        """Converts `x` from any form that a client's inputs may have to one that `model.predict` takes."""
        self._look_at_moments()
        if tf_values.is_dataset(x):
            keyed = self._labelled(x.element_spec) is not x.element_spec
            return x.map(lambda batch: (batch["x"],)) if keyed else x
        if datasets.yields_arrays(x) and not datasets.is_py_dataset(x):
            x = datasets.py_dataset_of(list(datasets.batches("x", x)), ())
        if self._preprocesses() and (
            datasets.is_py_dataset(x) or isinstance(x, Iterator)
        ):  # such a model takes neither
            batches = datasets.batches("x", x) if datasets.is_py_dataset(x) else x
            inputs = [self._prediction_arrays(examples.unpack("x", self._labelled(batch))[0]) for batch in batches]
            return tf_values.concatenated(inputs)
        if datasets.is_py_dataset(x):
            is_plain = (first := x[0]) is self._prediction_batch(first)
            if is_plain:  # Keras can then load it on its workers
                return x
            return datasets.py_dataset_of([self._prediction_batch(batch) for batch in datasets.batches("x", x)], ())
        if isinstance(x, Iterator):
            return (self._prediction_batch(batch) for batch in x)
        return self._prediction_arrays(x)

    def _prediction_batch(self, batch: Any) -> Any:
        """Converts a batch that has named columns, which Keras would take by position. Arrays stay as they are."""
        labelled = self._labelled(batch)
        x = keras.utils.unpack_x_y_sample_weight(labelled)[0]
        if isinstance(x, examples.NamedColumns) or any(map(examples.is_frame, trees.flatten(x))):
            return (self._prediction_arrays(x),)
        return labelled

    def _prediction_arrays(self, x: Any) -> Any:
        if examples.is_frame(x) and self._table is not None:
            given = {name: series if self._takes_series else grouping.array_of(series) for name, series in x.items()}
            x = examples.NamedColumns(given, self._table.client)
        try:
            if self._preprocesses() and (raw := text.raw_inputs(self._model, "x", x)) is not None:
                return raw  # the model's `predict` preprocesses it
            matched = self._laid_out("x", self._in_order("x", (x,)), None)
        except DataError as error:
            raise DataError(str(error).replace("Client 'x':", "In predict,")) from None
        if not matched.size:
            return x
        client_batches = Batcher(Batching(matched.size)).of_examples("x", matched, 0)
        packed = PackedBatches.pack([client_batches], matched.signature, matched.columns)
        batch = backends.active().make_batch(matched.signature, packed.arrays(0))
        return keras.utils.unpack_x_y_sample_weight(batch)[0]
