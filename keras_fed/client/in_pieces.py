"""Runs clients a piece of their work at a time, so that memory does not grow with their epochs or steps.

It goes through a client's pieces twice: to find all the rows that they read, and then to train on those rows.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from keras_fed.backends.common.row_finder import TableReads
from keras_fed.backends.common.sparsity import Table
from keras_fed.backends.contract import CompactTable, Loop, LoopResults, PackedPiece, Program
from keras_fed.core.update import Key
from keras_fed.data.batches.client_batches import ClientBatches
from keras_fed.data.batches.packed_batches import PackedBatches
from keras_fed.data.columns import PackedTensor, starts_of

_NO_ROWS = np.zeros(0, np.int64)


class InPieces:
    """Finds rows and runs steps for the clients whose batches cannot all go into one call."""

    def __init__(self, program: Program) -> None:
        self._program, self._finder = program, program.finder
        self._sized = program.loop if program.loop.one_size else None

    def suits(self, group: Sequence[ClientBatches]) -> bool:
        return self._sized is not None or any(client_batches.is_long for client_batches in group)

    def find(self, group: Sequence[ClientBatches], mark_padding: bool, replica: int) -> dict[Table, TableReads]:
        """Returns the rows that the clients read in all their pieces, without the positions of the ids."""
        tables = self._finder.tables if self._finder else []
        rows = {table: [_NO_ROWS] * len(group) for table in tables}
        real = {table: [_NO_ROWS] * len(group) for table in tables}
        for i, client_batches in enumerate(group if self._finder and self._finder.has_ids else ()):
            for batches, _, _, finder in self._packed(self._program.loop, client_batches):
                for table, reads in zip(tables, finder.find(batches, mark_padding, replica).values(), strict=True):
                    rows[table][i] = np.union1d(rows[table][i], reads.rows)
                    real[table][i] = np.union1d(
                        real[table][i], reads.rows if reads.real is None else reads.rows[reads.real]
                    )
        found = {}
        for table in tables:
            is_real = np.concatenate([*map(np.isin, rows[table], real[table])])
            starts = starts_of([*map(len, rows[table])])
            found[table] = TableReads(np.concatenate(rows[table]), starts, [], None if is_real.all() else is_real)
        return found

    def run(
        self,
        loop: Loop,
        group: Sequence[ClientBatches],
        reads: Mapping[Table, TableReads],
        tables: Mapping[Table, CompactTable],
        states: Mapping[Key, np.ndarray],
        replica: int,
    ) -> LoopResults:
        """Runs the clients one after the other, on the rows that `find` gave."""
        each = []
        for i, client_batches in enumerate(group):
            own = {
                table: dataclasses.replace(
                    compact.of_client(i, 0, 0), rows=reads[table].rows[slice(*reads[table].starts[i : i + 2])]
                )
                for table, compact in tables.items()
            }
            pieces = functools.partial(self._with_rows, loop, client_batches, own, replica)
            own_states = {key: values[i : i + 1] for key, values in states.items()}
            each.append(loop.run_pieces(client_batches.seed, pieces, own_states, replica))
        return LoopResults.join(each)

    def _packed(self, loop: Loop, client_batches: ClientBatches) -> Iterator[tuple[PackedBatches, bool, Any, Any]]:
        """Yields each piece's batches, whether it continues an epoch, and the loop and the finder that take it."""
        finder = self._finder
        for piece in client_batches.pieces(one_size=self._sized is not None):
            if self._sized is not None:
                loop, finder = self._sized.of_size(piece.batches.sizes[0])
            batches = PackedBatches.pack([piece.batches], self._program.plan.signature, loop.columns)
            yield dataclasses.replace(batches, first_step=piece.first_step), piece.continues, loop, finder

    def _with_rows(
        self, loop: Loop, client_batches: ClientBatches, tables: Mapping[Table, CompactTable], replica: int
    ) -> Iterator[PackedPiece]:
        """Yields each piece with its ids renumbered as positions among all the rows that the client reads."""
        for batches, continues, taker, finder in self._packed(loop, client_batches):
            placed = {}
            if tables and self._finder is not None:
                # The plan for each size of batch has `Table` objects of its own, in the same order.
                for table, (own, reads) in zip(
                    self._finder.tables, finder.find(batches, False, replica).items(), strict=True
                ):
                    if table in tables:
                        places = np.searchsorted(tables[table].rows, reads.rows)
                        local = [
                            PackedTensor(places[ids.values].astype(ids.values.dtype), ids.shapes) for ids in reads.local
                        ]
                        placed[own] = dataclasses.replace(tables[table], local=local)
            yield PackedPiece(batches, placed, continues, taker)
