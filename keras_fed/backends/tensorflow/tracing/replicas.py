"""One traced function, run by several threads at once, each on variables of its own."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from keras_fed import keras_internals
from keras_fed.backends.tensorflow import accelerators, tf_internals
from keras_fed.backends.tensorflow.tracing import trace


class ReplicatedFunction:
    """A traced function from a list of tensors to a list of tensors. Each caller's thread is a numbered *replica*.

    Args:
        private: The variables that it writes to. Each replica gets copies in their place, which start unassigned.
        devices: The devices that replicas are dealt to, in turn. By default TensorFlow chooses.
        shared: Variables that it may read. Of a mirrored one, a replica reads the copy on its device. Of
            one that is on another of the `devices`, it reads a copy that is made for each call.
        limits_threads: Whether a call can keep its ops to `one_thread`. While every core runs a replica, an op that
            spreads over several threads only waits for them, and a step can take three times as long.
        handles: The copies of the private variables, by replica and position. Functions that are given the same dict
            work on the same copies.
    """

    def __init__(
        self,
        function: Callable[[list[tf.Tensor]], list[tf.Tensor]],
        specs: Sequence[tf.TensorSpec],
        private: Sequence[tf.Variable] = (),
        devices: Sequence[str] = (),
        shared: Sequence[Any] = (),
        limits_threads: bool = False,
        handles: dict[tuple[int, int], tf.Tensor] | None = None,
    ) -> None:
        def run(*args: tf.Tensor) -> list[tf.Tensor]:
            if limits_threads:
                return tf_internals.with_thread_limit(args[-1], lambda: function(list(args[:-1])))
            return function(list(args))

        self._limits_threads, limit = limits_threads, [tf.TensorSpec((), tf.int32)] * limits_threads
        with trace.tracing():
            self.traced = tf.function(run, autograph=False).get_concrete_function(*specs, *limit)
        self._devices = devices
        self._replicas = {
            id(copies[0].handle): copies
            for copies in map(keras_internals.mirrored_copies, shared)
            if len(copies) == len(devices)
        }
        held = [copies[0] for copies in map(keras_internals.mirrored_copies, shared) if len(copies) == 1]
        used = set(map(accelerators.short, devices))
        self._single = {id(v.handle): v for v in held if used and accelerators.short(v.device) in used}
        self._lent: dict[int, list[tuple[tf.Tensor, tf.Variable]]] = {}  # by replica: its copies, and of what
        self._inline = not devices and not any(map(_may_wait, tf_internals.nodes_of(self.traced)))
        self.private = {id(variable.handle): variable for variable in private}
        self._positions, self._handles = (
            {key: i for i, key in enumerate(self.private)},
            {} if handles is None else handles,
        )
        self._captures: dict[int, list[tf.Tensor]] = {}

    def __call__(self, arguments: list[Any], replica: int = 0, one_thread: bool = False) -> list[tf.Tensor]:
        if self._limits_threads:
            arguments = [*arguments, tf.constant(1 if one_thread and self._inline else tf_internals.NO_LIMIT)]
        with tf.device(self._devices[replica % len(self._devices)]) if self._devices else contextlib.nullcontext():
            if replica not in self._captures:
                self._captures[replica] = [self._capture(tensor, replica) for tensor in self.traced.captured_inputs]
            for handle, variable in self._lent.get(replica, ()):
                tf.raw_ops.AssignVariableOp(resource=handle, value=tf_internals.read(variable))
            with trace.executor(self._inline):
                return tf_internals.call_with_captures(self.traced, arguments, self._captures[replica])

    def _capture(self, tensor: tf.Tensor, replica: int) -> tf.Tensor:
        if id(tensor) in self.private:
            key = replica, self._positions[id(tensor)]
            if key not in self._handles:
                self._handles[key] = tf_internals.empty_handle(self.private[id(tensor)])
            return self._handles[key]
        if (variable := self._single.get(id(tensor))) is not None:
            device = self._devices[replica % len(self._devices)]
            if accelerators.short(variable.device) != accelerators.short(device):
                handle = tf_internals.empty_handle(variable)
                self._lent.setdefault(replica, []).append((handle, variable))
                return handle
        replicas = self._replicas.get(id(tensor))
        return tensor if replicas is None else replicas[replica % len(replicas)].handle


def _may_wait(node: Any) -> bool:
    """Returns whether an op waits for another thread of TensorFlow's pool.

    The single-threaded executor holds one of those threads per replica, so with such an op it can wait forever.
    """
    if node.op in ("While", "StatelessWhile") or tf_internals.is_xla_call(node) or tf_internals.LIMIT_OP in node.name:
        return False
    return bool(tf_internals.functions_of(node)) or any(
        word in node.op for word in ("PyFunc", "Iterator", "Dataset", "Mutex")
    )


def repeat(
    start: Any, stop: Any, body: Callable[[tf.Tensor, list[Any]], list[Any]], state: Sequence[Any] = ()
) -> list[Any]:
    """Writes `for i in range(start, stop): state = body(i, state)` into a traced function."""
    loop = tf.while_loop(
        lambda i, _: i < stop,
        lambda i, state: (i + 1, body(i, state)),
        (tf.cast(start, tf.int64), list(state)),
        parallel_iterations=1,
    )
    return loop[1]


def when(condition: tf.Tensor, body: Callable[[], None]) -> None:
    """Writes `if condition: body()` as a loop, since the single-threaded executor can wait forever on a branch."""

    def once(_: tf.Tensor, state: list[Any]) -> list[Any]:
        body()
        return state

    repeat(0, tf.cast(condition, tf.int64), once)


def collector(dtype: tf.DType, count: tf.Tensor, shape: Sequence[int | None]) -> tf.TensorArray:
    """Returns an array for one result from each of `count` passes of a loop. `collect` writes to it."""
    return tf.TensorArray(dtype, tf.cast(count, tf.int32), infer_shape=False, element_shape=shape)


def collect(collectors: Sequence[tf.TensorArray], i: tf.Tensor, values: Sequence[tf.Tensor]) -> list[tf.TensorArray]:
    position = tf.cast(i, tf.int32)
    return [array.write(position, value) for array, value in zip(collectors, values, strict=True)]
