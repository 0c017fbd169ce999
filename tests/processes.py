"""Runs a function of a test module in a new process."""

import importlib.util
import os
import pathlib
import subprocess
import sys

from tests import needs

ROOT = pathlib.Path(__file__).parents[1]
LOOPBACK_ONLY = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def python_for(backend):
    """Returns an interpreter that has this backend of Keras."""
    variable = f"KERAS_FED_PYTHON_{backend.upper()}"
    if variable not in os.environ and importlib.util.find_spec(backend) is None:
        needs.missing(f"{backend}, here or in the interpreter that {variable} names")
    return os.path.abspath(os.environ.get(variable, sys.executable))


def command(function, *arguments, backend=None):
    """With `backend`, the function runs on that backend of Keras, and otherwise on this one."""
    module = ".".join(pathlib.Path(function.__code__.co_filename).relative_to(ROOT).with_suffix("").parts)
    code = f"import sys, tests.conftest, {module}; {module}.{function.__name__}(*sys.argv[1:])"
    python = [sys.executable] if backend is None else ["env", f"KERAS_BACKEND={backend}", python_for(backend)]
    return [*python, "-c", code, *map(str, arguments)]


def run(function, *arguments, prefix=(), timeout=300, backend=None):
    """Runs the function, and returns what it printed."""
    done = subprocess.run(
        [*prefix, *command(function, *arguments, backend=backend)],
        capture_output=True,
        text=True,
        timeout=timeout,
        cwd=ROOT,
    )
    assert done.returncode == 0, done.stdout[-1000:] + done.stderr[-4000:]
    return done.stdout


def require(prefix):
    """Returns the prefix. Where this system cannot make its namespaces, the test is skipped, or fails in CI."""
    try:
        subprocess.run([*prefix, "true"], capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        needs.missing(f"Linux namespaces: {' '.join(prefix)}")
    return prefix
