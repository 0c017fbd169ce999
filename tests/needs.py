"""What the slow tests need besides Python packages. They skip without it, except in CI, which installs it."""

import os
import pathlib
import shutil
import subprocess

import pytest


def missing(what):
    (pytest.fail if "KERAS_FED_REQUIRE_ALL" in os.environ else pytest.skip)(f"this needs {what}")


def debian(program_or_path, package):
    found = shutil.which(program_or_path) or program_or_path
    if not os.path.isabs(found) or not os.path.exists(found):
        missing(f"Debian's {package}")
    return pathlib.Path(found)


def npm_package(name, folder):
    options = ["--prefer-offline", "--ignore-scripts", "--no-audit", "--no-fund", "--silent"]
    subprocess.run([debian("npm", "npm"), "install", "--prefix", folder, *options, name], check=True)
    return folder / "node_modules" / name.rpartition("@")[0]
