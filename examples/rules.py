"""Compares the aggregation rules on MovieLens in one plot, rules.png. Then serves users who were never trained on."""

import keras
from movielens import load_ratings, recommender

import keras_fed as kf

RMSE = kf.callbacks.MetricsTransform(lambda m: {"rmse": m["loss"] ** 0.5})
ROUND = {"clients_per_round": 50, "batch_size": 16, "verbose": 0}
RULES = {name: name for name in ("mean", "row_mean", "heat_corrected", "median", "trimmed_mean")}
# A user owns their rows. Summing the rows of movies too, which many users share, would diverge.
RULES["sum for users"] = {"user_factors": "sum", "user_bias": "sum"}


def compare(ratings, users):
    train, test = users.split_examples(0.1)
    curves = {}
    for rule, aggregation in RULES.items():
        keras.utils.set_random_seed(0)
        # The heat correction makes up for all the clients that sit a round out, and needs a smaller step for it.
        server = keras.optimizers.SGD(0.1 if rule == "heat_corrected" else 1.0)
        fed = kf.FederatedModel.from_keras(recommender(ratings), aggregation=aggregation, server_optimizer=server)
        history = fed.fit(train, rounds=100, validation_data=test, validation_freq=10, callbacks=[RMSE], **ROUND)
        curves[rule] = history.history["val_rmse"]
        print(f"{rule:<15} test RMSE {curves[rule][-1]:.4f}", flush=True)
    return curves


def draw(curves):
    import matplotlib.pyplot as plt

    _, ax = plt.subplots(figsize=(6, 3.6), layout="constrained")
    for rule, values in curves.items():
        ax.plot(range(10, 10 * len(values) + 1, 10), values, marker=".", label=rule)
    ax.set(xlabel="rounds", ylabel="test RMSE", title="MovieLens, 50 users a round")
    ax.legend(loc="upper left", bbox_to_anchor=(1, 1))
    plt.savefig("rules.png", dpi=100)


def reconstruct(ratings, users):
    """Users keep their own factors. A new user fits theirs on half of their ratings, and is tested on the rest."""
    keras.utils.set_random_seed(0)
    seen, unseen = users.split_clients(0.1)
    support, test = unseen.split_examples(0.5)
    fed = kf.FederatedModel.from_keras(
        recommender(ratings), aggregation="row_mean", local_weights=["user_factors", "user_bias"]
    )
    fed.fit(seen, rounds=100, **ROUND)
    untrained = kf.FederatedModel.from_keras(fed.model)  # every user has the initial factors
    before = untrained.evaluate(test, callbacks=[RMSE], verbose=0)["rmse"]
    fed.reconstruct(support, local_epochs=3, batch_size=16, verbose=0)
    after = fed.evaluate(test, callbacks=[RMSE], verbose=0)["rmse"]
    print(f"\nTest RMSE of {len(unseen)} new users: {before:.4f} before reconstruction, and after it {after:.4f}")


def main():
    ratings = load_ratings()
    users = kf.Clients.from_dataframe(ratings, client="user", label="rating")
    draw(compare(ratings, users))
    reconstruct(ratings, users)


if __name__ == "__main__":
    main()
