"""Steps on compact tables give the weights of plain Keras, or an error, whatever their Python code does."""

import keras
import numpy as np
import pytest
import torch
from keras import layers, ops

import keras_fed as kf
from keras_fed.backends.torch.loops.replay import Replay
from keras_fed.errors import DataError, ModelError
from tests import models, reference, zoo
from tests.models import QUIET, sgd
from tests.tiers import quick

LARGE = 70_000  # rows of a table that stays sparse although the step branches


class Table(layers.Layer):
    def __init__(self, read, shape=(30, 4), **settings):
        super().__init__()
        self.read = read
        self.table = self.add_weight(name="table", shape=shape, initializer="uniform", **settings)

    def call(self, ids):
        return self.read(self.table.value, ids).reshape(*ids.shape, -1)

    def compute_output_spec(self, ids):
        return keras.KerasTensor((*ids.shape, int(np.prod(self.table.shape[1:]))))


def take(table, ids):
    return ops.take(table, ids, axis=0)


def fit(model, clients=None, **options):
    fed = kf.FederatedModel.from_keras(model, **options)
    fed.fit(clients or models.id_clients(), rounds=2, batch_size=4, **QUIET)
    return fed


READS = {
    "indexing": (lambda w, i: w[i], (30, 4)),
    "indexing from the end": (lambda w, i: w[i - 3, :], (30, 4)),
    "take of numbers": (take, (30,)),
    "take of matrices": (take, (30, 2, 2)),
    "twice": (lambda w, i: w[i] * take(w, i + 2), (30, 4)),
    "the true shape": (lambda w, i: take(w, len(w) - 1 - i) * w.shape[0] / w.numel(), (30, 4)),
    "a padding row": (lambda w, i: torch.nn.functional.embedding(i, w, padding_idx=5), (30, 4)),
    "a function of each row": (lambda w, i: take(torch.exp((w * 2).mul_(0.5)), i), (30, 4)),
    "rows of unit length": (lambda w, i: take(w / w.square().sum(1, keepdim=True).sqrt(), i), (30, 4)),
}


@pytest.mark.parametrize("name", quick(READS, "indexing from the end", "the true shape"))
def test_ways_to_read_rows_stay_sparse(name):
    read, shape = READS[name]
    plan = models.equals_keras(models.pooled(table=Table(read, shape)), models.id_clients(), lambda: sgd(0.01))
    assert plan[shape].sparse, plan[shape].reason


def test_a_wrapped_torch_embedding_stays_sparse():
    wrapped = layers.TorchModuleWrapper(torch.nn.Embedding(30, 4), output_shape=(None, 3, 4))
    parameter = wrapped.module.weight
    plan = models.equals_keras(models.pooled(table=wrapped), models.id_clients(), lambda: keras.optimizers.Adam(0.01))
    assert plan[30, 4].sparse and wrapped.module.weight is parameter


SHRINKING = {
    "L2": (take, keras.regularizers.L2(0.1), lambda: sgd(momentum=0.5, clipnorm=0.2)),
    "decay": (take, None, lambda: keras.optimizers.AdamW(0.01, weight_decay=1.0)),
    "decay of a logarithm": (lambda w, i: take(w.abs().log(), i) / 10, None, lambda: sgd(1e-4, weight_decay=50.0)),
}


@pytest.mark.parametrize("name", quick(SHRINKING, "L2"))
def test_unread_rows_shrink_under_code_of_ones_own(name):
    read, regularizer, optimizer = SHRINKING[name]
    model = models.pooled(table=Table(read, regularizer=regularizer))
    assert models.equals_keras(model, models.id_clients(), optimizer)[30, 4].sparse


class ClipsInPlace(keras.Model):
    def train_step(self, data):
        self.zero_grad()
        loss = self.compute_loss(y=data[1], y_pred=self(data[0], training=True))
        loss.backward()
        torch.nn.utils.clip_grad_norm_([w.value for w in self.trainable_weights], 0.3)
        with torch.no_grad():
            self.optimizer.apply([w.value.grad for w in self.trainable_weights])
        return {"loss": loss.item()}


