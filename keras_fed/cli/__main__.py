"""Runs the `keras-fed` command as `python -m keras_fed.cli`."""

import sys

from keras_fed.cli import main

sys.exit(main())
