"""Finds out which names a function uses, without calling it. No other module decodes Python's instructions.

It needs only the public `dis` module, but the names of instructions can change with Python's version. The tests of
this module then fail.
"""

import dis
import functools
import types
from collections.abc import Iterator

_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")


def nested(code: types.CodeType) -> Iterator[types.CodeType]:
    """Yields the code, and then that of the functions, lambdas and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from nested(constant)


def names(code: types.CodeType) -> set[str]:
    """Returns the attributes and global variables that the code or its inner functions read or write."""
    return {name for part in nested(code) for name in part.co_names}


def strings(code: types.CodeType) -> set[str]:
    """Returns the string literals of the code and of its inner functions."""
    return {constant for part in nested(code) for constant in part.co_consts if isinstance(constant, str)}


@functools.lru_cache(maxsize=4096)
def operands(code: types.CodeType, *instructions: str) -> frozenset[str]:
    """Returns, as text, the arguments of these kinds of instruction in the code and in its inner functions."""
    steps = (step for part in nested(code) for step in dis.get_instructions(part))
    return frozenset(str(step.argval) for step in steps if step.opname in instructions)


@functools.lru_cache(maxsize=4096)
def global_paths(code: types.CodeType) -> tuple[tuple[str, ...], ...]:
    """Returns the reads of global variables in the code and in its inner functions. `a.b.c` is `("a", "b", "c")`."""
    return tuple(dict.fromkeys(path for part in nested(code) for path in _paths(part, "LOAD_GLOBAL")))


@functools.lru_cache(maxsize=4096)
def attributes_read(code: types.CodeType, variable: str) -> frozenset[str]:
    """Returns the attributes that the code takes directly of a local variable.

    It finds none if an inner function uses that variable too.
    """
    return frozenset(path[1] for path in _paths(code, "LOAD_FAST") if path[0] == variable and len(path) > 1)


def _paths(code: types.CodeType, load: str) -> list[tuple[str, ...]]:
    """Returns each variable that an instruction of the family `load` reads, with the attributes that follow it."""
    paths: list[list[str]] = []
    is_open = False
    for step in dis.get_instructions(code):
        if step.opname.startswith(load):  # from Python 3.13 on, one instruction can load two variables
            paths.append([step.argval[-1] if isinstance(step.argval, tuple) else step.argval])
            is_open = True
        elif step.opname in _ATTRIBUTE_LOADS and is_open:
            paths[-1].append(step.argval)
        elif step.opname != "EXTENDED_ARG":
            is_open = False
    return list(map(tuple, paths))
