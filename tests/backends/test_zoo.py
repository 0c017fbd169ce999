"""Every model of the zoo gives the weights of FedAvg in plain Keras, with its tables sparse."""

import json
import pathlib
import subprocess
import sys

import pytest

from tests import zoo

KERAS3_ONLY = ("custom_take", "lora_embedding", "negative_ids")
NAMES = [name for name in zoo.CASES if zoo.KERAS3 or name not in KERAS3_ONLY]


@pytest.mark.slow
@pytest.mark.core
@pytest.mark.parametrize("names", [NAMES[start::5] for start in range(5)], ids="+".join)
def test_two_rounds_equal_plain_keras(names):
    """In a process with a cap on memory and time, since a mistake with a table can take all of either."""
    command = [sys.executable, "-m", "tests.zoo_runner", *names]
    done = subprocess.run(command, capture_output=True, text=True, timeout=400, cwd=pathlib.Path(__file__).parents[2])
    results = [json.loads(line) for line in done.stdout.splitlines() if line.startswith("[")]
    assert len(results) == 2 * len(names), done.stderr[-2000:]
    problems = [f"{name} with {optimizer}:\n{problem}" for name, optimizer, problem in results if problem]
    assert not problems, "\n".join(problems)
