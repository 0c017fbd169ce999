"""What one client shows of a column, and what it does not."""

import dataclasses

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from keras_fed.data.statistics import summary


def of(counts, floor=10, asked=1, gaps=0):
    values = np.repeat(list(counts), list(counts.values()))
    gap = "" if values.dtype.kind == "U" else np.nan
    return summary.of(np.append(values, [gap] * gaps) if gaps else values, floor, asked)


def test_a_rare_category_takes_the_next_with_it():
    assert of({"a": 50, "b": 20, "c": 3}).categories == [["a", 50]]
    assert of({"a": 50, "b": 20, "c": 6, "d": 6}).categories == [["a", 50], ["b", 20]]
    assert of({"a": 50, "b": 3}).categories == []


def test_a_rare_outcome_does_not_show_in_the_mean():
    assert dataclasses.astuple(of({0: 197, 1: 3})) == ("number", 200, 0, None, None, [[None, None, 200]], [])
    assert of({0: 190, 1: 10}).mean == 0.05
    assert of({0: 195, 11.5: 1, 20.25: 1, 31: 1, 47: 1, 90: 1}).mean is None
    graded = of({1: 50, 2: 60, 3: 4})
    assert graded.bins == [[1, 1, 50], [1.5, None, 64]] and graded.mean is None


def test_a_few_gaps_do_not_show_in_any_total():
    for counts in {"a": 50, "b": 20}, {0: 50, 1: 20}:
        found = of(counts, gaps=3)
        assert (found.size, found.missing, sum(count for _, count in found.categories)) == (73, None, 73)
        assert found == of(counts, gaps=3) and of(counts, gaps=10).missing == 10
    assert dataclasses.astuple(of({1: 3}, gaps=70))[1:] == (0, None, None, None, [], None)


def test_no_min_count_shows_how_many_gaps_there_are():
    for counts in {"a": 50, "b": 47}, {0: 50, 1: 47}:
        own = dict(of(counts, gaps=3).categories)
        for asked in range(10, 101):
            found = of(counts, asked=asked, gaps=3)
            assert found.size == 100 and dict(found.categories) == dict(of(own, asked=asked).categories)


def test_moments_are_withheld_where_whole_counts_could_be_solved_for():
    counts = [11, 8, 7, 4, 4, 1, 1, 1]
    assert of(dict(zip([5, 10, 20, 25, 40, 50, 75, 100], counts, strict=True))).mean is None
    assert of(dict(enumerate([40, 30, 20, 9, 7, 6, 5, 3, 2, 1, 1, 1]))).mean is not None
    assert of(dict.fromkeys(np.random.default_rng(0).random(15), 1)).mean is not None
    assert of({2**60: 10, 2**60 + 1: 10}).categories == [[str(2**60), 10], [str(2**60 + 1), 10]]


def test_no_extreme_shows_and_an_outlier_does_not_cost_the_mean():
    found = of({**dict.fromkeys(range(20, 40), 12), 97: 1})
    assert found.mean == (12 * sum(range(20, 40)) + 97) / 241
    assert found.bins[-1][1] is None and max(edge or 0 for *edges, _ in found.bins for edge in edges) < 40


@settings(max_examples=200)
@given(st.dictionaries(st.integers(0, 40), st.integers(1, 30), min_size=1), st.integers(2, 12), st.integers(1, 40))
def test_every_count_has_enough_examples_and_asking_for_more_only_merges_them(counts, floor, asked):
    least, total = max(floor, asked), sum(counts.values())
    own, coarse = of(counts, floor), of(counts, floor, asked)
    assert all(count >= least for *_, count in coarse.bins) and (total < least or coarse.size == total)
    assert set(np.cumsum([each[2] for each in coarse.bins])) <= set(np.cumsum([each[2] for each in own.bins]))
    for low, high, count in coarse.bins:
        assert count == sum(n for v, n in counts.items() if (low is None or low <= v) and (high is None or v <= high))
    words = {f"w{value}": count for value, count in counts.items()}
    own, coarse = (dict(of(words, floor, each).categories or ()) for each in (1, asked))
    rest = total - sum(coarse.values())
    assert coarse.items() <= own.items() <= words.items() and min(coarse.values(), default=least) >= least
    assert not coarse or not rest or (rest >= least and len(words) - len(coarse) > 1)
