"""NIID-Bench (Li et al., 2022) on Fashion-MNIST with Dirichlet(0.5) label skew, with the settings of Flower's baseline.

Run it again to resume. docs/papers.md has the results, and how long they took.
"""

import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import images
import keras
import runs
from keras import layers

import keras_fed as kf


class Scaffold(kf.algorithms.Scaffold):
    """The baseline averages the weights by examples, but counts all clients equally in the correction."""

    def payloads(self):
        return {**super().payloads(), "c": kf.algorithms.Payload("down", mean_of="c_i", weighting="uniform")}


ALGORITHMS = {
    "FedAvg": kf.algorithms.FedAvg(),
    "FedProx": kf.algorithms.FedProx(0.01),
    "FedNova": kf.algorithms.FedNova(),
    "SCAFFOLD": Scaffold(),
}
PUBLISHED = {"FedAvg": "88.09 ± 0.29", "FedProx": "88.15 ± 0.42", "FedNova": "88.22 ± 0.12", "SCAFFOLD": "88.44 ± 0.25"}


def build_model():
    # PyTorch's weight decay of 1e-5 is added to the gradient, before momentum. In Keras that is an L2 penalty.
    decay = {"kernel_regularizer": keras.regularizers.L2(0.5e-5), "bias_regularizer": keras.regularizers.L2(0.5e-5)}
    model = keras.Sequential(
        [
            keras.Input((28, 28, 1)),
            layers.Conv2D(6, 5, activation="relu", **decay),
            layers.MaxPooling2D(),
            layers.Conv2D(16, 5, activation="relu", **decay),
            layers.MaxPooling2D(),
            layers.Flatten(),
            layers.Dense(120, activation="relu", **decay),
            layers.Dense(84, activation="relu", **decay),
            layers.Dense(10, **decay),
        ]
    )
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.SGD(0.01, momentum=0.9), loss, metrics=["accuracy"])
    return model


def main():
    cli = runs.arguments(__doc__, "niid_bench", rounds=50)
    cli.add_argument("--epochs", type=int, default=10, help="local epochs in a round")
    cli.add_argument("--algorithms", nargs="+", choices=ALGORITHMS, default=list(ALGORITHMS))
    args = cli.parse_args()
    train, test = images.load("fashion_mnist", args.data)
    clients = kf.Clients.from_arrays(
        *train, partitioner=kf.partition.Dirichlet(10, 0.5, min_examples=10, seed=args.seed)
    )

    results = {}
    for name in args.algorithms:
        print(name, flush=True)
        keras.utils.set_random_seed(args.seed)
        fed = kf.FederatedModel.from_keras(build_model(), algorithm=ALGORITHMS[name], seed=args.seed)
        settings = {"rounds": args.rounds, "local_epochs": args.epochs, "batch_size": 64, "validation_data": test}
        results[name] = runs.run(fed, clients, args.out / f"{name}-{args.seed}", **settings)

    rows = []
    for name, rounds in results.items():
        accuracy, minutes = 100 * rounds.val_accuracy, rounds.cpu_seconds.sum() / 60
        best, last = f"{accuracy.max():.2f}", f"{accuracy.iloc[-1]:.2f}"
        rows.append([name, PUBLISHED[name], best, accuracy.idxmax() + 1, last, f"{minutes:.0f}"])
    header = ["algorithm", "published", "best accuracy", "in round", "last accuracy", "CPU minutes"]
    runs.write_table(args.out / "table.md", header, rows)
    ax = kf.plot.compare(results, "val_accuracy")
    top = max(rounds.val_accuracy.max() for rounds in results.values())  # near which the algorithms differ
    ax.set(ylim=(top - 0.04, top + 0.005), ylabel="test accuracy", title="Fashion-MNIST, 10 clients, Dirichlet(0.5)")
    ax.figure.savefig(args.out / "plot.png", dpi=120)


if __name__ == "__main__":
    main()
