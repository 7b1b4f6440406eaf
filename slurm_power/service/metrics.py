"""A metric, as a daemon hands it to `exporter`. The agent uses this too, so it does not import prometheus-client."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

PREFIX = "slurm_power_"


class Metric(NamedTuple):
    """Another thread reads it, so nothing in it may change afterwards."""

    name: str
    about: str
    values: Sequence[float]  # NaN is unknown, and is left out.
    labels: Mapping[str, Sequence[str]] = {}  # a column for each, as long as `values`
    kind: Literal["gauge", "counter"] = "gauge"


def gauge(name: str, about: str, value: float) -> Metric:
    return Metric(name, about, [value])


def gauge_by(label: str, name: str, about: str, values: Mapping[str, float]) -> Metric:
    """A gauge with one label, whose values are the keys of `values`."""
    return Metric(name, about, list(values.values()), {label: list(values)})
