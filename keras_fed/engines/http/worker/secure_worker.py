"""Moved. This goes when its users have followed."""
# ruff: noqa

from keras_fed.engines.http.worker.secure import take_part
from keras_fed.engines.secure.work import MemberWork as Work
