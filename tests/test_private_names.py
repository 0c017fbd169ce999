"""The private names of other libraries that keras_fed uses: one case for each, which fails when a release drops it.

A case shows that the name is still there. What it does is tested with the feature that needs it.
"""

import ast
import functools
import importlib
import pathlib
import re

import keras
import numpy as np
import pytest
from keras import layers, optimizers

import keras_fed
from keras_fed.keras_internals import KERAS3
from tests.frameworks import BACKEND, tf

KERAS2, BOTH = not KERAS3, True
ON_TENSORFLOW, ON_JAX, ON_TORCH = (name == BACKEND for name in ("tensorflow", "jax", "torch"))
IS_LATEST = tuple(map(int, keras.__version__.split(".")[:2])) >= (3, 16)


def model():
    inputs = keras.Input((1,))
    made = keras.Model(inputs, layers.Dense(1)(inputs))
    made.compile("sgd", "mse", metrics=["mae"])
    return made


def sequential():
    return keras.Sequential([keras.Input((1,)), layers.Dense(1)])


def default_build():
    return layers.Layer().build


def symbolic_input():
    return keras.Input((1,))


def node():
    return model().layers[1]._inbound_nodes[0]


def weight():
    return model().weights[0]


def autocast_weight():
    (layer := layers.Dense(1, dtype="mixed_float16")).build((None, 1))
    return layer.kernel


def tf_variable():
    return tf.Variable(0.0)


def mirrored_variable():
    with tf.distribute.MirroredStrategy(["CPU:0"]).scope():
        return tf.Variable(0.0)


def lookup():
    return layers.StringLookup()


def text_vectorization():
    return layers.TextVectorization()


def feature_space():
    return keras.utils.FeatureSpace({"a": "float_normalized"})


def built(optimizer):
    optimizer.build([weight()])
    return optimizer


def adam():
    optimizer = optimizers.Adam(amsgrad=True, use_ema=True, weight_decay=0.1)
    optimizer.exclude_from_weight_decay([weight()], ["bias"])
    return built(optimizer)


def accumulating():
    return built(optimizers.SGD(gradient_accumulation_steps=2))


def scheduled():
    return optimizers.SGD(optimizers.schedules.CosineDecay(0.1, 2))


def ftrl():
    return built(optimizers.Ftrl())


def nadam():
    return built(optimizers.Nadam())


def loss_scaled():
    return keras.mixed_precision.LossScaleOptimizer(optimizers.SGD())


def multi_optimizer():
    return optimizers.MultiOptimizer(optimizers.OptimizerMap(optimizers.SGD()))


def model_checkpoint():
    return keras.callbacks.ModelCheckpoint("unused.keras")


def tensorboard():
    return keras.callbacks.TensorBoard  # an instance would open files for these


def started(callback):
    callback.set_model(model())
    callback.on_train_begin()
    return callback


def early_stopping():
    return started(keras.callbacks.EarlyStopping("loss"))


def reduce_on_plateau():
    return started(keras.callbacks.ReduceLROnPlateau("loss"))


def csv_logger():
    return keras.callbacks.CSVLogger("unused.csv")


def eager_tensor():
    return tf.constant(0)


def eager_context():
    context = importlib.import_module("tensorflow.python.eager.context").Context()
    context._set_global_seed(1)
    return context


def function():
    return tf.function(lambda x: x + 1, autograph=False).get_concrete_function(tf.TensorSpec(()))


def graph():
    return function().graph


def hash_table():
    return tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["a"], [1]), 0)


def mapped_dataset():
    return tf.data.Dataset.range(1).map(tf.identity)


specimen = functools.cache(lambda make: make())

