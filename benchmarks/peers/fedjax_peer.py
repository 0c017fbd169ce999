"""FedJAX: its federated_averaging, with three models written again in JAX, and the others through Keras."""

import os
import sys

os.environ |= {"JAX_PLATFORMS": "cpu", "KERAS_BACKEND": "jax"}
if "--pmap" in sys.argv:
    os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=2"

import common
import fedjax
import jax
import jax.numpy as jnp
import numpy as np
import optax


def table(*shape):
    return common.initial("embeddings", shape)


def dense(*shape):
    return common.initial("kernel", shape), np.zeros(shape[1], "float32")


def mlp(layers, x):
    for kernel, bias in layers[:-1]:
        x = jax.nn.relu(x @ kernel + bias)
    return x @ layers[-1][0] + layers[-1][1]


def ratings(rows):
    def loss(params, batch, rng):
        (users, movies, user_bias, movie_bias), head = params
        user, movie = batch["user"][:, 0], batch["movie"][:, 0]
        score = (users[user] * movies[movie]).sum(1, keepdims=True) + user_bias[user] + movie_bias[movie]
        return jnp.square(mlp(head, score) - batch["y"])[:, 0]

    tables = [table(672, 32), table(163_950, 32), table(672, 1), table(163_950, 1)]
    return (tables, [(np.ones((1, 1), "float32"), np.zeros(1, "float32"))]), loss


def clicks(rows):
    def loss(params, batch, rng):
        return optax.sigmoid_binary_cross_entropy(mlp(params[1], params[0][batch["x"]].mean(1)), batch["y"])[:, 0]

    return (table(rows, 32), [dense(32, 64), dense(64, 1)]), loss


def fashion(rows):
    def loss(params, batch, rng):
        return optax.softmax_cross_entropy_with_integer_labels(mlp(params, batch["x"]), batch["y"])

    return [dense(784, 200), dense(200, 200), dense(200, 10)], loss


def through_keras(work):
    """FedJAX has no place for state, so BatchNorm's statistics and dropout's seeds stay as they start."""
    import keras

    model, of_examples = common.build(work), keras.losses.get(work.loss)
    state = [variable.value for variable in model.non_trainable_variables]

    def loss(params, batch, rng):
        x = batch["x"] if "x" in batch else {name: batch[name] for name in model.input}
        losses = of_examples(batch["y"], model.stateless_call(params, state, x, training=True)[0])
        return losses.reshape(len(losses), -1).mean(1)

    return [variable.value for variable in model.trainable_variables], loss


def optimizer(name, rate, **settings):
    keras_defaults = {"Adam": {"eps": 1e-7}, "Adagrad": {"eps": 1e-7}}.get(name, {})
    return getattr(fedjax.optimizers, name.lower())(rate, **keras_defaults, **settings)


def columns(x):
    """A client's sequences are padded to a power of two, so that few shapes are compiled."""
    if isinstance(x, list):
        x = common.padded(x)
        x = np.pad(x, [(0, 0), (0, 2 ** (x.shape[1] - 1).bit_length() - x.shape[1])])
    return x if isinstance(x, dict) else {"x": x}


class InOrder(fedjax.ClientDataset):
    """FedJAX fills a short last batch by wrapping around. Mask it instead, to match the others."""

    def shuffle_repeat_batch(self, hparams):
        return self.padded_batch(batch_size=hparams.batch_size)


def main():
    models = {make.__name__: make for make in (ratings, clicks, fashion)}
    cli = common.parser()
    cli.add_argument("--pmap", action="store_true", help="two clients at once, on two CPU devices")
    args = cli.parse_args()
    meter = common.Meter("fedjax", args)
    work = common.load(args.workload, args.rows)
    data = [InOrder({**columns(x), "y": y}) for x, y in work.clients]
    params, loss = models[work.name](args.rows) if work.name in models else through_keras(work)
    rng = jax.random.PRNGKey(0)

    fedjax.set_for_each_client_backend("pmap" if args.pmap else "jit")
    algorithm = fedjax.algorithms.fed_avg.federated_averaging(
        fedjax.grad(loss),
        optimizer(work.optimizer, work.learning_rate, **work.settings),
        optimizer(*work.server),
        fedjax.ShuffleRepeatBatchHParams(work.batch_size),
    )
    state = algorithm.init(jax.device_put(params))
    x, y = common.first_cohort(work)
    probe = {**columns(x), "y": y}

    meter.start()
    for index in range(args.rounds):
        state, _ = algorithm.apply(state, [(client, data[client], rng) for client in work.cohort(index)])
        jax.block_until_ready(state.params)
        meter.lap(lambda: loss(state.params, probe, rng).mean())
    meter.report()


if __name__ == "__main__":
    main()
