"""Apple's pfl: TFModel and FederatedAveraging on the simulated backend."""

import itertools
import os
import sys

if {"ratings", "clicks", "adaptive_server"} & set(sys.argv):  # without XLA, steps on a big embedding are much slower
    os.environ.setdefault("TF_FUNCTION_JIT_COMPILE_DEFAULT", "true")

import common
from pfl.aggregate.simulate import SimulatedBackend
from pfl.aggregate.weighting import WeightByDatapoints
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data.dataset import Dataset
from pfl.data.federated_dataset import FederatedDataset
from pfl.hyperparam import NNTrainHyperParams
from pfl.metrics import Metrics
from pfl.model.tensorflow import TFModel


class Batched(Dataset):
    """pfl's own Dataset slices dense arrays only, and cannot pad a batch."""

    def __init__(self, work, client):
        super().__init__([work.clients[client][1]], user_id=str(client))
        self.batches = common.batches(work, client)

    def iter(self, batch_size):
        return iter(self.batches)


class EachRound(TrainingProcessCallback):
    def __init__(self, action):
        self.action = action

    def after_central_iteration(self, aggregate_metrics, model, *, central_iteration):
        self.action()
        return False, Metrics()


def main():
    cli = common.parser()
    cli.add_argument("--stock", action="store_true", help="leave out the fix for Keras 3 variable names")
    args = cli.parse_args()
    meter = common.Meter("pfl", args)
    work = common.load(args.workload, args.rows)
    data = {client: Batched(work, client) for client in common.sampled(work, args.rounds)}
    order = (client for index in itertools.count() for client in work.cohort(index))
    model = work.compile(common.build(work))
    model.optimizer.build(model.trainable_variables)

    wrapped = TFModel(model, metrics={}, central_optimizer=work.server_optimizer())
    if not args.stock:
        # pfl keys variables by name. In Keras 3 every kernel is named "kernel", so all but the last are lost.
        wrapped._variable_map = {variable.path: variable for variable in model.trainable_variables}
    users = FederatedDataset(data.__getitem__, order.__next__)

    meter.start()
    FederatedAveraging().run(
        NNAlgorithmParams(args.rounds, args.rounds, work.clients_per_round, val_cohort_size=None),
        SimulatedBackend(users, None, postprocessors=[WeightByDatapoints()]),
        wrapped,
        NNTrainHyperParams(
            local_num_epochs=1, local_learning_rate=work.learning_rate, local_batch_size=work.batch_size
        ),
        callbacks=[EachRound(lambda: meter.lap(lambda: common.probe_loss(work, model)))],
        send_metrics_to_platform=False,
    )
    meter.report()


if __name__ == "__main__":
    main()
