"""FedJAX: its federated_averaging, with the Keras models written again in JAX."""

import os
import sys

os.environ["JAX_PLATFORMS"] = "cpu"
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


class InOrder(fedjax.ClientDataset):
    """FedJAX fills a short last batch by wrapping around. Mask it instead, to match the others."""

    def shuffle_repeat_batch(self, hparams):
        return self.padded_batch(batch_size=hparams.batch_size)


def main():
    models = {make.__name__: make for make in (ratings, clicks, fashion)}
    cli = common.parser(list(models))
    cli.add_argument("--pmap", action="store_true", help="two clients at once, on two CPU devices")
    args = cli.parse_args()
    meter = common.Meter("fedjax", args)
    work = common.load(args.workload, args.rows)
    data = [InOrder({**(x if isinstance(x, dict) else {"x": x}), "y": y}) for x, y in work.clients]
    params, loss = models[args.workload](args.rows)
    rng = jax.random.PRNGKey(0)

    fedjax.set_for_each_client_backend("pmap" if args.pmap else "jit")
    algorithm = fedjax.algorithms.fed_avg.federated_averaging(
        fedjax.grad(loss),
        fedjax.optimizers.sgd(work.learning_rate),
        fedjax.optimizers.sgd(1.0),
        fedjax.ShuffleRepeatBatchHParams(work.batch_size),
    )
    state = algorithm.init(jax.device_put(params))
    probe = jax.tree.map(lambda *parts: np.concatenate(parts), *(data[c].all_examples() for c in work.cohort(0)))

    meter.start()
    for index in range(args.rounds):
        state, _ = algorithm.apply(state, [(client, data[client], rng) for client in work.cohort(index)])
        jax.block_until_ready(state.params)
        meter.lap(lambda: loss(state.params, probe, rng).mean())
    meter.report()


if __name__ == "__main__":
    main()
