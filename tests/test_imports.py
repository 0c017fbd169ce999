"""What importing keras_fed loads, each case in a new process."""

import subprocess
import sys

import pytest

import keras_fed as kf
from keras_fed import cli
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
    ["keras_fed, keras", "keras, keras_fed", "keras_fed, tensorflow, keras", "keras_fed.keras_internals, keras"],
)
def test_keras_knows_our_optimizers_in_any_order_of_imports(modules):
    code = f"import {modules}; print(keras.saving.get_registered_object('keras_fed>Yogi').__name__)"
    assert printed("-c", code)[0].strip() == "Yogi"


def test_the_command_prints_the_packages_version(capsys):
    with pytest.raises(SystemExit):
        cli.main(["--version"])
    assert capsys.readouterr().out == f"keras_fed {kf.__version__}\n"


def test_every_public_name_is_there_and_no_other():
    assert all(getattr(kf, name) for name in kf.__all__) and set(kf.__all__) <= set(dir(kf))
    with pytest.raises(AttributeError, match="no attribute 'Client'"):
        _ = kf.Client
