"""The contract's `Probes`: answers questions about a model's forward pass by tracing it."""

from keras_fed.backends.tensorflow.probes.id_reads import trace_ids
from keras_fed.backends.tensorflow.probes.predicted_rows import rows_for_prediction
from keras_fed.backends.tensorflow.probes.trial_calls import can_trace_step, made_up_call

__all__ = ["can_trace_step", "made_up_call", "rows_for_prediction", "trace_ids"]
