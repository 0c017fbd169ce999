"""The files of a study and of a site, as the first version of their formats has them. Never regenerate them."""

import pathlib
import shutil

import pytest

from keras_fed.core import token_file
from keras_fed.engines.http.site.approvals import Approvals
from keras_fed.engines.http.store.study.record import Study

STORED = pathlib.Path(__file__).parent / "fixtures/study-1"


def test_a_studys_record_opens(tmp_path):
    (run,) = Study(shutil.copytree(STORED / "study", tmp_path / "study")).runs.values()
    assert (run.id, run.name, run.state, run.round) == ("fbd24a827444694b", "first", "finished", 2)
    assert run.curves["loss"] == ([1, 2], pytest.approx([0.7714688, 0.7400104]))


def test_a_sites_approvals_open():
    (request,) = (approvals := Approvals(STORED / "state")).requests()
    assert request.name == "first" and "age, dose" in request.text and approvals.decision(request.code) is True


def test_tokens_with_an_operator_open():
    kinds = token_file.read(STORED / "tokens.json")
    assert {kind: list(names) for kind, names in kinds.items()} == {"sha256": ["spare", "a"], "operators": ["watcher"]}
