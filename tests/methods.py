"""An algorithm, transforms and aggregators as users write them: against the public base classes alone."""

import keras
import numpy as np

import keras_fed as kf
from keras_fed.algorithms import Payload
from tests.frameworks import tf

ops = getattr(keras, "ops", tf)  # Keras 2 has none


class FedDyn(kf.algorithms.Algorithm):
    """Acar et al. (2021)."""

    def __init__(self, alpha):
        self.alpha = alpha

    def payloads(self):
        return {"g": Payload("client"), "h": Payload("server")}

    def begin(self, weights, payloads, client):
        return {"global": weights, "g": payloads["g"]}

    def gradients(self, gradients, weights, carry, client):
        return {i: g - carry["g"][i] + self.alpha * (weights[i] - carry["global"][i]) for i, g in gradients.items()}

    def end(self, change, carry, payloads, client):
        return change, {"g": {i: payloads["g"][i] - self.alpha * change[i] for i in change}}

    def server_update(self, change, payloads, server):
        share = server.num_clients / server.population
        h = {i: payloads["h"][i] - self.alpha * share * change[i] for i in change}
        return {i: change[i] - h[i] / self.alpha for i in change}, {"h": h}


class Damped(kf.algorithms.Algorithm):
    """Scales gradients by a factor that goes by the round and the step. It leaves tables sparse."""

    moves_unread_rows = False

    def gradients(self, gradients, weights, carry, client):
        return {i: gradient / ops.sqrt(1 + client.round + client.steps) for i, gradient in gradients.items()}


class Signs(kf.updates.Transform):
    """Sends signs and one scale, and feeds the error back."""

    def encode(self, update, state, context):
        owed = update + state
        message = dict(owed.map(lambda values: np.sign(values).astype("int8")))
        message["scale"] = np.float32(owed.norm() / 10)
        return message, dict(owed - self.decode(message, context))

    def decode(self, message, context):
        signs = kf.updates.Update({key: value for key, value in message.items() if key != "scale"})
        return signs.map(lambda values: values * message["scale"])


def flip_a(update, context):
    return -update if context.client == "a" and context.round else update


class Shortest(kf.aggregation.UpdateRule):
    """Takes the shortest update, and another each round if it can."""

    last = None

    def aggregate(self, updates, weight):
        self.last = min(updates, key=lambda client: (client == self.last, updates[client].norm()))
        return updates[self.last]


class Slowing(kf.aggregation.PerWeight):
    """The mean, over the number of clients that have counted so far."""

    def finish(self, state, partial, context):
        seen = (state or 0) + context.num_clients
        mean = kf.updates.Update(super().finish(None, partial, context).update)
        return kf.aggregation.Aggregate(mean / seen, seen, {"seen": seen})


BY_NAME = {item.__name__: item for item in (FedDyn, Damped, Signs, flip_a, Shortest, Slowing)}
