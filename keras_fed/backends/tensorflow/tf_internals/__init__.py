"""Every use of a private name of TensorFlow. Each is here because the public way is missing or slower."""

from keras_fed.backends.tensorflow.tf_internals.fused_steps import fuse_steps
from keras_fed.backends.tensorflow.tf_internals.graphs import (
    call_with_captures,
    copy_op,
    eager_seed,
    eagerly,
    function_body,
    functions_of,
    is_xla_call,
    nodes_of,
    op_types_inside,
    read_only_inputs,
    unfused,
    vectorized,
)
from keras_fed.backends.tensorflow.tf_internals.resources import default_of
from keras_fed.backends.tensorflow.tf_internals.strategies import on_first_replicas, outside_strategy, strategy
from keras_fed.backends.tensorflow.tf_internals.tensors import assign, empty_handle, read, tensor, view
from keras_fed.backends.tensorflow.tf_internals.threads import LIMIT_OP, NO_LIMIT, with_thread_limit
from keras_fed.keras_internals.variables import tf_variable
