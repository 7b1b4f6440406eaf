"""What the agents and the config say of each rating, with no meter."""

from dataclasses import dataclass

from slurm_power.dimmer.model import Array

# Fans and CPUs follow the GPUs. A node that goes to work adds at most this share of its declared overhead.
WAKING_SHARE = 0.25


@dataclass(frozen=True, kw_only=True)
class Telemetry:
    known_w: Array  # the GPUs whose draw was reported
    unreported_w: Array  # how much more those may draw by now
    unknown_w: Array  # the other GPUs, at their most
    expected_w: Array  # all GPUs, if every job peaked now
    declared_w: Array  # the most that is not a GPU
    working_w: Array  # the part of that which belongs to nodes at work
    due_w: Array  # the part that belongs to nodes at work, or whose jobs are loading or in a dip
    resting_w: Array  # each node's part, times the share of their limits that its GPUs do not use for jobs
    moved_w: Array  # what a rating that allows for a lost feed counts, and its meter does not see
