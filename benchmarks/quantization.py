"""What update transforms save on the MovieLens example, and what they cost in accuracy."""

import pathlib
import sys

sys.path.insert(0, str(pathlib.Path(__file__).resolve().parent.parent / "examples"))

import keras
import movielens

import keras_fed as kf

TRANSFORMS = {
    "none": [],
    "`Quantize(4)`": [kf.updates.Quantize(4)],
    "`Quantize(3)`": [kf.updates.Quantize(3)],
}


def main():
    ratings, results = movielens.load_ratings(), []
    train, test = kf.Clients.from_dataframe(ratings, client="user", label="rating").split_examples(0.1)
    print("| `update_transforms` | MB up | times fewer | test RMSE |\n|---|--:|--:|--:|")
    for name, transforms in TRANSFORMS.items():
        keras.utils.set_random_seed(0)
        model = movielens.recommender(ratings)
        fed = kf.FederatedModel.from_keras(model, aggregation="row_mean", update_transforms=transforms)
        history = fed.fit(train, rounds=150, clients_per_round=50, batch_size=16, verbose=0).history
        results.append(sum(history["upload_bytes"]))
        rmse = fed.evaluate(test, verbose=0)["loss"] ** 0.5
        print(f"| {name} | {results[-1] / 1e6:.1f} | {results[0] / results[-1]:.1f} | {rmse:.4f} |", flush=True)


if __name__ == "__main__":
    main()
