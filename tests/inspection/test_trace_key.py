"""Any change to a model is seen, and using it is no change."""

import functools
import operator
import types

import keras
import numpy as np

import keras_fed as kf
from keras_fed import keras_internals
from keras_fed.inspection.trace_key import TraceKey
from tests.frameworks import BACKEND, only_on
from tests.models import compiled, id_clients, identity, keras3_only, pooled, sgd, towards

layers = keras.layers


SHIFT, tuning = 0.0, types.ModuleType("tuning")
tuning.slope = 1.0


def shifted(x):
    return x * tuning.slope + SHIFT


class Scale(layers.Layer):
    gain = 1.0

    def __init__(self):
        super().__init__()
        self.settings = types.SimpleNamespace(factors={"all": [1.0]}, mask=np.ones(1, "float32"))
        self.settings.itself = self.settings
        self.function = functools.partial(keras.activations.relu, threshold=0.1)
        self.last_input = None

    def call(self, x):
        self.last_input = x if keras_internals.is_symbolic(x) else None
        return shifted(self.function(x)) * self.gain * self.settings.factors["all"][0] * float(self.settings.mask[0])


def varied():
    """The parts of a model, by name."""
    offsets = [0.0]
    parts = types.SimpleNamespace(
        offsets=offsets,
        lookup=layers.IntegerLookup(vocabulary=[1, 2]) if BACKEND == "tensorflow" else layers.Identity(),
        bins=layers.Discretization([0.0, 1.0]),
        table=layers.Embedding(4, 2),
        normalization=layers.Normalization(),
        attention=layers.MultiHeadAttention(1, 2),
        dropout=layers.Dropout(0.5),
        scale=Scale(),
        dense=layers.Dense(2, "sigmoid", kernel_regularizer=keras.regularizers.L2(0.1)),
        loss=keras.losses.BinaryCrossentropy(),
        metric=keras.metrics.Precision(),
        optimizer=keras.optimizers.AdamW(),
    )
    parts.normalization.adapt(np.eye(2))
    x = keras.Input((1,))
    h = layers.Add()([parts.table(parts.lookup(x)), parts.table(parts.bins(x))])
    h = layers.Flatten()(parts.attention(h, h))
    h = layers.Lambda(lambda h: h + offsets[0], output_shape=(2,))(parts.scale(parts.dropout(parts.normalization(h))))
    metrics = ["accuracy", parts.metric, keras.metrics.F1Score(), keras.metrics.AUC(multi_label=True)]
    parts.model = compiled(keras.Model(x, parts.dense(h)), parts.optimizer, parts.loss, metrics=metrics)
    return parts


CHANGES = {
    "dropout rate": lambda p: setattr(p.dropout, "rate", 0.1),
    "activation": lambda p: setattr(p.dense, "activation", keras.activations.tanh),
    "private attribute": lambda p: setattr(p.attention, "_dropout", 0.3),
    "frozen": lambda p: setattr(p.table, "trainable", False),
    "regularizer's factor": lambda p: setattr(p.dense.kernel_regularizer, "l2", 0.5),
    "activity regularizer": lambda p: setattr(p.dense, "activity_regularizer", keras.regularizers.L1()),
    "bin boundaries": lambda p: setattr(p.bins, "bin_boundaries", [0.0, 2.0]),
    "statistics": lambda p: p.normalization.adapt(3 * np.eye(2)),
    "loss's attribute": lambda p: p.loss._fn_kwargs.update(label_smoothing=0.1),
    "metric's attribute": lambda p: setattr(p.metric, "thresholds", [0.9]),
    "optimizer's setting": lambda p: setattr(p.optimizer, "beta_1", 0.5),
    "exempt by name": lambda p: p.optimizer.exclude_from_weight_decay(var_names=["bias"]),
    "exempt by variable": lambda p: p.optimizer.exclude_from_weight_decay(var_list=[p.dense.kernel]),
    "nested setting": lambda p: p.scale.settings.factors["all"].__setitem__(0, 2.0),
    "array in place": lambda p: p.scale.settings.mask.fill(0),
    "partial": lambda p: p.scale.function.keywords.update(threshold=0.3),
    "closure": lambda p: p.offsets.insert(0, 1.0),
    "class attribute": lambda p: setattr(Scale, "gain", Scale.gain + 1),
    "global variable": lambda p: globals().update(SHIFT=SHIFT + 1),
    "another module's variable": lambda p: setattr(tuning, "slope", tuning.slope + 1),
}
if BACKEND == "tensorflow":
    CHANGES["vocabulary"] = lambda p: p.lookup.set_vocabulary([2, 1])


