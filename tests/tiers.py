"""Puts the variations of a test into the slow tier."""

import pytest


def quick(cases, *kept):
    """Returns the cases for `parametrize`, with all but the `kept` ones marked slow."""
    assert all(case in list(cases) for case in kept)
    return [case if case in kept else slow(case) for case in cases]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)
