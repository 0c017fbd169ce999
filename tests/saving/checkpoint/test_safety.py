"""Whatever happens during a save, or to its file, nothing is lost or silently wrong."""

import hashlib
import io
import itertools
import json
import os
import pathlib
import signal
import sys
import tracemalloc
import zipfile

import keras
import numpy as np
import pytest

import keras_fed as kf
from keras_fed.errors import CheckpointError, WriteError
from keras_fed.saving.checkpoint import archive
from keras_fed.server.weights import table_memory
from tests import processes, reference
from tests.models import QUIET, id_clients, lookup, pair, pooled


def trained(rows=30):
    fed = kf.FederatedModel.from_keras(pooled(rows=rows), server_optimizer="adam")
    fed.fit(id_clients(), **QUIET)
    return fed


def kill_at_every_file_operation(folder):
    fed, path = trained(20_000), pathlib.Path(folder) / "a.kfed"
    fed.save(path)
    old = path.read_bytes()
    fed.fit(id_clients(), **QUIET)
    for point in itertools.count():
        path.write_bytes(old)
        if not (child := os.fork()):
            calls = itertools.count()

            def watch(frame, event, function, calls=calls, point=point):
                touches = getattr(function, "__name__", "") in ("open", "write", "flush", "fsync", "close", "replace")
                of_files = getattr(function, "__module__", "") == "posix" or isinstance(
                    getattr(function, "__self__", 0), io.IOBase
                )
                if event == "c_return" and touches and of_files and next(calls) == point:
                    os.kill(os.getpid(), signal.SIGKILL)

            signal.alarm(20)
            sys.setprofile(watch)
            fed.save(path)
            os._exit(0)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        print(status, archive.read(path)["round"], path.read_bytes() == old)
        if status != -signal.SIGKILL:
            return


@pytest.mark.slow
def test_a_killed_save_leaves_the_old_checkpoint_or_the_new(tmp_path):
    results = processes.run(kill_at_every_file_operation, tmp_path).splitlines()
    assert len(results) > 50 and [key for key, _ in itertools.groupby(results)] == [
        "-9 1 True",
        "-9 2 False",
        "0 2 False",
    ]
    assert os.listdir(tmp_path) == ["a.kfed"] and kf.FederatedModel.load(tmp_path / "a.kfed").round == 2


def fill_the_disk(folder):
    fed = trained(20_000)  # a megabyte
    checkpoint = kf.callbacks.Checkpoint(folder, keep=5)
    with pytest.raises(WriteError, match=r"round-000004.kfed.*No space left.*untouched") as caught:
        fed.fit(id_clients(), rounds=9, callbacks=[checkpoint], **QUIET)
    with pytest.raises(WriteError):
        fed.save(f"{folder}/round-000003.kfed")
    print(caught.value.errno, fed.round, kf.FederatedModel.load(folder).round, *sorted(os.listdir(folder)))


@pytest.mark.slow
def test_a_full_disk_leaves_the_earlier_checkpoints(tmp_path):
    mount = f'mount -t tmpfs -o size=2500k none "{tmp_path}" && exec "$@"'
    prefix = processes.require(["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh"])
    assert processes.run(fill_the_disk, tmp_path, prefix=prefix) == "28 4 3 round-000002.kfed round-000003.kfed\n"


