"""Runs that between them use everything that a checkpoint keeps. Each gives (fed, clients, arguments of fit)."""

import keras
import numpy as np
import scipy.sparse

import keras_fed as kf
from tests import methods
from tests.frameworks import BACKEND
from tests.models import compiled, id_clients, pooled, sgd


class Momentum(kf.aggregation.Rule):
    """A rule with state."""

    def __init__(self, keep):
        super().__init__()
        self.keep, self.past = keep, {}

    def aggregate(self, rows, values, weight):
        moved = np.unique(rows).tolist()
        for row in moved:
            self.past[row] = self.keep * self.past.get(row, 0) + values[rows == row].mean(axis=0)
        return np.array(moved), np.stack([self.past[row] for row in moved])


class Factors(keras.Model):
    def __init__(self, width):
        super().__init__()
        self.users, self.items = keras.layers.Embedding(9, width), keras.layers.Embedding(30, width)
        self.dropout, self.head = keras.layers.Dropout(0.3), keras.layers.Dense(1)

    def call(self, x, training=False):
        return self.head(self.dropout(self.users(x["user"]) * self.items(x["item"]), training=training))


def schedule():
    return keras.optimizers.schedules.ExponentialDecay(0.1, 1, 0.5)


def dropout_schedule_and_server_adam():
    model = pooled(
        keras.layers.Dropout(0.5), keras.layers.BatchNormalization(), optimizer=sgd(schedule(), momentum=0.5)
    )
    server = keras.optimizers.Adam(schedule(), weight_decay=0.1)
    server.exclude_from_weight_decay(var_names=["bias"])
    fed = kf.FederatedModel.from_keras(model, server_optimizer=server, algorithm=kf.algorithms.FedProx(0.1), seed=7)
    return fed, id_clients(), {"clients_per_round": 2, "batch_size": 4}


def subclassed_with_local_weights():
    model = Factors(3)
    options = {"aggregation": {model.items: Momentum(0.5)}, "local_weights": [model.users, model.head]}
    fed = kf.FederatedModel.from_keras(model, loss="mse", client_optimizer=sgd(0.5), **options)
    data = [({"user": np.full(len(y), i), "item": x[:, 0]}, y) for i, (x, y) in enumerate(id_clients())]
    return fed, dict(zip(["a", ("b", 1), 3], data, strict=True)), {"clients_per_round": 2, "batch_size": 4}


def sparse_input():
    bag = keras.Input((500,), sparse=True, name="bag")
    model = compiled(keras.Model(bag, keras.layers.Dense(1)(keras.layers.Dense(3)(bag))))
    rule = kf.aggregation.Clipped(kf.aggregation.HeatCorrected("uniform"), 0.1)
    fed = kf.FederatedModel.from_keras(model, aggregation=rule, server_optimizer=kf.optimizers.LazyAdam(0.1))
    clients = [(scipy.sparse.random(5, 500, 0.01, "csr", random_state=i), np.ones(5)) for i in range(3)]
    return fed, clients, {"clients_per_round": 2}


def private():
    fed = kf.FederatedModel.from_keras(pooled(), privacy=kf.privacy.GaussianDP(0.1, 1.0, 1e-3, key=bytes(range(32))))
    return fed, id_clients(), {"clients_per_round": 2}


def adapted(words=("a", "b\n", "ü", "b\n")):
    inputs = {"word": keras.Input((1,), dtype="string", name="word"), "price": keras.Input((1,), name="price")}
    lookup, scale = keras.layers.StringLookup(), keras.layers.Normalization()
    lookup.adapt(list(words))
    scale.adapt(np.array([[1.0], [len(words)]]))
    rows = keras.layers.Flatten()(keras.layers.Embedding(4, 2)(lookup(inputs["word"])))
    model = compiled(
        keras.Model(inputs, keras.layers.Dense(1)(keras.layers.Concatenate()([rows, scale(inputs["price"])])))
    )
    x = {"word": np.array([["a"], ["b\n"], ["ü"]], object), "price": np.array([[1.0], [2.0], [4.0]])}
    return kf.FederatedModel.from_keras(model), [(x, np.arange(3.0))], {}


def scaffold_top_k_and_krum():
    """The run of format 2 also has Krum and Clip, which a new one with Scaffold cannot."""
    options = {"algorithm": kf.algorithms.Scaffold()}
    transforms = [kf.updates.TopK(0.3), kf.updates.Quantize(6)]
    fed = kf.FederatedModel.from_keras(pooled(), update_transforms=transforms, **options)
    return fed, id_clients((3, 8, 9, 5)), {"clients_per_round": 3, "batch_size": 4}


def fednova_and_the_geometric_median():
    """Only the run of format 2 has that median, which a new one with FedNova cannot."""
    options = {"algorithm": kf.algorithms.FedNova()}
    transforms = [kf.updates.GaussianNoise(0.01), kf.updates.TopK(0.3)]
    return (
        kf.FederatedModel.from_keras(pooled(), update_transforms=transforms, **options),
        id_clients(),
        {"batch_size": 4},
    )


def methods_of_ones_own():
    options = {"algorithm": methods.FedDyn(0.3), "update_transforms": [methods.flip_a, methods.Signs()]}
    fed = kf.FederatedModel.from_keras(pooled(), aggregation=methods.Slowing(), **options)
    return fed, dict(zip("abc", id_clients(), strict=True)), {"clients_per_round": 2, "batch_size": 4}


def secure():
    fed = kf.FederatedModel.from_keras(pooled(), secure=kf.privacy.SecureAggregation(), name="three sites")
    return fed, id_clients(), {"batch_size": 4}


OF_FORMAT_1 = [dropout_schedule_and_server_adam, subclassed_with_local_weights, sparse_input, private, adapted]
ALL = [*OF_FORMAT_1, scaffold_top_k_and_krum, fednova_and_the_geometric_median, methods_of_ones_own]
# Keras's lookups need TensorFlow, and it has no sparse inputs on PyTorch.
NOT_HERE = {"tensorflow": [], "jax": [adapted], "torch": [adapted, sparse_input]}[BACKEND]
HERE = [make for make in ALL if make not in NOT_HERE]
WITH_DROPOUT = [dropout_schedule_and_server_adam, subclassed_with_local_weights]
OF_FORMAT_2 = [subclassed_with_local_weights, private, *ALL[len(OF_FORMAT_1) :]]
OF_FORMAT_3 = [subclassed_with_local_weights, private, secure, adapted, scaffold_top_k_and_krum]


def load(make, path):
    model = Factors(3) if make is subclassed_with_local_weights else None
    return kf.FederatedModel.load(path, model=model, custom_objects={"Momentum": Momentum, **methods.BY_NAME})