# What makes the object, under which Keras it has the attributes, and their names.
ATTRIBUTES = [
    (model, BOTH, "_flatten_layers _compile_config.config _maybe_build"),
    (model, KERAS3, "_compile_loss _compile_metrics _loss_tracker _trainable_variables _non_trainable_variables"),
    (model, KERAS3, "_tracker.config _tracker.stored_ids"),
    (model, KERAS3 and ON_TENSORFLOW, "_distribute_strategy"),
    (model, KERAS3, "_compute_loss _get_regularization_losses"),
    (model, ON_JAX, "_jax_state_synced"),
    (model, ON_JAX or ON_TORCH, "_symbolic_build"),
    (model, ON_TORCH, "_modules _torch_params"),
    (model, KERAS2, "_trainable_weights _non_trainable_weights _is_compiled _is_graph_network _train_counter"),
    (model, KERAS2, "_autocast _thread_local _metrics_lock _tensor_usage_count _obj_reference_counts_dict"),
    (model, KERAS2, "_self_unconditional_checkpoint_dependencies _self_unconditional_dependency_names"),
    (model, KERAS2, "_distribution_strategy"),
    (sequential, KERAS3, "_functional"),
    (sequential, ON_TORCH, "_parameters"),
    (sequential, KERAS2, "_has_explicit_input_shape _build_graph_network_for_inferred_shape"),
    (default_build, BOTH, "_is_default"),
    (symbolic_input, KERAS3, "_keras_history.operation.optional"),
    (node, KERAS2, "_keras_inputs_ids_and_indices flat_input_ids flat_output_ids"),
    (weight, KERAS3, "_value _path _shape _validate_shape"),
    (autocast_weight, KERAS2, "_variable"),
    (lookup, ON_TENSORFLOW, "_has_input_vocabulary _frozen_vocab_size lookup_table"),
    (text_vectorization, ON_TENSORFLOW, "_lookup_layer _preprocess"),
    (feature_space, ON_TENSORFLOW, "_is_adapted _list_adaptable_preprocessors _check_if_built _cross_features"),
    (feature_space, KERAS3 and ON_TENSORFLOW, "_sublayers_built"),
    (adam, BOTH, "_learning_rate _iterations _variables _momentums _velocities _velocity_hats _var_key"),
    (adam, BOTH, "_model_variables_moving_average _exclude_from_weight_decay _use_weight_decay"),
    (adam, KERAS3, "_trainable_variables _get_variable_index _exclude_from_weight_decay_pattern _lock"),
    (adam, KERAS2, "_built _index_dict _exclude_from_weight_decay_names _distribution_strategy"),
    (accumulating, KERAS3, "_accumulated_gradients _backend_reset_gradient_accumulators"),
    (scheduled, KERAS2, "_current_learning_rate _compute_current_learning_rate"),
    (ftrl, BOTH, "_linears _accumulators"),
    (nadam, KERAS2, "_u_product_counter"),
    (loss_scaled, KERAS2, "_loss_scale.current_loss_scale"),
    (multi_optimizer, IS_LATEST, "_optimizer_map"),
    (model_checkpoint, BOTH, "_batches_seen_since_last_saving best"),
    (tensorboard, BOTH, "_train_writer _val_writer"),
    (early_stopping, BOTH, "best wait best_epoch best_weights stopped_epoch"),
    (reduce_on_plateau, BOTH, "best wait cooldown_counter"),
    (csv_logger, BOTH, "writer keys append_header sep append filename"),
    (tf_variable, BOTH, "_shape"),
    (mirrored_variable, BOTH, "_primary values"),
    (eager_tensor, BOTH, "_numpy"),
    (eager_context, ON_TENSORFLOW, "_seed _rng"),
    (function, BOTH, "_call_flat"),
    (graph, BOTH, "_add_function_recursive _create_op_internal _get_function watch_variable"),
    (graph, BOTH, "_distribution_strategy_stack _variable_creator_stack"),
    (hash_table, BOTH, "_default_value"),
    (mapped_dataset, BOTH, "_inputs _map_func.function.graph"),
]

