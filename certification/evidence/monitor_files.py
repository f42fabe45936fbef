"""Telling whether the episodes in a Stable-Baselines3 `monitor.csv` ran one after another.

`VecMonitor` writes episodes as they end, so short ones come first and long ones are missing at the end. A row holds an
episode's length and the time at which it ended. If episodes take turns, the time between rows grows with the length.
"""

import numpy as np

from spar.arrays import Array

_LONGER, _SLACK, _MOST_ROWS = 1.5, 0.9, 2000


def ran_side_by_side(lengths: Array, times: Array) -> bool:
    if len(lengths) < 3 or lengths.min() == lengths.max():  # with one length, no order favours any return
        return False
    lengths, gaps = lengths[1:_MOST_ROWS], np.diff(times[:_MOST_ROWS])
    if (gaps < 0).any():  # several runs' files, one after another
        lengths, gaps = lengths[gaps >= 0], gaps[gaps >= 0]
    longer = lengths[:, None] >= _LONGER * lengths
    quicker = longer & (gaps[:, None] < _SLACK * gaps)
    impossibly_quick = (lengths >= np.median(lengths)) & (gaps < 0.2 * np.quantile(gaps, 0.5))
    in_one_instant = gaps < 1e-3 * gaps.mean() * lengths / lengths.mean()
    too_quick = impossibly_quick.mean() > 0.05 or in_one_instant.mean() > 0.05
    return bool(too_quick or quicker.sum() > max(0.12 * longer.sum(), 3))
