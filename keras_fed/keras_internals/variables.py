"""Identifies and describes the variables of a Keras model."""

import contextlib
import contextvars
import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import keras
import numpy as np

from keras_fed.keras_internals.version import KERAS3, ON_TENSORFLOW
from keras_fed.plumbing.frameworks import loaded_tensorflow

if not KERAS3:
    from keras_fed.keras_internals import keras2

# On the TensorFlow backend, a model may also hold variables that Keras has not wrapped.
PLAIN_VARIABLES = (loaded_tensorflow().Variable,) if ON_TENSORFLOW else ()
_VARIABLES = (*PLAIN_VARIABLES, keras.Variable) if KERAS3 else PLAIN_VARIABLES
_SEED_STATES = "seed_generator_state", "StateVar"  # what a `SeedGenerator` and a `tf.random.Generator` name theirs

Initializer = Callable[..., Any]
# Takes a new variable, its shape, its type and its initializer. Returns the initializer to use.
Replace = Callable[[Any, tuple[int, ...], np.dtype, Initializer], Initializer]
_REPLACEMENTS = contextvars.ContextVar[tuple[Replace, ...]]("the scopes of replacing_initializers", default=())
_HOOK_LOCK = threading.Lock()


def tf_variable(variable: Any) -> Any:
    """Returns the `tf.Variable` that holds a variable's value on TensorFlow. Of mirrored copies, it is the first."""
    held = _held(variable)
    return getattr(held, "_primary", held)


def storage(variable: Any) -> Any:
    """Returns the object that holds a variable's value. Two variables are the same if their storage is."""
    return tf_variable(variable) if ON_TENSORFLOW else variable


def raw_value(variable: Any) -> Any:
    """Returns the framework's own object in a variable: a `tf.Variable`, a JAX array or a torch parameter."""
    return tf_variable(variable) if ON_TENSORFLOW else variable._value


def set_raw_value(variable: Any, value: Any) -> None:
    """Puts a JAX array or a torch parameter into a variable, which takes on its shape."""
    variable._value, variable._shape = value, tuple(value.shape)


def dtype_of(variable: Any) -> np.dtype:
    """Returns the type in which a variable is stored, whatever it is cast to when a layer reads it."""
    return np.dtype(tf_variable(variable).dtype.as_numpy_dtype if ON_TENSORFLOW else variable.dtype)


def mirrored_copies(variable: Any) -> tuple[Any, ...]:
    """Returns the variable's `tf.Variable` on each device of the strategy that it was made under."""
    held = _held(variable)
    return held.values if hasattr(held, "_primary") else (held,)


def _held(variable: Any) -> Any:
    return getattr(variable, "_value" if KERAS3 else "_variable", variable)


def is_variable(value: Any) -> bool:
    return isinstance(value, _VARIABLES)


def path(variable: Any) -> str:
    """Returns the variable's name with those of its layers, for messages. Two variables may have the same."""
    return getattr(variable, "path", None) or variable.name.removesuffix(":0")


def distinct(variables: Sequence[Any]) -> list[Any]:
    """Returns each variable once. It drops all other values, such as the vocabularies among Keras 2's weights."""
    first: dict[int, Any] = {}
    for variable in filter(is_variable, variables):
        first.setdefault(id(storage(variable)), variable)
    return list(first.values())


def set_trainable(weight: Any, trainable: bool) -> None:
    """Freezes or unfreezes one weight. It does nothing in Keras 2, where only layers can be frozen."""
    if KERAS3 and weight.trainable != trainable:
        weight.trainable = trainable


def is_seed_state(variable: Any) -> bool:
    """Returns whether the variable is the state of a random generator.

    A variable has no link to its generator, and a global generator or one in a closure cannot be reached from the
    model. So this goes by the name and the form that generators give their state.
    """
    held = storage(variable)
    return (
        held.name.rsplit("/")[-1].startswith(_SEED_STATES) and len(held.shape) == 1 and dtype_of(variable).kind in "iu"
    )


def stand_in(weight: Any, shape: tuple[int, ...]) -> Any:
    """Returns a variable of another shape, with the type and the name of `weight`, for an optimizer to train."""
    dtype = dtype_of(weight).name
    if not KERAS3:
        return keras2.zero_variable(shape, dtype, path(weight))
    variable = keras.Variable("zeros", shape=shape, dtype=dtype, name=weight.name)
    variable._path = weight.path
    return variable


