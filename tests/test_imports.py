"""What importing keras_fed loads, each case in a new process."""

import subprocess
import sys

import pytest

import keras_fed as kf
from keras_fed import cli
from tests.frameworks import only_on
from tests.processes import ROOT


def printed(*arguments):
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout, done.stderr


def test_the_token_command_imports_neither_tensorflow_nor_numpy(tmp_path):
    token, imports = printed("-X", "importtime", "-m", "keras_fed.cli", "token", "a", "--file", tmp_path / "t.json")
    assert len(token.split()) == 1 and "keras_fed.core.token_file" in imports
    assert "tensorflow" not in imports and "numpy" not in imports


@pytest.mark.slow
@pytest.mark.parametrize(
    "modules",
    [
        "keras_fed, keras",
        "keras, keras_fed",
        pytest.param("keras_fed, tensorflow, keras", marks=only_on("tensorflow")),
        "keras_fed.keras_internals, keras",
    ],
)
def test_keras_knows_our_optimizers_in_any_order_of_imports(modules):
    code = f"import {modules}; print(keras.saving.get_registered_object('keras_fed>Yogi').__name__)"
    assert printed("-c", code)[0].strip() == "Yogi"


# Keras itself looks for TensorFlow, so only attempts by our own modules count.
WHOLE_RUN = """
import builtins, importlib, sys

def watched(stock):
    def load(name, *args, **kwargs):
        caller = sys._getframe(1).f_globals.get("__name__", "")
        if name.startswith(("tensorflow", "keras_fed.backends.tensorflow")) and caller.startswith("keras_fed"):
            print(caller, "imports", name)
        return stock(name, *args, **kwargs)
    return load

builtins.__import__, importlib.import_module = watched(builtins.__import__), watched(importlib.import_module)
import keras, numpy as np, keras_fed as kf

model = keras.Sequential([keras.Input((2,), dtype="int32"), keras.layers.Embedding(9, 1), keras.layers.Flatten()])
model.compile("sgd", "mse", metrics=["mae"])
clients = [(np.array([[1, 2], [3, i]]), np.ones((2, 2))) for i in range(3)]
fed = kf.FederatedModel.from_keras(
    model, server_optimizer=kf.optimizers.LazyAdam(), algorithm=kf.algorithms.FedProx(0.1)
)
fed.fit(clients, rounds=2, validation_data=clients, callbacks=[kf.callbacks.Checkpoint(sys.argv[1])], verbose=0)
fed = kf.FederatedModel.load(sys.argv[1])
fed.evaluate(clients, verbose=0), fed.predict(clients[0][0]), [getattr(kf, name) for name in kf.__all__]
print("done")
"""


@only_on("jax", "torch")
def test_a_whole_run_on_another_backend_never_imports_tensorflow(tmp_path):
    assert printed("-c", WHOLE_RUN, tmp_path)[0] == "done\n"


# Keras imports TensorFlow, if it is there, on some ways of calling it.
WITHOUT_SAVING = """
import importlib.machinery, sys, traceback, keras

class Watch(importlib.machinery.PathFinder):
    @classmethod
    def find_spec(cls, name, *args):
        if name == "tensorflow" and "import_module" in (stack := "".join(traceback.format_stack())):
            print(stack)

sys.meta_path.insert(0, Watch)
import numpy as np, scipy.sparse, keras_fed as kf

sparse = keras.backend.backend() == "jax"
model = keras.Sequential([keras.Input((5,), sparse=sparse), keras.layers.Dense(1)])
model.compile("sgd", "mse", metrics=["mae"])
x = np.eye(5, dtype="float32")
clients = [(scipy.sparse.csr_matrix(x) if sparse else x, np.ones((5, 1)))] * 2
fed = kf.FederatedModel.from_keras(model)
fed.fit(clients, rounds=2, verbose=0), fed.evaluate(clients, verbose=0), fed.predict(clients[0][0], verbose=0)
print("done")
"""


@only_on("jax", "torch")
def test_training_on_another_backend_does_not_make_keras_import_tensorflow():
    assert printed("-c", WITHOUT_SAVING)[0] == "done\n"


def test_the_command_prints_the_packages_version(capsys):
    with pytest.raises(SystemExit):
        cli.main(["--version"])
    assert capsys.readouterr().out == f"keras_fed {kf.__version__}\n"


def test_every_public_name_is_there_and_no_other():
    assert all(getattr(kf, name) for name in kf.__all__) and set(kf.__all__) <= set(dir(kf))
    with pytest.raises(AttributeError, match="no attribute 'Client'"):
        _ = kf.Client
