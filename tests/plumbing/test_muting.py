"""The library hides some of Keras's warnings, and must never cost the user another one."""

import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import keras
import pytest

from keras_fed.inspection import description
from keras_fed.plumbing.muting import muted
from tests.models import compiled


def warn(text):
    warnings.warn(text, stacklevel=1)


def texts(caught):
    return [str(warning.message) for warning in caught]


def test_only_the_matching_warnings_of_this_thread_are_hidden_and_only_for_the_while():
    with pytest.warns(UserWarning) as caught, ThreadPoolExecutor(1) as pool:
        with muted("noise"):
            with muted():
                warn("anything")
                pool.submit(warn, "noise from another thread").result()
            warn("noise")
            warn("news")
        warn("noise afterwards")
    assert texts(caught) == ["noise from another thread", "news", "noise afterwards"]


def test_a_copy_of_the_filters_that_outlives_the_muting_hides_nothing():
    with pytest.warns(UserWarning, match="heard"):
        other_library = warnings.catch_warnings()
        with muted():
            other_library.__enter__()
        other_library.__exit__()
        warn("heard")


class Gate(keras.layers.Identity):
    """Holds up whoever asks for its config."""

    def __init__(self):
        super().__init__()
        self.reached, self.opened = threading.Event(), threading.Event()

    def get_config(self):
        self.reached.set()
        self.opened.wait(30)
        warn("about a config")
        return {}


def test_two_workers_that_describe_their_models_at_once_leave_warnings_on():
    gates = Gate(), Gate()
    models = [compiled(keras.Sequential([keras.Input((1,)), gate])) for gate in gates]
    with pytest.warns(UserWarning) as caught, ThreadPoolExecutor(2) as pool:
        filters, describing = list(warnings.filters), []
        for model, gate in zip(models, gates, strict=True):
            describing.append(pool.submit(description.of, model))
            assert gate.reached.wait(30)
        warn("meanwhile")
        for gate, future in zip(gates, describing, strict=True):  # the first in is the first out
            gate.opened.set()
            future.result()
        warn("afterwards")
        assert warnings.filters == filters
    assert texts(caught) == ["meanwhile", "afterwards"]
