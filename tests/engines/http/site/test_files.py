"""A site's file, its data and its audit."""

import json

import pytest

from keras_fed import cli
from keras_fed.engines.http.site import settings
from keras_fed.engines.http.site.data_file import DataFile
from keras_fed.engines.http.site.service import Site
from keras_fed.engines.http.worker.audit import AuditLog
from keras_fed.errors import Error
from tests.engines.http.sites import Study, patients
from tests.models import keras3_only

pytestmark = keras3_only
FRAME = patients(30, 0)


@pytest.fixture
def file(tmp_path):
    return Study(tmp_path).add("a", FRAME, data="validation = 0.25", limits="min_examples = 5")


@pytest.mark.parametrize(
    "old, new, said",
    [
        ("url", "uri", "url: It is missing.\n  uri: There is no such key. Did you mean 'url'"),
        ("0.25", "25", "data.validation: It should be less than 1, but is 25"),
        ("0.25", '"0.25"', "data.validation: It should be a valid number"),
        ("validation", "min_count", "data.min_count: There is no such key. Did you mean 'limits.min_count'"),
        ("min_examples = 5", "require_secure = 1", "limits.require_secure: It should be"),
        ('"stock"', '"always"', "approve: It should be 'ask' or 'stock'"),
        ('approve = "stock"', 'models = "models.py"', "models: It should name a module and an object"),
        ('approve = "stock"', 'models = "no_such_module:X"', "models: 'no_such_module:X' cannot be imported"),
        ('approve = "stock"', 'models = "math:pi"', "models: 'math:pi' must be a dict"),
        ("min_examples = 5", 'accept = "math:pi"', r"\[limits\]: `accept`"),
        ("[limits]", "[budget]", "budget: There is no such key"),
        ('"died"', "died", r"not TOML .*line 7"),
        ('"died"', '"dead"', "data.label: the file has no column 'dead'"),
        ("patients.csv", "none.csv", "data.path: there is no file"),
        ("token.txt", "none.txt", "token_file: .* cannot be read"),
        ("token.txt", "patients.csv", "token_file: .* nothing but the one line"),
        ("127.0.0.1", "study.invalid", "Use https"),
    ],
)
def test_a_mistake_names_its_key(file, old, new, said):
    file.write_text(file.read_text().replace(old, new))
    with pytest.raises(Error, match=said):
        Site(file)


def test_files_from_a_windows_editor_are_read_and_paths_start_from_the_sites_file(file, capsys):
    for path in file, file.parent / "token.txt":
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert Site(file)._data().features == ["age", "dose", "ward"] and (file.parent / "state").is_dir()
    assert cli.main(["approve", str(file)]) == 0 and capsys.readouterr().out == "No run waits for this site.\n"


@pytest.mark.parametrize("name", ["patients.csv", "patients.parquet"])
def test_data_may_have_gaps_even_in_its_label(file, name):
    frame = FRAME.assign(died=FRAME.died.mask(FRAME.index == 4), age=FRAME.age.mask(FRAME.index < 2))
    frame.to_csv(file.parent / "patients.csv", sep=";", decimal=",", index=False)
    frame.to_parquet(file.parent / "patients.parquet")
    file.write_text(file.read_text().replace("patients.csv", name).replace('"died"', '"Died"'))
    data = DataFile(settings.read(file).data).current()
    assert data.labels == ["died"] and data.gaps(data.table) == {"age": 2, "died": 1}
    both = [*data.columns("data")["dose"], *data.columns("validation_data")["dose"]]
    assert sorted(both) == pytest.approx(sorted(FRAME.dose)) and data.held_out.sum() in (7, 8)


def test_an_idle_sites_audit_does_not_grow(tmp_path):
    audit = AuditLog(tmp_path / "audit.jsonl", by_run=True)
    for request in ["join"] * 3 + ["poll"] * 3 + ["renew"] * 2 + ["poll"]:
        audit.record(request, b"")
    lines = (tmp_path / "audit.jsonl").read_text().splitlines()
    assert [json.loads(line)["request"] for line in lines] == ["join", "poll", "renew", "renew", "poll"]
