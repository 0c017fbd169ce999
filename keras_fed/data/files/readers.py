"""Files in, clients' data out."""

import functools
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from keras_fed.data import grouping
from keras_fed.data.files import sheets, text, values
from keras_fed.data.files.sheets import Pile, Request, Sheet
from keras_fed.errors import ArgumentError, DataError


def read_csv(
    path: Any, request: Request, delimiter: str | None, decimal: str | None, encoding: str | None
) -> dict[Any, Any]:
    if decimal not in (None, ".", ",") or not (
        delimiter is None or (isinstance(delimiter, str) and len(delimiter) == 1)
    ):
        raise ArgumentError(
            f'`decimal` must be "." or ",", and `delimiter` one character. Received: {decimal!r} and {delimiter!r}.'
        )
    roles = request.roles
    read = [text.read(file, request, delimiter, encoding) for file in sheets.find(path, (".csv", ".tsv"), roles)]
    pile = Pile([sheet for sheet, _ in read])

    def strings(name: str) -> values.Strings:
        chunks = [chunk for piece in pile.pieces(name) for chunk in piece.chunks]
        return values.Strings(
            pa.chunked_array(chunks, pa.large_string()), lambda row, problem: pile.error(row, name, problem)
        )

    columns = {name: strings(name) for name in pile.names}
    dtypes = {name: request.dtype(name) for name in columns}
    if roles.client is not None and dtypes[roles.client] is None:
        dtypes[roles.client] = np.dtype(object)
    for name, role in roles.required().items():
        if (row := columns[name].first_row(columns[name].missing(dtypes[name]))) is not None:
            raise pile.missing(row, name, role)
    numeric = (column for name, column in columns.items() if dtypes[name] != np.dtype(object) or dtypes[name] is None)
    mark = decimal or values.decimal_mark(numeric, read[0][1])
    arrays = {name: column.convert(dtypes[name], mark) for name, column in columns.items()}
    if roles.client is None:
        return grouping.group(arrays, *pile.clients_by_file(), roles)
    codes, ids = columns[roles.client].codes, columns[roles.client].values.to_pylist()
    if ids[codes[-1]].lower() in ("total", "totals", "grand total") and np.count_nonzero(codes == codes[-1]) == 1:
        raise pile.error(
            len(codes) - 1,
            roles.client,
            f"the last row looks like a total, not like client {ids[codes[-1]]!r}. Delete it, or move it up.",
        )
    return grouping.group(arrays, codes, ids, roles)


def read_parquet(path: Any, request: Request) -> dict[Any, Any]:
    roles = request.roles
    pile = Pile([_parquet_sheet(file, request) for file in sheets.find(path, (".parquet", ".pq"), roles)])
    columns = {name: _joined(pile, name) for name in pile.names}
    for name, role in roles.required().items():
        for row in np.flatnonzero(columns[name].is_null(nan_is_null=True).to_numpy(zero_copy_only=False))[:1]:
            raise pile.missing(int(row), name, role)
    arrays = {
        name: _array(column, request.dtype(name), functools.partial(pile.error, name=name))
        for name, column in columns.items()
    }
    if roles.client is None:
        return grouping.group(arrays, *pile.clients_by_file(), roles)
    ids = columns[roles.client].dictionary_encode()
    return grouping.group(arrays, ids.indices.to_numpy(), ids.dictionary.to_pylist(), roles)


def _parquet_sheet(path: Any, request: Request) -> Sheet:
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            stored = file.schema_arrow.names
            header = ["" if name.startswith("__index_level_") else name for name in stored]  # pandas's row numbers
            positions = request.positions(header, str(path))
            table = file.read([stored[at] for at in positions.values()], use_pandas_metadata=False)
    except (pa.ArrowException, OSError) as error:
        raise DataError(f"{path} cannot be read as Parquet ({str(error)[:200]}). For text, use from_csv.") from None
    return Sheet(
        path, pa.table({name: table[stored[at]] for name, at in positions.items()}), lambda row: f"row {row + 1}"
    )


def _joined(pile: Pile, name: str) -> pa.Array:
    pieces = [p.cast(p.type.value_type) if pa.types.is_dictionary(p.type) else p for p in pile.pieces(name)]
    try:
        joined = pa.concat_tables([pa.table({name: piece}) for piece in pieces], promote_options="permissive")
    except pa.ArrowException:
        types = {str(piece.type): sheet.path for piece, sheet in zip(pieces, pile.sheets, strict=True)}
        found = " and ".join(f"{kind} in {path}" for kind, path in types.items())
        raise DataError(f"Column {name!r} is {found}. Give it the same type in all files.") from None
    return joined[name].combine_chunks()


def _array(column: pa.Array, dtype: np.dtype | None, error: Any) -> np.ndarray:
    if dtype is not None:
        kind = pa.large_string() if dtype.kind == "O" else pa.from_numpy_dtype(dtype)
        try:
            column = column.cast(kind, safe=dtype.kind != "f")
        except pa.ArrowException:
            row = _first_that_fails(column, kind)
            raise error(
                row,
                problem=f"{column[row].as_py()!r:.80} does not fit {kind}. Correct it, or choose another type.",
            ) from None
    if pa.types.is_string(column.type) or pa.types.is_large_string(column.type):
        encoded = column.fill_null("").dictionary_encode()
        return encoded.dictionary.to_numpy(zero_copy_only=False)[encoded.indices.to_numpy()]
    if pa.types.is_decimal(column.type):
        column = column.cast(pa.float64())
    if column.null_count and pa.types.is_integer(column.type) and (pc.max(pc.abs(column)).as_py() or 0) >= 2**53:
        row = pc.index(column.is_null(), True).as_py()
        raise error(row, problem="a value is missing among whole numbers that would lose digits as floats. Fill it in.")
    return column.to_numpy(zero_copy_only=False)


def _first_that_fails(column: pa.Array, kind: pa.DataType) -> int:
    start, end = 0, len(column)
    while end - start > 1:
        middle = (start + end) // 2
        try:
            column[start:middle].cast(kind)
            start = middle
        except pa.ArrowException:
            end = middle
    return start
