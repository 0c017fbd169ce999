"""Moved. This goes when its users have followed."""
# ruff: noqa

from keras_fed.engines.secure import checks
from keras_fed.engines.secure.checks import InGroups, single_clients


def check(config, choice):  # type: ignore
    checks.check(config, [(asked.name, asked.rule) for asked in choice.asked()])
