import sys

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

import keras_fed as kf
from tests.models import lookup, pair, scalar, towards


@pytest.fixture
def ax():
    yield plt.subplots()[1]
    plt.close("all")


def test_history_puts_validation_at_its_rounds(ax):
    fed, clients = kf.FederatedModel.from_keras(scalar()), [towards(2)]
    fed.fit(clients, verbose=0)
    assert (
        kf.plot.history(fed.fit(clients, rounds=4, validation_data=clients, validation_freq=2, verbose=0), ax=ax) is ax
    )
    assert {line.get_label(): list(line.get_xdata()) for line in ax.lines} == {"loss": [2, 3, 4, 5], "val_loss": [2, 4]}
    with pytest.raises(kf.Error, match="Did you mean 'loss'"):
        kf.plot.history({"loss": [1]}, "los")


def test_sizes_labels_and_spread_count_every_client(ax):
    clients = [towards(0, 1, 1), towards(1), towards(*[0] * 99)]
    assert sum(bar.get_height() for bar in kf.plot.client_sizes(clients).patches) == 3
    assert [[bar.get_height() for bar in bars] for bars in kf.plot.labels(clients, ax=ax).containers] == [
        [1, 0, 99],
        [2, 1, 0],
    ]
    spread = kf.plot.client_metric(pd.DataFrame({"mae": [1, 2, 9, np.nan]}), "mae")
    assert sum(bar.get_height() for bar in spread.patches) == 3 and spread.lines[0].get_label() == "median 2"


def test_padding_gives_the_cells_that_a_sampler_leaves(ax):
    clients = [([np.ones(n) for n in (1, 9, 1, 9)], np.zeros(4))]
    titles = [
        kf.plot.padding(clients, batch_size=2, sampler=s).get_title()
        for s in (kf.samplers.Sequential(), kf.samplers.BucketByLength())
    ]
    assert titles == ["1.80 cells per real one", "1.00 cells per real one"]


def test_row_readers_counts_clients_not_examples(ax):
    clients = [pair([1, 1, 1, 2], [0] * 4), pair([2, 3], [0] * 2), pair([2], [0])]
    (line,) = kf.plot.row_readers(kf.FederatedModel.from_keras(lookup()), clients, "table", ax=ax).lines
    assert list(line.get_ydata()) == [3, 1, 1] and line.get_label() == "table: 3 of 10 rows are read"


def test_names_stay_text():
    name = "_$a_$"  # as a formula, it cannot be drawn, and a legend would leave it out
    frame = pd.DataFrame({name: [1.0, 2.0]})
    legends = {
        kf.plot.history({name: [1, 2]}, name): [name],
        kf.plot.compare({name: frame}, name): [name],
        kf.plot.labels({name: (np.ones(2), np.array(["$10_$20", name]))}): ["$10_$20", name],
        kf.plot.client_metric(frame, name): ["median 1.5"],
    }
    for ax, expected in legends.items():
        ax.figure.canvas.draw()
        assert [text.get_text() for text in ax.get_legend().get_texts()] == expected
    plt.close("all")


def test_without_matplotlib_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(ImportError, match='extra "plot"'):
        kf.plot.client_sizes([towards(1)])


def test_compare_draws_the_mean_and_spread_of_seeds_against_rounds_or_bytes():
    def seed(*losses):
        return pd.DataFrame({"val_loss": losses, "download_bytes": 30, "upload_bytes": 10})

    runs = {"_$a$": [seed(np.nan, 1, 2), seed(np.nan, 3, 6, 9)], "b": seed(5, 4)}
    ax = kf.plot.compare(runs, "val_loss")
    assert [line.get_xydata().tolist() for line in ax.lines] == [[[2, 2], [3, 4]], [[1, 5], [2, 4]]]
    (band,) = ax.collections
    assert set(band.get_paths()[0].vertices[:, 1].round(3)) == {0.586, 3.414, 1.172, 6.828}
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["_$a$", "b"]
    assert ax.legend(loc="lower right").get_texts()[-1].get_text() == "b"  # as a user moves it
    assert kf.plot.compare(runs, "val_loss", x="bytes").lines[0].get_xdata().tolist() == [80, 120]
    with pytest.raises(kf.errors.ArgumentError, match=r"There is no 'loss'. A history of '_.a.' has"):
        kf.plot.compare(runs, "loss")
