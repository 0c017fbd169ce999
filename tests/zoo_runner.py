"""Compares the named zoo models with plain Keras, and prints a line of JSON for each. Run by test_zoo.py."""

import gc
import json
import resource
import sys
import traceback

import tests.conftest  # noqa: F401, isort: skip
import keras
import numpy as np

import keras_fed as kf
from tests import models, reference, zoo

OPTIMIZERS = {"sgd": models.sgd, "adam": lambda: keras.optimizers.Adam(0.01)}


def check(name, optimizer):
    case = zoo.CASES[name]()
    if case.stochastic:
        fed = kf.FederatedModel.from_keras(case.model, client_optimizer=optimizer())
        assert np.isfinite(fed.fit(case.clients, rounds=2, batch_size=4, verbose=0).history["loss"]).all()
        plan = {entry.shape: entry for entry in fed.plan}
    else:
        plan = models.equals_keras(case.model, case.clients, optimizer, tolerance=5e-3 if "mixed" in name else 2e-5)
    assert [plan[shape].reason for shape in case.sparse if not plan[shape].sparse] == [] or name == "lookup_in_loop"
    assert not [entry.reason for entry in plan.values() if "could not be traced" in entry.reason]
    if optimizer is models.sgd and not name.startswith(("custom_train", "custom_compute")):
        check_evaluation(case)


def check_evaluation(case):
    x, y, *weight = case.clients[3]
    ours = kf.FederatedModel.from_keras(case.model).evaluate([case.clients[3]], batch_size=4, verbose=0)
    # Keras 3.16 counts a short batch wrongly in the loss of each of several outputs, so there it gets none.
    size = 10 if case.name == "multi_output" else 4
    theirs = case.model.evaluate(x, y, sample_weight=(*weight, None)[0], batch_size=size, verbose=0, return_dict=True)
    assert ours.pop("num_examples") == 10 and ours.keys() == theirs.keys()
    reference.assert_close([ours[key] for key in theirs], list(theirs.values()), 5e-3 if "mixed" in case.name else 2e-5)


if __name__ == "__main__":
    gc.freeze()  # as in conftest.py
    resource.setrlimit(resource.RLIMIT_DATA, (8 * 2**30, 8 * 2**30))
    for name in sys.argv[1:]:
        for label, optimizer in OPTIMIZERS.items():
            try:
                problem = check(name, optimizer)
            except Exception:
                problem = traceback.format_exc()
            print(json.dumps([name, label, problem]), flush=True)
