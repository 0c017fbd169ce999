"""Moved. This goes when its users have followed."""
# ruff: noqa

from keras_fed.engines.secure.work import AdaptWork as Surveying
from keras_fed.engines.secure.work import ModelWork as Running
from keras_fed.engines.secure.work import ReadingWork
