"""Reads CSV and Parquet files into each client's data."""

import functools
import pathlib
import uuid
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from keras_fed.data import grouping, names
from keras_fed.data.files import partitions, sheets, text, values
from keras_fed.data.files.options import Format
from keras_fed.data.files.sheets import ColumnRequest, Sheet, SheetStack
from keras_fed.data.names import folded
from keras_fed.errors import ArgumentError, DataError, suggestion


def read_csv(path: Any, request: ColumnRequest, format: Format) -> dict[Any, Any]:
    roles = request.roles
    files = [text.TextFile(file, request, format) for file in sheets.find(path, (".csv", ".tsv"))]
    stack = SheetStack([file.sheet() for file in files])
    if isinstance(format.na_values, Mapping):
        for name in format.na_values.keys() - set(stack.names):
            raise ArgumentError(
                f"`na_values` names the column {name!r}, but those that are read are {stack.names[:30]}."
                f"{suggestion(name, stack.names)}"
            )

    def strings(name: str) -> values.Strings:
        chunks = [chunk for piece in stack.pieces(name) for chunk in piece.chunks]
        column = pa.chunked_array(chunks, pa.large_string())
        return values.Strings(
            pc.utf8_trim_whitespace(column) if name == roles.client else column,
            lambda row, problem: stack.error(row, name, problem),
            format.na_values_of(name),
        )

    columns = {name: strings(name) for name in stack.names}
    dtypes = {name: request.dtype(name) for name in columns}
    if roles.client is not None and dtypes[roles.client] is None:
        dtypes[roles.client] = np.dtype(object)
    for name, role in roles.required().items():
        if (row := columns[name].first_row(columns[name].missing(dtypes[name]))) is not None:
            raise stack.missing(row, name, role)
    numeric = (column for name, column in columns.items() if dtypes[name] != np.dtype(object) or dtypes[name] is None)
    mark = format.decimal or values.decimal_mark(numeric, files[0].delimiter)
    arrays = {name: column.convert(dtypes[name], mark) for name, column in columns.items()}
    inferred = (name for name in columns if dtypes[name] is None and arrays[name].dtype.kind in "iuf")
    spellings = {name: spelt for name in inferred if (spelt := columns[name].spellings()) is not None}
    if roles.client is None:
        return grouping.group(arrays, *stack.clients_by_file(), roles, spellings)
    ids = columns[roles.client]
    return grouping.group(arrays, ids.codes, ids.values.to_pylist(), roles, spellings)


def read_parquet(path: Any, request: ColumnRequest) -> dict[Any, Any]:
    roles = request.roles
    files = sheets.find(path, (".parquet", ".pq"), partitioned=True)
    root = pathlib.Path(path).expanduser()
    in_partitions = root.is_dir() and files[0].parent != root
    folders = partitions.values_of(files, root if in_partitions else None)
    if in_partitions and roles.client is None:
        raise ArgumentError(
            f"{root} is partitioned by {list(folders[0])}, so the names of its files are not those of clients. Name "
            f"the column of client ids, as in client={next(iter(folders[0]))!r}."
        )
    if not in_partitions:  # the folders on the way to a file are columns only where the user asks for them
        wanted = set(map(folded, request.names()))
        folders = [{name: value for name, value in found.items() if folded(name) in wanted} for found in folders]
    stack = SheetStack([_parquet_sheet(file, request, found) for file, found in zip(files, folders, strict=True)])
    columns = {name: _joined(stack, name) for name in stack.names}
    for name, role in roles.required().items():
        for row in np.flatnonzero(columns[name].is_null(nan_is_null=True).to_numpy(zero_copy_only=False))[:1]:
            raise stack.missing(int(row), name, role)
    arrays = {
        name: _array(column, request.dtype(name), functools.partial(stack.error, name=name))
        for name, column in columns.items()
    }
    if roles.client is None:
        return grouping.group(arrays, *stack.clients_by_file(), roles)
    ids = columns[roles.client].dictionary_encode()
    return grouping.group(arrays, ids.indices.to_numpy(), ids.dictionary.to_pylist(), roles)


def _parquet_sheet(path: Any, request: ColumnRequest, of_folders: Mapping[str, pa.Scalar]) -> Sheet:
    """Reads the wanted columns of a file. Those that its folders stand for are added, unless the file has them."""
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            stored, rows = file.schema_arrow.names, file.metadata.num_rows
            taken = set(map(folded, stored))
            added = {name: pa.repeat(value, rows) for name, value in of_folders.items() if folded(name) not in taken}
            every = [*stored, *added]
            header = ["" if name.startswith("__index_level_") else name for name in every]  # pandas's row numbers
            positions = request.positions(header, str(path))
            table = file.read([stored[at] for at in positions.values() if at < len(stored)], use_pandas_metadata=False)
    except (pa.ArrowException, OSError) as error:
        raise DataError(f"{path} cannot be read as Parquet ({str(error)[:200]}). For text, use from_csv.") from None
    columns = dict(zip(table.column_names, table.columns, strict=True)) | added
    chosen = pa.table({name: columns[every[at]] for name, at in positions.items()})
    return Sheet(path, chosen, lambda row: f"row {row + 1}")


def _joined(stack: SheetStack, name: str) -> pa.Array:
    pieces = [p.cast(p.type.value_type) if pa.types.is_dictionary(p.type) else p for p in stack.pieces(name)]
    try:
        joined = pa.concat_tables([pa.table({name: piece}) for piece in pieces], promote_options="permissive")
    except pa.ArrowException:
        types = {str(piece.type): sheet.path for piece, sheet in zip(pieces, stack.sheets, strict=True)}
        found = " and ".join(f"{kind} in {path}" for kind, path in types.items())
        raise DataError(f"Column {name!r} is {found}. Give it the same type in all files.") from None
    column = joined[name].combine_chunks()
    return _uuids_as_text(column) if getattr(column.type, "extension_name", None) == "arrow.uuid" else column


def _uuids_as_text(column: pa.Array) -> pa.Array:
    encoded = column.storage.dictionary_encode()
    texts = [str(uuid.UUID(bytes=value)) for value in encoded.dictionary.to_pylist()]
    return pa.array(texts, pa.large_string()).take(encoded.indices)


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
        return np.array(names.in_one_form(encoded.dictionary.to_pylist()), object)[encoded.indices.to_numpy()]
    has_gaps = pa.types.is_null(column.type) or (pa.types.is_boolean(column.type) and column.null_count)
    if has_gaps or pa.types.is_decimal(column.type):
        column = column.cast(pa.float64())
    if pa.types.is_time64(column.type):  # Python's times of day have no nanoseconds
        column = column.cast(pa.time64("us"), safe=False)
    if column.null_count and pa.types.is_integer(column.type) and (pc.max(pc.abs(column)).as_py() or 0) >= 2**53:
        row = pc.index(column.is_null(), True).as_py()
        raise error(row, problem="a value is missing among whole numbers that would lose digits as floats. Fill it in.")
    return column.to_numpy(zero_copy_only=False)


def _first_that_fails(column: pa.Array, kind: pa.DataType) -> int:
    """Finds by bisection the first row that cannot be cast."""
    start, end = 0, len(column)
    while end - start > 1:
        middle = (start + end) // 2
        try:
            column[start:middle].cast(kind)
            start = middle
        except pa.ArrowException:
            end = middle
    return start
