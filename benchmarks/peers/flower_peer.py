"""Flower: the Message API's FedAvg on the Ray simulation backend, one actor per core."""

import functools
import os

os.environ.update(
    FLWR_TELEMETRY_ENABLED="0",
    FLWR_DISABLE_UPDATE_CHECK="1",
    RAY_USAGE_STATS_ENABLED="0",
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # on Linux too: without it Ray swaps 127.0.0.1 for a routable address
)

import common
import keras
import ray._private.node
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg
from flwr.simulation import run_simulation

# With usage stats and the dashboard both off, Ray 2.55's API server still queries cloud metadata
# addresses and reports that stats are off. The simulation does not need that server.
ray._private.node.Node.start_api_server = lambda *args, **kwargs: None

client_app = ClientApp()


@functools.cache
def cached(name, rows):
    """The data and one compiled model, kept for the life of an actor."""
    work = common.load(name, rows)
    model = work.build()
    model.compile(keras.optimizers.SGD(work.learning_rate), work.loss, jit_compile=name == "clicks")
    return work, model


@client_app.train()
def train(message, context):
    config = message.content["config"]
    work, model = cached(config["workload"], config["rows"])
    client = work.cohort(config["server-round"] - 1)[context.node_config["partition-id"]]
    model.set_weights(message.content["arrays"].to_numpy_ndarrays())
    if config["fit"]:
        model.fit(common.dataset(work, client), shuffle=False, verbose=0)
    else:
        for x, y in common.batches(work, client):
            model.train_on_batch(x, y)
    metrics = MetricRecord({"num-examples": len(work.clients[client][1])})
    return Message(RecordDict({"arrays": ArrayRecord(model.get_weights()), "metrics": metrics}), reply_to=message)


def main():
    cli = common.parser()
    cli.add_argument("--fit", action="store_true", help="model.fit per client, not train_on_batch")
    cli.add_argument("--actors", type=int, default=2)
    args = cli.parse_args()
    meter = common.Meter("flower", args)
    work = common.load(args.workload, args.rows)
    model = common.build(work)
    server_app = ServerApp()

    def after_round(number, arrays):  # also called once before the first round
        if number:
            meter.lap(lambda: common.probe_loss(work, model, arrays.to_numpy_ndarrays()))

    @server_app.main()
    def serve(grid, context):
        config = ConfigRecord({"workload": args.workload, "rows": args.rows, "fit": args.fit})
        strategy = FedAvg(
            fraction_evaluate=0.0, min_available_nodes=work.clients_per_round, min_train_nodes=work.clients_per_round
        )
        meter.start()
        strategy.start(
            grid, ArrayRecord(model.get_weights()), args.rounds, train_config=config, evaluate_fn=after_round
        )

    run_simulation(
        server_app,
        client_app,
        work.clients_per_round,
        backend_config={
            "client_resources": {"num_cpus": 1, "num_gpus": 0},
            "init_args": {
                "num_cpus": args.actors,
                "num_gpus": 0,
                "include_dashboard": False,
                "address": "local",
                "_node_ip_address": "127.0.0.1",
            },
        },
    )
    meter.report()


if __name__ == "__main__":
    import flower_peer  # Ray pickles __main__ by value, which would lose the cache at every message

    flower_peer.main()
