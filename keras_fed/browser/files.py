"""Writes all that a page needs into one folder, so that nothing loads from another site: `keras-fed browser`."""

import pathlib
import shutil
import subprocess
import tempfile

from keras_fed.errors import EngineError
from keras_fed.plumbing import atomic

_HERE = pathlib.Path(__file__).parent
_RUNTIME = "litert_wasm_compat_internal"  # the build that runs in every browser
_AS_MODULE = (
    b"\n// Added by keras_fed, to make this file of LiteRT.js (Apache-2.0) a module.\nexport default ModuleFactory;\n"
)


def write(folder: pathlib.Path) -> pathlib.Path:
    """Writes the worker's modules and LiteRT.js into the folder, and returns the path of the module to import."""
    contents = {module.name: module.read_bytes() for module in _HERE.glob("*.js")}
    with tempfile.TemporaryDirectory() as scratch:
        runtime = _installed(pathlib.Path(scratch)) / "wasm" / _RUNTIME
        contents["litert/runtime.js"] = runtime.with_suffix(".js").read_bytes() + _AS_MODULE
        contents["litert/runtime.wasm"] = runtime.with_suffix(".wasm").read_bytes()
    for name, content in contents.items():
        with atomic.file(folder / name) as stream:
            stream.write(content)
    return folder / "keras-fed-worker.js"


def _installed(scratch: pathlib.Path) -> pathlib.Path:
    """Installs the version of LiteRT.js that `package.json` pins into `scratch`, and returns its folder."""
    if (npm := shutil.which("npm")) is None:
        raise EngineError("LiteRT.js is fetched with npm, which is not on the PATH. Install Node.js, which has it.")
    shutil.copy(_HERE / "package.json", scratch)
    options = ["--omit=dev", "--ignore-scripts", "--prefer-offline", "--no-audit", "--no-fund"]
    done = subprocess.run([npm, "install", *options], cwd=scratch, capture_output=True, text=True)
    if done.returncode:
        raise EngineError(f"npm could not fetch LiteRT.js. It says:\n{done.stderr.strip()[:1000]}")
    return scratch / "node_modules/@litertjs/core"
