"""Launching the dense kernel."""

from typing import NamedTuple

import numpy as np


class DenseBias(NamedTuple):
    """Query `t` adds `factor * values[row[t], j - first_key[t]]` for key `j`, where that exists."""

    values: np.ndarray
    row: np.ndarray
    first_key: np.ndarray
    factor: float = 1.0


def attend_dense(*args, **kwargs):
    raise NotImplementedError