@pytest.fixture
def as_in_a_terminal():
    """A shell starts its background jobs with SIGINT ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize("validating", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_ctrl_c_in_the_servers_step_leaves_a_complete_round(as_in_a_terminal, monkeypatch, validating):
    model, clients = pooled(), id_clients()
    fed, after, move = kf.FederatedModel.from_keras(model), {}, table_memory.move
    fed.fit(clients, **QUIET)
    after[1] = reference.weights(model)
    monkeypatch.setattr(table_memory, "move", lambda *args: (move(*args), signal.raise_signal(signal.SIGINT)))
    with pytest.raises(KeyboardInterrupt):
        fed.fit(clients, rounds=3, validation_data=clients if validating else None, **QUIET)
    left = reference.weights(model)
    assert fed.round == 2 - validating and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    reference.set_weights(model, after[1])
    after[2] = reference.fedavg(model, clients, lambda: keras.optimizers.SGD(0.1))
    reference.assert_close(left, after[fed.round], 1e-6)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "a.kfed"
    trained().save(path)
    return path.read_bytes()


def load(tmp_path, content):
    (tmp_path / "b.kfed").write_bytes(content)
    return kf.FederatedModel.load(tmp_path / "b.kfed")


def rewritten(content, change, compression=zipfile.ZIP_STORED):
    """With other members, and a digest that is right for them, by the description in the docs."""
    with (
        zipfile.ZipFile(io.BytesIO(content)) as source,
        zipfile.ZipFile(out := io.BytesIO(), "w", compression) as target,
    ):
        members = {name: source.read(name) for name in source.namelist()}
        members["keras_fed.json"] = json.loads(members["keras_fed.json"])
        change(members)
        for name, member in members.items():
            target.writestr(name, json.dumps(member) if name == "keras_fed.json" else member)
        target.comment = b"sha256:" + b"0" * 64
    return out.getvalue()[:-64] + hashlib.sha256(out.getvalue()[:-64]).hexdigest().encode()


def test_a_truncated_or_altered_file_is_called_that(tmp_path, saved):
    assert load(tmp_path, rewritten(saved, lambda _: None)).round == 1
    for size in [*range(0, len(saved) - 100, 97)]:
        with pytest.raises(CheckpointError, match=f"is truncated: it ends after {size:,} bytes"):
            load(tmp_path, saved[:size])
    for at in [*range(0, len(saved), 23), *range(len(saved) - 100, len(saved))]:
        with pytest.raises(CheckpointError, match="altered or damaged"):
            load(tmp_path, saved[:at] + bytes([saved[at] ^ 4]) + saved[at + 1 :])
    with pytest.raises(CheckpointError, match="is truncated"):
        load(tmp_path, saved[:-1])


def test_a_newer_version_is_called_that(tmp_path, saved):
    with pytest.raises(CheckpointError, match=r"format version 4, which is newer.*Upgrade"):
        load(tmp_path, rewritten(saved, lambda members: members["keras_fed.json"].update(version=4)))


def npy(shape, dtype="<f4", data=b""):
    np.lib.format.write_array_header_2_0(out := io.BytesIO(), {"descr": dtype, "fortran_order": False, "shape": shape})
    return out.getvalue() + data


def test_a_declared_size_is_refused_before_it_is_allocated(tmp_path, saved):
    def huge_table(members):
        members["keras_fed.json"]["model"]["architecture"]["config"]["config"]["layers"][1]["config"]["input_dim"] = (
            2**40
        )

    files = [
        rewritten(saved, lambda members: members.update({"0.npy": npy((2**20, 2**10))})),
        rewritten(
            saved, lambda members: members.update({"0.npy": npy((2**23,), data=bytes(2**25))}), zipfile.ZIP_DEFLATED
        ),
        rewritten(saved, huge_table),
    ]
    tracemalloc.start()
    try:
        for content in files:
            with pytest.raises(CheckpointError, match=r"declares .* hold"):
                load(tmp_path, content)
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()


def test_nothing_in_a_file_is_run(tmp_path, saved):
    def with_code(members):
        layer = keras.saving.serialize_keras_object(keras.layers.Lambda(lambda x: x))
        members["keras_fed.json"]["model"]["architecture"]["config"]["config"]["layers"].append(layer)

    with pytest.raises(CheckpointError, match=r"(?i)lambda"):
        load(tmp_path, rewritten(saved, with_code))
    with pytest.raises(CheckpointError, match="allow_pickle"):
        load(tmp_path, rewritten(saved, lambda members: members.update({"0.npy": npy((1,), "|O", bytes(8))})))


def test_saving_keeps_permissions_and_closes_what_clients_keep(tmp_path, saved):
    def mode_after_saving(fed, before=None):
        if before is not None:
            path.chmod(before)
        fed.save(path)
        return path.stat().st_mode & 0o777

    path, personal = tmp_path / "a.kfed", kf.FederatedModel.from_keras(lookup(), local_weights="table")
    personal.fit({"a": pair([1], [1])}, **QUIET)
    assert [mode_after_saving(personal, before) for before in (None, 0o640, 0o644)] == [0o600, 0o640, 0o600]
    shared = load(tmp_path, saved)
    assert [mode_after_saving(shared, before) for before in (0o600, 0o664)] == [0o600, 0o664]
