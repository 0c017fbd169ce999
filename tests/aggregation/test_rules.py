import functools

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import keras_fed as kf
from keras_fed.errors import ArgumentError, ModelError
from tests import reference, zoo
from tests.frameworks import only_on
from tests.models import QUIET, compiled, first_weight, id_clients, lookup, pair, pooled, scalar, sgd, towards


def after_round(model, clients, **options):
    kf.FederatedModel.from_keras(model, **options).fit(clients, batch_size=4, **QUIET)
    return first_weight(model)


@pytest.mark.parametrize(
    "rule, moves",
    [
        ("auto", 0.5),
        pytest.param("mean", 0.5, marks=pytest.mark.slow),
        pytest.param("dense", 0.5, marks=pytest.mark.slow),
        ("row_mean", 1),
    ],
)
def test_two_equal_clients_move_only_their_rows(rule, moves):
    model = lookup()
    start = np.random.default_rng(0).normal(size=10).astype("float32")
    start[[2, 7]] = 0
    model.set_weights([start[:, None]])
    expected = start.copy()
    expected[[2, 7]] = moves, 3 * moves
    reference.assert_same_bits([after_round(model, [pair([2], [1]), pair([7], [3])], aggregation=rule)], [expected])


def test_clients_count_by_their_examples_not_their_batches():
    model = scalar()
    kf.FederatedModel.from_keras(model).fit([towards(0), towards(*[1] * 32)], batch_size=32, verbose=0)
    assert first_weight(model) == pytest.approx([32 / 33])


def test_a_reader_counts_even_if_it_leaves_the_row_as_it_is():
    clients = [pair([2], [4]), pair([2, 2, 2], [0, 0, 0]), pair([5], [1])]
    assert after_round(lookup(), clients, aggregation="row_mean")[2] == 1


def row_mean_in_numpy(model, clients, optimizer):
    """Of the first weight, a table whose last row nobody reads."""
    table = reference.weights(model)[0]
    changes = np.array([change[0] for change in reference.local_changes(model, clients, optimizer, batch_size=4)])
    sizes = np.array([len(y) for _, y in clients])
    shrinkage = (changes[:, -1, 0] / table[-1, 0])[:, None, None] * table
    readers = sizes @ [np.isin(np.arange(len(table)), x) for x, _ in clients]
    remainder = np.tensordot(sizes, changes - shrinkage, 1) / np.maximum(readers, 1)[:, None]
    return (table + np.average(shrinkage, 0, sizes) + remainder * (readers > 0)[:, None]).ravel()


@pytest.mark.parametrize("run_eagerly", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "l2, decay",
    [
        pytest.param(None, None, marks=pytest.mark.slow),
        (keras.regularizers.L2(0.2), None),
        pytest.param(None, 0.4, marks=pytest.mark.slow),
    ],
)
def test_row_mean_applies_to_what_is_left_after_the_common_shrinkage(l2, decay, run_eagerly):
    optimizer = functools.partial(sgd, weight_decay=decay)
    model = pooled(table=keras.layers.Embedding(30, 4, embeddings_regularizer=l2), run_eagerly=run_eagerly)
    expected = row_mean_in_numpy(model, id_clients(), optimizer)
    ours = after_round(model, id_clients(), client_optimizer=optimizer(), aggregation="row_mean")
    np.testing.assert_allclose(ours, expected, atol=1e-6)


def test_padding_that_we_add_is_no_read():
    """Both clients have two examples. The first moves row 0 to 4; the second reads it only through padding."""

    def model():
        ids = keras.Input((None,), dtype="int32")
        rows = keras.layers.Embedding(5, 1, embeddings_initializer="zeros")(ids)
        return compiled(keras.Model(ids, keras.layers.Lambda(lambda h: h[:, 0])(rows)), sgd(0.5))

    reader, labels = ([np.array([0]), np.array([0])], np.array([4.0, 4.0])), np.zeros(2)
    assert after_round(model(), [reader, ([np.array([1, 2]), np.array([3])], labels)], aggregation="row_mean")[0] == 4
    assert after_round(model(), [reader, (np.array([[1, 2], [3, 0]]), labels)], aggregation="row_mean")[0] == 2


