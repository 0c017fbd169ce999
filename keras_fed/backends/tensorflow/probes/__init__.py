"""The contract's `Probes`: answers questions about a model's forward pass by tracing it."""

from keras_fed.backends.tensorflow.probes.id_reads import trace_ids
from keras_fed.backends.tensorflow.probes.layer_inputs import standing_in, trace_layers
from keras_fed.backends.tensorflow.probes.predicted_rows import rows_for_prediction
from keras_fed.backends.tensorflow.probes.trial_calls import can_trace_step, made_up_call, output_lengths

__all__ = [
    "can_trace_step",
    "made_up_call",
    "output_lengths",
    "rows_for_prediction",
    "standing_in",
    "trace_ids",
    "trace_layers",
]