# Under which Keras a private module has the members, and their names.
MEMBERS = [
    (BOTH, "keras.src.saving.serialization_lib", "ObjectSharingScope"),
    (KERAS3, "keras.src.models.functional", "Functional"),
    (KERAS3, "keras.src.ops.core", "Cast"),
    (KERAS3, "keras.src.ops.nn", "Relu"),
    (KERAS3, "keras.src.ops.numpy", "Add GetItem"),
    (KERAS3, "keras.src.random.seed_generator", "global_seed_generator"),
    (ON_TORCH, "keras.src.backend.torch.optimizers", "TorchOptimizer"),
    (ON_TORCH, "keras.src.backend.torch.optimizers.torch_sgd", "SGD"),
    (KERAS3, "keras.src.backend.common", "global_state"),
    (ON_TORCH, "torch.utils._python_dispatch", "_disable_current_modes"),
    (ON_JAX or ON_TORCH, "keras.src", "backend backend.compute_output_spec"),
    (ON_JAX or ON_TORCH, "keras.src.backend", "ops ops.numpy.take ops.nn.sparse_categorical_crossentropy"),
    (ON_JAX or ON_TORCH, "keras.src.backend.common", "tensor_attributes tensor_attributes.set_tensor_attr"),
    (KERAS3, "keras.src.ops.node", "Node"),
    (ON_TORCH, "torch.utils._python_dispatch", "TorchDispatchMode"),
    (ON_TORCH, "torch", "_C.DisableTorchFunctionSubclass Tensor._make_wrapper_subclass ops.aten.mm.default._schema"),
    (ON_TORCH, "torch", "ops.aten._unsafe_view ops.aten._reshape_alias ops.aten._to_copy ops.aten._index_put_impl_"),
    (KERAS3, "keras.src.utils.tracking", "TrackedList TrackedDict TrackedSet"),
    (KERAS3, "keras.src.utils.backend_utils", "DynamicBackend"),
    (KERAS3, "keras.src.models.model", "inject_functional_model_class"),
    (KERAS2, "keras.src.engine.training", "inject_functional_model_class"),
    (KERAS2, "keras.src.engine.node", "Node"),
    (KERAS2, "keras.src.engine.keras_tensor", "KerasTensor"),
    (KERAS2, "keras.src.mixed_precision.autocast_variable", "AutoCastVariable"),
    (KERAS2, "tensorflow.python.autograph.impl.api", "convert"),
    (ON_TENSORFLOW, "tensorflow", "__internal__.EagerTensor"),
    (ON_TENSORFLOW, "tensorflow.compiler.tf2xla.ops.gen_xla_ops", "xla_optimization_barrier"),
    (ON_TENSORFLOW, "tensorflow.python.distribute.distribute_lib", "_DefaultDistributionStrategy"),
    (ON_TENSORFLOW, "tensorflow.python.eager.context", "anonymous_name context eager_mode"),
    (ON_TENSORFLOW, "tensorflow.python.ops.control_flow_util_v2", "get_func_graph"),
    (ON_TENSORFLOW, "tensorflow.python.ops.parallel_for.control_flow_ops", "pfor"),
    (ON_TENSORFLOW, "tensorflow.python.ops.parallel_for.pfor", "PForConfig.reduce_concat"),
    (ON_TENSORFLOW, "tensorflow.python.saved_model.save_context", "in_save_context save_context"),
    (ON_TENSORFLOW, "tensorflow.python.trackable.data_structures", "_DictWrapper _TupleWrapper"),
]

# Attributes that keras_fed only skips or clears. Most exist in special states alone, so a case looks in Keras's source.
BOOKKEEPING = [
    (BOTH, "_auto_config _build_input_shape _inbound_nodes _outbound_nodes _nodes_by_depth _losses _num_labels"),
    (BOTH, "_saved_model_arg_spec _saved_model_inputs_spec"),
    (KERAS3, "_build_shapes_dict _call_signature _called _eval_epoch_iterator _loss_ids _losses_override _nodes"),
    (KERAS3, "_operations_by_depth _parent_path _trainable_variables_indices"),
    (IS_LATEST, "_weight_decay_by_var_key _jax_state"),
    (keras.__version__.startswith("3.7."), "_exclude_from_weight_decay_cache"),
    (KERAS2, "_allow_sum_over_batch_size _auto_get_config _call_result _call_spec _eval_data_handler"),
    (KERAS2, "_inbound_nodes_value _outbound_nodes_value _layer_call_argspecs _network_nodes"),
]

# Attributes of ops in a TensorFlow graph.
OP_ATTRIBUTES = "_class _output_shapes _read_only_resource_inputs _XlaMustCompile"

# Names that need a library which this test cannot count on, or a running process, with the tests that have them.
TESTED_ELSEWHERE = {
    "hub": "_lora_rank _lora_enabled_layers",
    "engines/ray": "_private _global_node _node_ip_address",
    "tff": "_executor_stack_fn _process",
    "backends/tensorflow": "_ZN10tensorflow26SetPerThreadMaxParallelismEi",
}

# These look private, but belong to keras_fed or are public in Python's named tuples.
NOT_PRIVATE = {"_Counter", "_keras_fed_shared", "_u_product_count", "_asdict", "_fields", "_make", "_replace"}


def attribute(holder, dotted):
    return functools.reduce(getattr, dotted.split("."), holder)


@pytest.mark.parametrize(
    ("make", "name"), [(make, name) for make, applies, names in ATTRIBUTES if applies for name in names.split()]
)
def test_an_object_has_the_attribute(make, name):
    attribute(specimen(make), name)


@pytest.mark.parametrize(
    ("module", "name"), [(module, name) for applies, module, names in MEMBERS if applies for name in names.split()]
)
def test_a_module_has_the_member(module, name):
    attribute(importlib.import_module(module), name)


