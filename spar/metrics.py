"""Combining the values that an episode's steps report for a metric."""

import numpy as np

from spar.arrays import Array
from spar.task import Metric


def aggregated(values: Array, owners: Array, count: int, metric: Metric) -> Array:
    """For each of `count` episodes, its value of the metric. `owners` has each value's episode, and NaN is no value.

    An episode that reports none gets the metric's default, or else NaN.
    """
    values, owners = values[reported := ~np.isnan(values)], owners[reported]
    reports = np.bincount(owners, minlength=count)
    if metric.aggregation == "max":
        np.maximum.at(result := np.full(count, -np.inf), owners, values)
    else:
        result = np.bincount(owners, values, count) / (np.maximum(reports, 1) if metric.aggregation == "mean" else 1)
    return np.where(reports, result, np.nan if metric.default is None else metric.default)
