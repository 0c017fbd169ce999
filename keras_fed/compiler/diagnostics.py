"""Says why a model and a client's data do not go together."""

import math
import re
import warnings

import keras
import tensorflow as tf

from keras_fed import _backend
from keras_fed.compiler import table_analysis
from keras_fed.compiler.analysis import Plan
from keras_fed.compiler.config import Recipe
from keras_fed.compiler.plain_loop import runs_eagerly
from keras_fed.data.batching import ClientBatches
from keras_fed.data.signature import Signature
from keras_fed.errors import DataError, DensifiedWarning, Error, ModelError, gist

# What TensorFlow's kernels say of data that does not fit a model, as opposed to a client that breaks down.
_MISFIT = re.compile(
    r"is not in \[|out of range|valid range|must be in the range|out of bounds|Incompatible shapes|size-incompatible"
    r"|Input to reshape|logits and labels must|Dimension.* must be equal|must be broadcastable|is incompatible with"
)


def accepts(model: keras.Model, signature: Signature) -> bool:
    """Whether the model can be called on these inputs."""
    specs = [spec for _, spec in signature.parts()]

    def call(*parts: tf.Tensor) -> None:
        model(keras.utils.unpack_x_y_sample_weight(signature.assemble(parts))[0])

    with warnings.catch_warnings(action="ignore"):
        try:
            if runs_eagerly(model):
                call(*(tf.zeros([size or 1 for size in spec.shape], spec.dtype) for spec in specs))
            else:
                tf.function(call, autograph=_backend.AUTOGRAPH).get_concrete_function(*specs)
        except Exception:
            return False
    return True


def check_signatures(model: keras.Model, signatures: list[Signature], training: bool) -> None:
    """A trace that covers several forms of data would hide that the model cannot take one of them."""
    first = signatures[0]
    own = any(_backend.overrides(model, name) for name in ("compute_loss", "train_step" if training else "test_step"))
    if first.structure[1] is None and getattr(model, "loss", None) is not None and not own:
        raise DataError(
            f"Client {first.source!r} has no labels, but the model's loss needs them. "
            "Give each client's data as (x, y), or name a column with `label=`."
        )
    if len(signatures) > 1 and not runs_eagerly(model):
        verdicts = [accepts(model, signature) for signature in signatures]
        if any(verdicts) and not all(verdicts):
            bad, good = signatures[verdicts.index(False)], signatures[verdicts.index(True)]
            raise DataError(
                f"Client {bad.source!r}: the model cannot take its data, where {bad}. For client {good.source!r}, "
                f"{good}. Give the inputs that shape and type."
            )


def check_algorithm(model: keras.Model, recipe: Recipe) -> None:
    others = list(_backend.other_optimizers(model))
    if others and not recipe.is_plain:
        raise ModelError(
            f"FedProx, FedSGD and reconstruct act through model.optimizer, but the model also keeps the optimizers "
            f"{others}. Train with model.optimizer alone, or use FedAvg."
        )


def is_misfit(error: BaseException) -> bool:
    return isinstance(error, tf.errors.InvalidArgumentError | ValueError) and bool(_MISFIT.search(gist(error)))


def explain(client_batches: ClientBatches, error: BaseException) -> Error:
    if re.search("No loss (to compute|found)", str(error)):
        return no_loss()
    return DataError(
        f"Client {client_batches.client!r}: the model cannot take its data, where {client_batches.signatures()[0]}. "
        f"{gist(error)}. Check the shapes and dtypes of inputs and labels, and the range of ids and classes, against "
        "the model."
    )


def no_loss() -> ModelError:
    return ModelError(
        "The model has no loss. Call model.compile(optimizer=..., loss=...) first, or pass `loss=` to from_keras."
    )


def warn_if_densified(plan: Plan, batch_size: int) -> None:
    assert plan.step is not None
    specs = plan.signature.specs
    for name in table_analysis.densified_inputs(
        plan.step, [name for name, spec in specs.items() if spec.kind == "sparse"]
    ):
        size = batch_size * specs[name].dtype.itemsize * math.prod(filter(None, specs[name].shape))
        warnings.warn(
            f"The data of {name} is sparse, but the model makes it dense, which takes {size / 1e6:,.1f} MB for each "
            f"batch of {batch_size}, and its weights then travel whole. Declare it as keras.Input(..., sparse=True), "
            "and give it a Dense layer of its own before joining it with other inputs.",
            DensifiedWarning,
            stacklevel=2,
        )