def test_a_step_may_clip_gradients_in_place_and_log_a_python_number():
    inner = models.pooled()
    model = models.compiled(ClipsInPlace(inner.inputs[0], inner.outputs[0]))
    assert models.equals_keras(model, models.id_clients())[30, 4].sparse


def when_ids_are_high(rare):
    return lambda w, i: rare(w, i) if i.max() > 12 else take(w, i)


def test_a_small_table_travels_whole_if_the_step_branches():
    model = models.pooled(table=Table(when_ids_are_high(lambda w, i: take(w, i) + w.mean(0))))
    assert "may branch on it" in models.equals_keras(model, models.id_clients())[30, 4].reason


def test_a_large_table_stays_sparse_if_the_branches_only_read_other_rows():
    model = models.pooled(table=Table(when_ids_are_high(lambda w, i: w[i + 100] + w[i]), (LARGE, 4)))
    assert models.equals_keras(model, models.id_clients())[LARGE, 4].sparse


def caught(w, i):
    try:
        return take(w, i) + w.max()
    except Exception:
        return take(w, i)


def writes(w, i):
    w.data.mul_(0.5)
    return take(w, i)


def replaces(w, i):
    w.data = w.data * 0.5
    return take(w, i)


RARE_USES = {
    "a mean": lambda w, i: take(w, i) + w.mean(),
    "a sum": lambda w, i: take(w, i) + w.sum(),
    "a norm": lambda w, i: take(w, i) + w.square().sum(),
    "sums of columns": lambda w, i: take(w, i) + w.sum(0),
    "one row": lambda w, i: take(w, i) + w[7],
    "a product with itself": lambda w, i: take(w, i) @ (w.t() @ w),
    "numbers of its own for each row": lambda w, i: take(w + torch.arange(LARGE)[:, None], i),
    "an error that is caught": caught,
    "a write": writes,
    "new data": replaces,
}


@pytest.mark.parametrize("name", quick(RARE_USES, "a norm", "an error that is caught"))
def test_a_use_of_all_rows_in_a_rare_branch_is_refused(name):
    model = models.pooled(table=Table(when_ids_are_high(RARE_USES[name]), (LARGE, 4)))
    before = reference.weights(model)
    with pytest.raises(ModelError, match=r"only the rows that they read of .*table.*aggregation=.dense."):
        fit(model)
    reference.assert_same_bits(reference.weights(model), before)


@pytest.mark.parametrize("read", quick([writes, replaces], replaces))
def test_a_table_that_every_step_writes_to_travels_whole(read):
    fed = kf.FederatedModel.from_keras(model := models.pooled(table=Table(read)))
    before = reference.weights(model)
    fed.build(models.id_clients())
    assert not fed.plan[0].sparse
    reference.assert_same_bits(reference.weights(model), before)
    models.equals_keras(model, models.id_clients())


def test_a_row_that_was_not_fetched_is_refused():
    def read(w, i):  # one step of training moves the rows past the threshold
        return take(w, i + 100 * (take(w, i).abs().max().item() > 0.05))

    with pytest.raises(ModelError, match="reads rows that it did not read when"):
        fit(models.pooled(table=Table(read, (LARGE, 4)), optimizer=sgd(1.0)))


def test_a_weight_that_only_some_batches_train_is_refused_and_not_dropped():
    class Rarely(layers.Layer):
        def build(self, _):
            self.shift = self.add_weight(name="shift", shape=(4,), initializer="zeros")

        def call(self, h):
            return h + self.shift if len(h) == 1 else h

    with pytest.raises(ModelError, match=r"the step changes .*shift"):
        fit(models.pooled(Rarely()))