def test_each_change_gives_another_key():
    parts, unseen = varied(), []
    for name, change in CHANGES.items():
        before = TraceKey.of(parts.model)
        change(parts)
        unseen += [name] * (TraceKey.of(parts.model) == before)
    assert unseen == []


@keras3_only
def test_lora_gives_another_key():
    model = pooled()
    before = TraceKey.of(model)
    model.get_layer("table").enable_lora(2)
    assert TraceKey.of(model) != before


def test_a_global_variable_that_a_callback_changes_takes_effect_in_the_next_round(monkeypatch):
    def shift(value):
        monkeypatch.setitem(globals(), "SHIFT", value)

    shift(0.0)
    model = compiled(keras.Sequential([keras.Input((1,)), layers.Lambda(shifted), identity()]), sgd(0.0))
    anneal = keras.callbacks.LambdaCallback(on_epoch_end=lambda index, _: shift(index + 1.0))
    fed = kf.FederatedModel.from_keras(model, jit_compile=False)
    history = fed.fit([(np.zeros((1, 1)), np.zeros(1))], rounds=3, callbacks=[anneal], verbose=0).history
    assert history["loss"] == [0, 1, 4]


def test_using_a_model_leaves_its_key():
    parts, x, y = varied(), np.ones((2, 1), "float32"), np.eye(2, dtype="float32")
    model, before = parts.model, TraceKey.of(parts.model)
    model(x, training=True)
    kf.FederatedModel.from_keras(model).build([(x, y)])
    model.predict(x, verbose=0)
    model.test_on_batch(x, y)
    model.optimizer.learning_rate = 0.5  # which no trace holds by value
    assert TraceKey.of(model) == before


def test_a_round_leaves_the_key_current():
    model = pooled(layers.BatchNormalization(), layers.Dropout(0.5))
    fed = kf.FederatedModel.from_keras(model, jit_compile=False)
    keys, current = [], []
    watch = keras.callbacks.LambdaCallback(
        on_epoch_begin=lambda *_: keys.append(TraceKey.of(model)),
        on_epoch_end=lambda *_: current.append(keys[-1].is_current()),
    )
    fed.fit(id_clients([3]), rounds=2, callbacks=[watch], verbose=0)
    assert current[-1]


@only_on("torch")
def test_a_setting_inside_a_wrapped_module_counts_and_its_mode_does_not():
    import torch

    module = torch.nn.Sequential(torch.nn.Dropout(0.5))
    model = pooled(layers.TorchModuleWrapper(module))
    before = TraceKey.of(model)
    model.train(not model.training)
    assert TraceKey.of(model) == before
    for change in lambda: setattr(module[0], "p", 0.1), lambda: module.append(torch.nn.ReLU()):
        before = TraceKey.of(model)
        change()
        assert not before.is_current() and TraceKey.of(model) != before


def test_a_long_list_is_not_read_but_counts_when_it_grows():
    class Watched:
        @property
        def __dict__(self):
            raise AssertionError("an entry was read")

    model, words = identity(), [Watched()] * 100_000
    vars(model)["words"] = words
    before = TraceKey.of(model)
    assert TraceKey.of(model) == before
    words.append(words[0])
    assert TraceKey.of(model) != before


def test_evaluate_sees_a_changed_layer_and_forgetting_makes_keras_see_it():
    model, (x, y) = identity(), towards(3)
    fed = kf.FederatedModel.from_keras(model)

    def results():
        return fed.evaluate([(x, y)], verbose=0)["loss"], model.test_on_batch(x, y), model.predict_on_batch(x).item()

    assert results() == (4, 4, 1)
    model.layers[-1].activation = operator.neg
    keras_internals.forget_traces(model)
    assert results() == (16, 16, -1)
