"""The ways in which lists of unequal length can reach a model that declares no inputs. Checkpoints store the values."""

from collections.abc import Mapping

from keras_fed.data import trees
from keras_fed.data.batches.signature import Signature
from keras_fed.data.columns import ColumnSpec

PADDED = "padded"
COUNTED = "padded, and counted"  # the model computes with the padding, and cannot do without it
RAGGED = "ragged"
NEVER_EMPTY = "ragged, never empty"  # the model has no finite result for an empty list, as with a plain mean
UNPADDED = RAGGED, NEVER_EMPTY


def list_inputs(signature: Signature) -> list[str]:
    """Returns the names of the inputs that are padded to the longest list of each batch."""
    specs = {name: signature.specs[name] for name in trees.flatten(signature.structure[0]) if name}
    return [name for name, spec in specs.items() if spec.kind == "dense" and spec.of_rows().shape[:1] == (None,)]


def with_layouts(signature: Signature, chosen: Mapping[str, str]) -> Signature:
    """Returns the signature with those inputs made ragged for which a layout without padding was chosen."""
    specs = dict(signature.specs)
    for name, spec in signature.specs.items():
        if chosen.get(name) in UNPADDED:
            never_empty = chosen[name] == NEVER_EMPTY
            specs[name] = ColumnSpec("ragged", spec.dtype, spec.of_rows().shape, 1, spec.shared, never_empty)
    return Signature(signature.structure, specs, signature.source)