@pytest.mark.parametrize(
    ("ids", "reason"),
    [
        (lambda w, i, rng=np.random.default_rng(0): rng.integers(30, size=i.shape), "from a Python op"),  # noqa: B008
        (lambda w, i: take(w, i).detach().numpy().argmax(-1), "depend on weights that training changes"),
    ],
)
def test_ids_that_python_makes_up_send_the_table_whole(ids, reason):
    assert reason in fit(models.pooled(table=Table(lambda w, i: take(w, ids(w, i))))).plan[0].reason


def test_ids_that_numpy_computes_from_the_data_stay_sparse():
    model = models.pooled(table=Table(lambda w, i: take(w, i.numpy() * 7 % 30)))
    assert models.equals_keras(model, models.id_clients())[30, 4].sparse


@pytest.mark.parametrize("source", quick(["torch", "generator", "global generator"], "generator"))
def test_drawn_ids_give_the_weights_of_the_whole_table(source):
    def weights(aggregation):
        keras.utils.set_random_seed(0)

        def read(w, i):
            seed = table.seeds if source == "generator" else None
            drawn = torch.randint(30, i.shape) if source == "torch" else keras.random.randint(i.shape, 0, 30, seed=seed)
            return take(w, i) - take(w, drawn) * keras.random.uniform((), seed=seed)

        table = Table(read)
        table.seeds = keras.random.SeedGenerator(1)
        fed = fit(model := models.pooled(layers.Dropout(0.3), table=table), aggregation=aggregation, seed=1)
        assert fed.plan[0].sparse == (aggregation == "auto"), fed.plan[0].reason
        return reference.weights(model)

    reference.assert_close(weights("auto"), weights("dense"))


@pytest.mark.parametrize("wrong", [30, -31])
@pytest.mark.parametrize("read", quick([take, lambda w, i: w[i]], take))
def test_an_id_out_of_range_is_a_data_error(read, wrong):
    clients = models.id_clients()
    clients[1][0][5, 1] = wrong
    with pytest.raises(DataError, match=rf"Client 1: input 'ids' has id {wrong}, but layer .* has 30 rows"):
        fit(models.pooled(table=Table(read)), clients)


@pytest.mark.parametrize("read", quick([None, lambda w, i: w[i] + ops.mean(ops.square(w))], None))
def test_nothing_of_the_size_of_a_table_is_allocated(read):
    table = Table(read, (2**20, 4)) if read else layers.Embedding(2**20, 4, embeddings_initializer="zeros")
    model = models.pooled(table=table, optimizer=sgd(momentum=0.5, global_clipnorm=1.0))
    with torch.profiler.profile(profile_memory=True) as profile:
        fit(model, models.id_clients((4,)))
    assert 0 < max(event.cpu_memory_usage for event in profile.events()) < 2**20
    assert not model.optimizer.built and all(weight.value.grad is None for weight in model.weights)


def test_a_small_step_on_a_large_table_keeps_to_one_thread(monkeypatch):
    threads, before, replay = [], torch.get_num_threads(), Replay.__call__
    monkeypatch.setattr(Replay, "__call__", lambda *args: threads.append(torch.get_num_threads()) or replay(*args))
    fit(models.pooled(rows=LARGE), models.id_clients((4,)))
    assert threads == [1, 1] and torch.get_num_threads() == before


def summary(fed, capsys):
    fed.summary()
    return " ".join(capsys.readouterr().out.split())


def test_a_replay_gives_what_the_python_code_does(capsys):
    def run(jit_compile):
        keras.utils.set_random_seed(0)
        middle = layers.BatchNormalization(), layers.Dropout(0.3)
        model = models.pooled(*middle, optimizer=keras.optimizers.Adam(0.01), metrics=["mae"])
        fed = fit(model, seed=1, jit_compile=jit_compile)
        assert ("replay the recorded ops" in summary(fed, capsys)) == bool(jit_compile)
        return [*reference.weights(model), *fed.evaluate(models.id_clients(), verbose=0).values()]

    reference.assert_close(run("auto"), run(False), 1e-6)


