"""Apple's pfl on PyTorch, with the models written again as PyTorch modules and all clients' data on the device."""

import itertools

import common
import torch
from pfl.aggregate.simulate import SimulatedBackend
from pfl.aggregate.weighting import WeightByDatapoints
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data.dataset import Dataset
from pfl.data.federated_dataset import FederatedDataset
from pfl.hyperparam import NNTrainHyperParams
from pfl.internal.ops.pytorch_ops import get_default_device
from pfl.metrics import Metrics
from pfl.model.pytorch import PyTorchModel
from torch import nn
from torch.nn import functional


class Network(nn.Sequential):
    """Layers that end in logits, with the two methods that pfl calls."""

    def loss(self, x, y):
        logits = self(x.permute(0, 3, 1, 2) if x.ndim == 4 else x)
        if y.is_floating_point():
            return functional.binary_cross_entropy_with_logits(logits, y)
        return functional.cross_entropy(logits.flatten(0, -2), y.flatten().long())

    def metrics(self, x, y):
        return {}


def clicks(rows):
    table = nn.EmbeddingBag.from_pretrained(torch.from_numpy(common.initial("embeddings", (rows, 32))), freeze=False)
    hidden, head = nn.Linear(32, 64), nn.Linear(64, 1)
    for layer in hidden, head:
        layer.weight.data = torch.from_numpy(common.initial("kernel", (layer.in_features, layer.out_features)).T.copy())
        nn.init.zeros_(layer.bias)
    return Network(table, hidden, nn.ReLU(), head)


def cifar(rows):
    convolutions = nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 64, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Dropout(0.25)
    head = nn.Linear(14 * 14 * 64, 128), nn.ReLU(), nn.Dropout(0.5), nn.Linear(128, 10)
    return Network(*convolutions, nn.Flatten(), *head)


def convolve(before, width, size, stride):
    return nn.Sequential(nn.Conv2d(before, width, size, stride, size // 2, bias=False), nn.GroupNorm(2, width, 1e-3))


class Residual(nn.Module):
    def __init__(self, before, width, stride):
        super().__init__()
        self.inner = nn.Sequential(convolve(before, width, 3, stride), nn.ReLU(), convolve(width, width, 3, 1))
        self.skip = nn.Identity() if stride == 1 else convolve(before, width, 1, stride)

    def forward(self, x):
        return functional.relu(self.inner(x) + self.skip(x))


def resnet(rows):
    widths = itertools.pairwise([64, 64, 64, 128, 128, 256, 256, 512, 512])
    blocks = [Residual(before, width, width // before) for before, width in widths]
    return Network(
        convolve(3, 64, 3, 1), nn.ReLU(), *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 100)
    )


class CausalBlock(nn.TransformerEncoderLayer):
    def forward(self, x):
        mask = nn.Transformer.generate_square_subsequent_mask(x.shape[1], x.device)
        return super().forward(x, mask, is_causal=True)


def next_word(rows):
    blocks = [CausalBlock(96, 8, 1536, dropout=0, layer_norm_eps=1e-3, batch_first=True) for _ in range(3)]
    return Network(nn.Embedding(10_000, 96), *blocks, nn.Linear(96, 10_000))


class EachRound(TrainingProcessCallback):
    def __init__(self, action):
        self.action = action

    def after_central_iteration(self, aggregate_metrics, model, *, central_iteration):
        next(model.pytorch_model.parameters()).flatten()[0].item()  # waits for the device
        self.action()
        return False, Metrics()


def main():
    models = {make.__name__: make for make in (clicks, cifar, resnet, next_word)}
    args = common.parser(list(models)).parse_args()
    meter = common.Meter("pfl on PyTorch", args)
    work, model = common.load(args.workload, args.rows), models[args.workload](args.rows)
    wrapped = PyTorchModel(model, torch.optim.SGD, torch.optim.SGD(model.parameters(), lr=1.0))
    data = {
        client: Dataset(
            [torch.from_numpy(a.copy()).to(get_default_device()) for a in work.clients[client]], str(client)
        )
        for client in common.sampled(work, args.rounds)
    }
    order = (client for index in itertools.count() for client in work.cohort(index))

    @torch.no_grad()
    def probe_loss():
        model.eval()
        first = [data[client] for client in work.cohort(0)]
        total = sum(model.loss(*client.raw_data).item() * len(client) for client in first)
        model.train()
        return total / sum(map(len, first))

    meter.start()
    FederatedAveraging().run(
        NNAlgorithmParams(args.rounds, args.rounds, work.clients_per_round, val_cohort_size=None),
        SimulatedBackend(FederatedDataset(data.__getitem__, order.__next__), None, [WeightByDatapoints()]),
        wrapped,
        NNTrainHyperParams(
            local_num_epochs=1, local_learning_rate=work.learning_rate, local_batch_size=work.batch_size
        ),
        callbacks=[EachRound(lambda: meter.lap(probe_loss))],
        send_metrics_to_platform=False,
    )
    meter.report()


if __name__ == "__main__":
    main()
