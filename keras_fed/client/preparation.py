"""Checks the model that is being wrapped, and compiles it with what `from_keras` was given."""

import contextlib
from typing import Any

import keras

from keras_fed import backends, keras_internals
from keras_fed.backends.common import optimizers
from keras_fed.backends.common.diagnostics import no_loss
from keras_fed.client import option_checks
from keras_fed.data.matching import text
from keras_fed.errors import ArgumentError, ArgumentTypeError, ModelError, gist


def check(model: Any, optional: bool = False) -> None:
    """Refuses anything but a model of this process's Keras, and readies it for tracing."""
    keras_internals.require_supported_keras()
    if any(kind.__module__.startswith("tf_keras.") for kind in type(model).__mro__):
        raise ArgumentTypeError(
            f"`model` was made with the package tf_keras, but keras_fed works with the package keras, which here is "
            f"version {keras.__version__}. Make the model after `import keras`, or with tf.keras once the environment "
            "variable TF_USE_LEGACY_KERAS is unset. To keep its weights, call new.set_weights(old.get_weights())."
        )
    if not isinstance(model, keras.Model) and not (optional and model is None):
        hint = " Call it, and pass the model that it returns." * (callable(model) and not hasattr(model, "weights"))
        raise ArgumentTypeError(f"`model` must be a keras.Model. Received: {model!r}.{hint}")
    if model is not None:
        keras_internals.use_eager_classes(model)
        _build_preprocessor(model)


def _build_preprocessor(model: keras.Model) -> None:
    """Builds the model's preprocessor, which a server never calls, so that the server has its workers' layers."""
    if text.has_preprocessor(model) and not getattr(model.preprocessor, "built", True):
        with contextlib.suppress(Exception):  # it has no vocabulary yet, or needs a shape, so its first call builds it
            model.preprocessor.build(None)


def prepare(model: Any, loss: Any, metrics: Any, client_optimizer: Any) -> None:
    """Compiles a checked model with the arguments that are not None, and keeps its other settings."""
    given = {"loss": loss, "metrics": metrics, "optimizer": optimizer("client_optimizer", client_optimizer)}
    given = {name: value for name, value in given.items() if value is not None}
    has_custom_loss = keras_internals.overrides(model, "compute_loss") or keras_internals.overrides(model, "train_step")
    if not keras_internals.is_compiled(model) and loss is None and not has_custom_loss and client_optimizer is None:
        raise no_loss()
    if given or not keras_internals.is_compiled(model):
        kept = keras_internals.compile_arguments(model)
        if kept:
            kept |= {"optimizer": model.optimizer, "run_eagerly": model.run_eagerly}
        try:
            with backends.active().devices.scope(model):
                model.compile(**(kept | given))
        except TypeError as error:
            raise ModelError(
                f"The model's compile() does not take {list(kept | given)} ({gist(error)}). "
                "Compile it yourself, and pass no `loss`, `metrics` or `client_optimizer`."
            ) from error


def optimizer(name: str, identifier: Any) -> Any:
    """Returns the optimizer for the argument of this name, or None for the default."""
    if identifier is None:
        return None
    wanted = f'`{name}` must be a Keras optimizer, or a name such as "sgd" or "adam". Received: {identifier!r}'
    try:
        found = keras_internals.get_optimizer(identifier)
    except (ValueError, TypeError) as error:
        raise (ArgumentError if isinstance(identifier, str) else ArgumentTypeError)(
            f"{wanted} ({gist(error)})."
        ) from None
    if not keras_internals.is_optimizer(found):
        raise ArgumentTypeError(f"{wanted}.")
    if name != "server_optimizer":
        return found
    if isinstance(identifier, str) and optimizers.is_stock(found, "SGD"):
        return None  # FedAvg, the default; Keras's rate of 0.01 would take a hundredth of its step
    option_checks.check_server_optimizer(found)
    return found
