"""Models with a `train_step` of their own, written for each backend as Keras's guides write them."""

import keras

from keras_fed.keras_internals import ops
from tests.frameworks import BACKEND, tf
from tests.models import compiled

largest = tf.reduce_max if BACKEND == "tensorflow" else ops.max


class Doubling(keras.Model):
    """Applies twice the gradient of the mean squared error."""

    def on_tensorflow(self, data):
        x, y = data
        with tf.GradientTape() as tape:
            loss = self.compute_loss(y=y, y_pred=self(x, training=True))
        self.step([2 * tf.convert_to_tensor(g) for g in tape.gradient(loss, self.trainable_variables)])
        return {"own": loss, "largest": largest(y)}

    def on_torch(self, data):
        import torch

        x, y = data
        self.zero_grad()
        loss = self.compute_loss(y=y, y_pred=self(x, training=True))
        loss.backward()
        with torch.no_grad():
            self.step([2 * v.value.grad for v in self.trainable_variables])
        return {"own": loss, "largest": largest(y)}

    def on_jax(self, state, data):
        import jax

        (trainable, others, of_optimizer, of_metrics), (x, y) = state, data

        def loss_of(trainable):
            return ops.mean(ops.square(y - self.stateless_call(trainable, others, x, training=True)[0]))

        loss, gradients = jax.value_and_grad(loss_of)(trainable)
        groups = self.trainable_variables, self.optimizer.variables
        with keras.StatelessScope(list(zip(groups[0] + groups[1], trainable + of_optimizer, strict=True))):
            self.step([2 * g for g in gradients])
            trainable, of_optimizer = ([v.value for v in group] for group in groups)
        return {"own": loss, "largest": largest(y)}, (trainable, others, of_optimizer, of_metrics)

    train_step = locals()[f"on_{BACKEND}"]

    def step(self, gradients):
        self.optimizer.apply_gradients(zip(gradients, self.trainable_variables, strict=True))


def restated(kind, model, **settings):
    return compiled(kind(model.inputs[0], model.outputs[0]), **settings)
