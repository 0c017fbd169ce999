"""One traced function, run by several threads at once, each on variables of its own."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from keras_fed import _tf
from keras_fed.analysis import trace


class Function:
    """A function from a list of tensors to a list of tensors.

    Args:
        private: The variables that it writes to. No call touches them: each lane gets copies, which start unassigned.
    """

    def __init__(
        self,
        function: Callable[[list[tf.Tensor]], list[tf.Tensor]],
        specs: Sequence[tf.TensorSpec],
        private: Sequence[tf.Variable] = (),
    ) -> None:
        with trace.tracing():
            self.traced = tf.function(lambda *args: function(list(args)), autograph=False).get_concrete_function(*specs)
        self._inline = not any(map(_may_wait, _tf.nodes_of(self.traced)))
        self.private = {id(variable.handle): variable for variable in private}
        self._captures: dict[int, list[tf.Tensor]] = {}

    def __call__(self, arguments: list[Any], lane: int = 0) -> list[tf.Tensor]:
        if lane not in self._captures:
            self._captures[lane] = [
                _tf.empty_handle(self.private[id(tensor)]) if id(tensor) in self.private else tensor
                for tensor in self.traced.captured_inputs
            ]
        with trace.executor(self._inline):
            return _tf.call_with_captures(self.traced, arguments, self._captures[lane])


def _may_wait(node: Any) -> bool:
    """Whether an op waits for another thread of TensorFlow's pool.

    The single-threaded executor holds one of those threads per lane, so with such an op it can wait forever.
    """
    if node.op in ("While", "StatelessWhile") or ("_XlaMustCompile" in node.attr and node.attr["_XlaMustCompile"].b):
        return False
    return bool(_tf.functions_of(node)) or any(word in node.op for word in ("PyFunc", "Iterator", "Dataset", "Mutex"))


def repeat(
    start: Any, stop: Any, body: Callable[[tf.Tensor, list[Any]], list[Any]], state: Sequence[Any] = ()
) -> list[Any]:
    """`for i in range(start, stop): state = body(i, state)`, in a traced function."""
    loop = tf.while_loop(
        lambda i, _: i < stop,
        lambda i, state: (i + 1, body(i, state)),
        (tf.cast(start, tf.int64), list(state)),
        parallel_iterations=1,
    )
    return loop[1]


def collector(dtype: tf.DType, count: tf.Tensor, shape: Sequence[int | None]) -> tf.TensorArray:
    return tf.TensorArray(dtype, tf.cast(count, tf.int32), infer_shape=False, element_shape=shape)


def collect(collectors: Sequence[tf.TensorArray], i: tf.Tensor, values: Sequence[tf.Tensor]) -> list[tf.TensorArray]:
    position = tf.cast(i, tf.int32)
    return [array.write(position, value) for array, value in zip(collectors, values, strict=True)]