@functools.cache
def attributes_in_keras():
    paths = (path for path in pathlib.Path(keras.__file__).parent.rglob("*.py") if not path.stem.endswith("_test"))
    return {name for path in paths for name in re.findall(rb'[."](_\w+)', path.read_bytes())}


@pytest.mark.parametrize("name", [name for applies, names in BOOKKEEPING if applies for name in names.split()])
def test_keras_keeps_the_attribute(name):
    assert name.encode() in attributes_in_keras()


@functools.cache
def attributes_of_ops():
    variable = tf.Variable(0.0)
    inner = tf.function(lambda: variable + 1, autograph=False, jit_compile=True)

    def outer():
        with tf.compat.v1.colocate_with(result := inner()):
            return result + 1

    nodes = tf.function(outer, autograph=False).get_concrete_function().graph.as_graph_def(add_shapes=True).node
    return {name for each in nodes for name in each.attr}


@pytest.mark.parametrize("name", OP_ATTRIBUTES.split())
def test_ops_have_the_attribute(name):
    assert name in attributes_of_ops()


@pytest.mark.parametrize("name", ["StateVar", *["seed_generator_state"] * KERAS3])
def test_a_random_generator_gives_its_state_the_name(name):
    state = (tf.random.Generator.from_seed(0) if name == "StateVar" else keras.random.SeedGenerator(0)).state
    assert state.name.startswith(name)
    assert keras_fed.keras_internals.is_seed_state(state)
    make = tf.Variable if ON_TENSORFLOW else keras.Variable
    assert not keras_fed.keras_internals.is_seed_state(make(np.zeros(2, "float32"), name=f"{name}iance"))


@pytest.mark.parametrize(
    ("name", "step"),
    [
        ("Batch", lambda dataset: dataset.batch(1)),
        ("PaddedBatch", lambda dataset: dataset.padded_batch(1)),
        ("Unbatch", lambda dataset: dataset.batch(1).unbatch()),
        ("FlatMap", lambda dataset: dataset.flat_map(tf.data.Dataset.from_tensors)),
    ],
)
def test_the_class_of_a_dataset_has_the_name(name, step):
    assert name in type(step(tf.data.Dataset.range(1))).__name__


def is_self(node):
    return isinstance(node, ast.Name) and node.id in ("self", "cls")


def defined_names(nodes):
    for node in nodes:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and is_self(node.value):
            yield node.attr


def used_names(nodes):
    """Yields attributes, keywords, strings and imports, which are all the ways to spell another library's name."""
    joined = (node for node in nodes if isinstance(node, ast.JoinedStr | ast.BinOp))
    fragments = {id(part) for node in joined for part in ast.iter_child_nodes(node)}
    for node in nodes:
        if isinstance(node, ast.Attribute) and not is_self(node.value):
            yield node.attr
        elif isinstance(node, ast.keyword) and node.arg:
            yield node.arg
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and id(node) not in fragments:
            yield node.value
        elif isinstance(node, ast.Import | ast.ImportFrom):
            yield from (".".join(filter(None, [getattr(node, "module", None), alias.name])) for alias in node.names)


def private_names_in(package):
    """Returns the private names of other libraries that a package uses, each with a file that does.

    Outside the `*internals` modules, a name that the package itself defines somewhere is taken to be its own.
    """
    files = {str(p.relative_to(package)): list(ast.walk(ast.parse(p.read_text()))) for p in package.rglob("*.py")}
    ours, found = {name for nodes in files.values() for name in defined_names(nodes)}, {}
    for path, nodes in files.items():
        for name in set(used_names(nodes)) - NOT_PRIVATE:
            is_attribute = re.fullmatch(r"_[A-Za-z]\w*[^\W_]|__internal__", name)
            is_module = re.fullmatch(
                r"(keras\.src|tensorflow\.(python|compiler|core)|(?!keras_fed|data_structures)\w+\._)[\w.]+", name
            )
            if is_module or (is_attribute and ("internals" in path or name not in ours)):
                found[name.rstrip(".")] = path
    return found


def test_the_tables_have_every_private_name_that_the_source_uses():
    rows = [row[-1] for row in (*ATTRIBUTES, *MEMBERS, *BOOKKEEPING)] + [OP_ATTRIBUTES, *TESTED_ELSEWHERE.values()]
    listed = {part for names in rows for part in re.split(r"[ .]", names)}
    listed |= {name for _, module, names in MEMBERS for name in (module, *(f"{module}.{n}" for n in names.split()))}
    used = private_names_in(pathlib.Path(keras_fed.__file__).parent)
    assert {name: path for name, path in used.items() if name not in listed} == {}