def test_rules_go_by_layer_or_by_name():
    case = zoo.CASES["subclassed"]()
    fed = kf.FederatedModel.from_keras(
        case.model, aggregation={case.model.user: "row_mean", case.model.item.name: "dense"}
    )
    fed.build(case.clients)
    assert [(entry.rule, entry.sparse) for entry in fed.plan] == [("row_mean", True), ("mean", False), ("mean", True)]


@pytest.mark.parametrize(
    "name, reason",
    [
        ("learned_ids", "depend on weights"),
        pytest.param("lookup_in_loop", "loop", marks=only_on("tensorflow", "jax")),  # PyTorch's trace unrolls it
        ("embeddings_constraint", "constraint"),
    ],
)
def test_row_mean_is_refused_where_it_cannot_be_exact(name, reason):
    case = zoo.CASES[name]()
    with pytest.raises(ModelError, match=f"'row_mean'.*{reason}"):
        after_round(case.model, case.clients, aggregation="row_mean")


@pytest.mark.slow
def test_row_mean_is_refused_once_an_optimizer_moves_unread_rows():
    with pytest.raises(ModelError, match=r"does not read.*Ftrl"):
        after_round(
            pooled(),
            id_clients(),
            aggregation="row_mean",
            client_optimizer=keras.optimizers.Ftrl(l1_regularization_strength=1.0),
        )


def test_row_mean_for_a_layer_without_a_table_is_refused():
    with pytest.raises(ModelError, match="'head', but that has no table"):
        after_round(pooled(), id_clients(), aggregation={"head": "row_mean"})


@pytest.mark.parametrize(
    "aggregation, message",
    [
        ("rowmean", "Did you mean 'row_mean'"),
        ({"table": "men"}, "Did you mean 'mean'"),
        ({"tabel": "mean"}, "Did you mean 'table'"),
    ],
)
def test_misspellings_are_named(aggregation, message):
    with pytest.raises(ArgumentError, match=message):
        kf.FederatedModel.from_keras(pooled(), aggregation=aggregation)


@functools.cache
def federation(rule):
    """Traced once for all examples."""
    return kf.FederatedModel.from_keras(
        pooled(optimizer=sgd(momentum=0.9)), aggregation=rule, jit_compile=rule != "dense"
    )


def trained(rule, clients, cohorts):
    fed = federation(rule)
    fed.model.set_weights([np.random.default_rng(0).normal(0, 0.3, w.shape) for w in fed.model.get_weights()])
    first = fed.round
    fed.fit(clients, rounds=len(cohorts), client_sampler=lambda r, _: cohorts[r - first], batch_size=3, **QUIET)
    return fed.model.get_weights()


@st.composite
def populations(draw):
    example = st.tuples(st.lists(st.integers(0, 29), min_size=3, max_size=3), st.floats(-1, 1))
    examples = draw(st.lists(st.lists(example, min_size=1, max_size=8), min_size=1, max_size=6))
    clients = [(np.array([ids for ids, _ in own]), np.array([y for _, y in own])) for own in examples]
    cohort = st.lists(st.integers(0, len(clients) - 1), min_size=1, unique=True)
    return clients, draw(st.lists(cohort, min_size=1, max_size=3))


@given(populations())
def test_sparse_equals_dense(population):
    reference.assert_close(trained("auto", *population), trained("dense", *population))


@pytest.mark.slow
@given(populations(), st.sampled_from(["auto", "row_mean"]), st.data())
def test_the_order_of_clients_does_not_matter(population, rule, data):
    clients, cohorts = population
    order = data.draw(st.permutations(range(len(clients))))
    moved = [clients[i] for i in order], [[order.index(i) for i in cohort] for cohort in cohorts]
    reference.assert_close(trained(rule, *moved), trained(rule, clients, cohorts), 1e-6)
