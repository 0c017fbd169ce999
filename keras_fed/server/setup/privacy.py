"""Turns the `privacy` argument into an aggregator, and refuses the settings that would void its guarantee."""

from keras_fed.aggregation import Aggregator, Mean
from keras_fed.algorithms import payloads
from keras_fed.algorithms.algorithm import overrides
from keras_fed.backends.config import Config
from keras_fed.engines.secure.groups import GroupCohorts, Groups
from keras_fed.errors import ArgumentError
from keras_fed.privacy.dp_aggregator import DPAggregator
from keras_fed.privacy.ledger import Ledger
from keras_fed.server.selected_rows import SelectedRows
from keras_fed.server.setup.rule_choice import RuleChoice
from keras_fed.updates.transform import as_transform

_DEPENDS_ON_PAST = (
    "a client's update depends on the rounds in which it was sampled before, which the privacy accountant cannot "
    "describe"
)


def aggregator(
    config: Config, choice: RuleChoice, ledger: Ledger, selected: SelectedRows, groups: Groups | None
) -> Aggregator:
    """Returns the run's aggregator. Without `privacy`, that is the one that `aggregation` asks for."""
    if config.privacy is None:
        return choice
    for asked in choice.asked():
        if type(asked.rule) is not Mean or asked.clip is not None:
            raise ArgumentError(
                f"With `privacy`, the rule {'Clipped' if asked.clip else asked.name!r} would void the guarantee: the "
                'noise is fitted to a clipped, uniform mean with a fixed denominator. Use "auto" or "mean".'
            )
    if config.local:
        raise ArgumentError(f"With `local_weights`, {_DEPENDS_ON_PAST}. Use only one of `privacy` and `local_weights`.")
    for transform in map(as_transform, config.update_transforms):
        if transform.keeps_state:
            raise ArgumentError(
                f"With `privacy`, the transform {type(transform).__name__} would void the guarantee: it keeps state, "
                f"so {_DEPENDS_ON_PAST}. Leave it out, or if it keeps none, set its `keeps_state` to False."
            )
    if payloads.declared(config.algorithm) or overrides(config.algorithm, "server_update"):
        raise ArgumentError(
            f"With `privacy`, {type(config.algorithm).__name__} would void the guarantee: its payloads, and the counts "
            "that its server step gets, have no noise. Use FedAvg, FedProx or FedSGD."
        )
    cohorts = None if groups is None else GroupCohorts(groups, private=True)
    return DPAggregator(config.privacy, ledger, selected.by_position, cohorts)