STOCK = {
    "attention": lambda h: layers.LayerNormalization()(layers.MultiHeadAttention(2, 2)(h, h, use_causal_mask=True)),
    "convolution": lambda h: layers.MaxPooling1D(2)(layers.Conv1D(2, 2, padding="causal", activation="gelu")(h)),
    "recurrence": lambda h: layers.Bidirectional(layers.LSTM(2))(layers.SimpleRNN(2, return_sequences=True)(h)),
    "statistics": lambda h: layers.BatchNormalization(momentum=0.5)(layers.GroupNormalization(2)(h)),
    "spectral norm": lambda h: layers.SpectralNormalization(layers.Dense(2))(h),
}


@pytest.mark.parametrize("name", quick(STOCK, "spectral norm"))
def test_stock_layers_give_the_weights_of_plain_keras(name, monkeypatch):
    replays, replay = [], Replay.__call__
    monkeypatch.setattr(Replay, "__call__", lambda *args: replays.append(replay(*args)))
    ids = keras.Input((3,), dtype="int32")
    scores = layers.Dense(3, activation="softmax")(layers.Flatten()(STOCK[name](layers.Embedding(30, 4)(ids))))
    model = models.compiled(keras.Model(ids, scores), loss="sparse_categorical_crossentropy", metrics=["accuracy"])
    assert models.equals_keras(model, [(x, x[:, 0] % 3) for x, _ in models.id_clients()])[30, 4].sparse
    assert len(replays) == (0 if name == "spectral norm" else 12)


OPTIMIZERS = {
    "moving average": lambda: keras.optimizers.Adagrad(0.1, use_ema=True, ema_momentum=0.0),
    "of keras_fed": lambda: kf.optimizers.Yogi(0.01),
    "scaled": lambda: keras.optimizers.LossScaleOptimizer(keras.optimizers.RMSprop(0.01), 4.0, 1),
    "scaled, of keras_fed": lambda: keras.optimizers.LossScaleOptimizer(kf.optimizers.Yogi(0.01), 4.0, 1),
    "several": lambda: keras.optimizers.MultiOptimizer(
        keras.optimizers.OptimizerMap(sgd(), {".*embeddings": keras.optimizers.Adam(0.01)})
    ),
}


@pytest.mark.parametrize("name", quick(OPTIMIZERS, "scaled, of keras_fed"))
def test_optimizers_start_afresh_on_each_clients_rows(name):
    assert models.equals_keras(models.pooled(), models.id_clients(), OPTIMIZERS[name])[30, 4].sparse


def test_python_code_of_ones_own_runs_in_every_step(capsys):
    fed = fit(models.pooled(layers.Activation(lambda h: print(len(h)) or h)))
    assert sorted(capsys.readouterr().out.split()[-12:]) == [*"1133", *"4" * 8]
    assert "Python code of its own" in summary(fed, capsys)


@pytest.mark.parametrize("name", quick(["seeded dropout", "accumulation", "masked GRU"], "seeded dropout"))
def test_numbers_that_keras_reads_in_python_leave_the_table_sparse(name):
    def weights(aggregation):
        keras.utils.set_random_seed(0)
        middle = layers.GRU(2) if name == "masked GRU" else layers.Flatten()
        dropout = layers.Dropout(0.3, seed=1 if name == "seeded dropout" else None)
        stack = [keras.Input((3,), dtype="int32"), layers.Embedding(30, 4, mask_zero=name == "masked GRU"), middle]
        model = keras.Sequential([*stack, dropout, zoo.Penalty(), layers.Dense(1)])
        models.compiled(model, sgd(gradient_accumulation_steps=2 if name == "accumulation" else None))
        assert fit(model, aggregation=aggregation, seed=1).plan[0].sparse == (aggregation == "auto")
        return reference.weights(model)

    reference.assert_close(weights("auto"), weights("dense"))
