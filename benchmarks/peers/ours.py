"""keras_fed: the real `fit` with its defaults, timed from the end of one round to the end of the next."""

import common
import keras
import numpy as np

import keras_fed as kf


def main():
    cli = common.parser()
    cli.add_argument("--engine", default="local")
    args = cli.parse_args()
    meter = common.Meter("keras_fed", args)
    work = common.load(args.workload, args.rows)
    model = work.compile(common.build(work))

    def end_round(*_):
        # Reading a weight waits for the server's step, which a GPU may not have finished.
        min(model.trainable_weights, key=lambda weight: np.prod(weight.shape)).numpy()
        meter.lap(lambda: common.probe_loss(work, model))

    meter.start()
    kf.FederatedModel.from_keras(model, server_optimizer=work.server_optimizer(), engine=args.engine).fit(
        work.clients,
        rounds=args.rounds,
        client_sampler=lambda index, _: work.cohort(index),
        batch_size=work.batch_size,
        shuffle=False,
        callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=end_round)],
        verbose=0,
    )
    meter.report()


if __name__ == "__main__":
    main()