@contextlib.contextmanager
def resizable(row_counts: Sequence[int]) -> Iterator[dict[int, int]]:
    """Returns a scope in which a new `tf.Variable` with one of these row counts can later hold any number of rows.

    Yields a mapping from the `id` of each such `tf.Variable` to the row count that it was made with.
    """
    tf = loaded_tensorflow()
    made: dict[int, int] = {}
    created = []

    def create(next_creator: Callable[..., Any], **kwargs: Any) -> Any:
        value = kwargs["initial_value"]
        value = tf.convert_to_tensor(value() if callable(value) else value, kwargs.get("dtype"))
        kwargs["initial_value"] = value
        if not value.shape.rank or value.shape[0] not in row_counts:
            return next_creator(**kwargs)
        variable = next_creator(**{**kwargs, "shape": tf.TensorShape([None, *value.shape[1:]])})
        made[id(variable)] = value.shape[0]
        created.append((variable, variable.shape))
        variable._shape = value.shape  # optimizers size their slots by it
        return variable

    with tf.variable_creator_scope(create):
        yield made
    for variable, shape in created:
        variable._shape = shape


@contextlib.contextmanager
def shaped_like(variables: Sequence[Any], values: Sequence[Any]) -> Iterator[None]:
    """Has Keras 3 variables declare the shapes of these values, so that a `StatelessScope` can give them those."""
    with contextlib.ExitStack() as stack:
        for variable, value in zip(variables, values, strict=True):
            if tuple(value.shape) != variable.shape:
                stack.enter_context(attributes(variable, _shape=tuple(value.shape)))
        yield


def copy_value(source: Any, target: Any) -> None:
    """Gives a variable the value of another, in memory of its own. A resizable one takes on the other's length."""
    if ON_TENSORFLOW:
        storage(target).assign(storage(source))
        return
    if target.shape != source.shape:
        set_raw_value(target, raw_value(keras.Variable("zeros", source.shape, source.dtype, trainable=False)))
    target.assign(keras.ops.copy(source))  # on JAX, the two would share an array that either may donate


@contextlib.contextmanager
def keeping_values(model: Any) -> Iterator[None]:
    """Surrounds `model.predict`, which on JAX takes the values out of the variables, and loses them if it fails."""
    if keras.backend.backend() != "jax":
        yield
        return
    held, model._jax_state = [(variable, raw_value(variable)) for variable in model.variables], None
    try:
        yield
    except BaseException:
        model.state_sync()  # which has values only once a batch has run
        model._jax_state, model._jax_state_synced = None, True
        for variable, value in held:
            if raw_value(variable) is None:
                set_raw_value(variable, value)
        raise


@contextlib.contextmanager
def replacing_initializers(replace: Replace) -> Iterator[None]:
    """Returns a scope in which `replace` chooses the initializer of each Keras 3 variable that this thread makes."""
    with _HOOK_LOCK:
        _hook_new_variables()
    token = _REPLACEMENTS.set((*_REPLACEMENTS.get(), replace))
    try:
        yield
    finally:
        _REPLACEMENTS.reset(token)


@functools.cache
def _hook_new_variables() -> None:
    """Wraps the constructor of variables, since Keras has no creator scope. Outside our scopes it changes nothing."""
    base: Any = next(cls for cls in keras.Variable.__mro__ if "__init__" in vars(cls))
    stock = base.__init__

    @functools.wraps(stock)
    def create(self: Any, initializer: Any, shape: Any = None, dtype: Any = None, *args: Any, **kwargs: Any) -> None:
        for replace in _REPLACEMENTS.get():
            initializer = keras.initializers.get(initializer) if isinstance(initializer, str) else initializer
            if callable(initializer) and shape is not None:
                held_type = np.dtype(keras.backend.standardize_dtype(dtype))
                initializer = replace(self, self._validate_shape(shape), held_type, initializer)
        stock(self, initializer, shape, dtype, *args, **kwargs)

    base.__init__ = create


def reseed_global_generator(seed: int) -> None:
    """Gives a seed of 62 bits to the generator that this thread's `keras.random` uses when it is given none."""
    from keras.src.random.seed_generator import global_seed_generator

    global_seed_generator().state.assign(np.array(divmod(seed, 2**31)))


@contextlib.contextmanager
def attributes(holder: Any, **values: Any) -> Iterator[None]:
    """Sets attributes until the block ends, bypassing Keras's tracking of layers and variables."""
    before = {name: vars(holder)[name] for name in values if name in vars(holder)}
    vars(holder).update(values)
    try:
        yield
    finally:
        for name in values.keys() - before.keys():
            del vars(holder)[name]
        vars(holder).update(before)


def watched_attributes(holder: Any) -> Iterable[Any]:
    """Returns a live view of the values of an object's attributes, without the array in a variable on JAX.

    Each write replaces that array, and whoever holds it makes the next write of some rows copy all of them.
    """
    names = getattr(holder, "__dict__", {})
    return _AllButValue(names) if keras.backend.backend() == "jax" and is_variable(holder) else names.values()


class _AllButValue:
    """The values of a variable's attributes but `_value`, as they are at each iteration."""

    def __init__(self, names: dict[str, Any]) -> None:
        self._names = names

    def __iter__(self) -> Iterator[Any]:
        return iter([value for name, value in self._names.items() if name != "_value"])
