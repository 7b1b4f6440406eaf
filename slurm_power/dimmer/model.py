"""The data that passes between the steps of a decision, in the order in which it is made.

Most of these classes are tables, with an array for each column. Where a row is a rating, watts are the rating's
total. Elsewhere they are per GPU.
"""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Self

import numpy as np

from slurm_power.config.power import Dimmer
from slurm_power.dimmer.arrays import Array, TreeArrays
from slurm_power.dimmer.curve_tables import draw_at

# The cause of a low cap is the row of a rating, or one of these.
NO_CAUSE = -1
SILENT_PEER = -2  # The job has a node that dimmerd cannot reach.

NO_CURVE = -1

# Fans and CPUs follow the GPUs. A node that starts to work adds at most this share of its declared overhead.
WAKING_SHARE = 0.25


@dataclass(frozen=True, kw_only=True)
class NodeStates:
    """A row for each node. One that is neither live nor asleep is silent."""

    is_live: Array  # Its agent has reported within a lease period.
    is_asleep: Array  # Slurm has powered it down.
    is_taken_over: Array  # Its only lease is from this standby dimmerd.
    safe_w: Array
    fallback_w: Array  # the safe cap that it uses if it is silent, when it may have missed a curtailment


@dataclass(frozen=True, kw_only=True)
class Telemetry:
    """A row for each rating: what the agents and the config say about it, without any meter."""

    now_s: float
    settings: Dimmer
    budget_w: Array
    known_w: Array  # the draw of the GPUs that reported one
    unreported_w: Array  # how much more those GPUs may draw by now
    unknown_w: Array  # the most that the other GPUs can draw
    expected_w: Array  # the draw of all GPUs if every job peaked now
    declared_w: Array  # the overhead that the config declares, without that of nodes that are asleep
    working_w: Array  # the part of `declared_w` that belongs to working nodes
    due_w: Array  # the same, plus the nodes whose jobs are loading or writing a checkpoint
    resting_w: Array  # each node's declared overhead, times the share of their limits that its GPUs leave unused
    moved_w: Array  # the draw that would move here if the other feed were lost; the meter does not see it yet

    @cached_property
    def load_w(self) -> Array:
        """The rough size of the whole draw, by which tolerances are scaled."""
        load_w: Array = self.known_w + self.declared_w
        return load_w


@dataclass(frozen=True, kw_only=True)
class DeviceReading:
    """A row for each rating: what it draws, by its meter where that is believed, and otherwise by an estimate."""

    overhead_w: Array  # what to set aside when the device is full; caps are set from this
    average_w: Array  # over `window_s`
    latest_w: Array
    is_estimate: Array  # The average and the latest do not come from a meter alone.
    is_metered: Array  # Its device has a meter with no known problem.
    is_unread: Array  # It has a meter, which has never been read.
    measured_w: Array  # the latest draw with nothing assumed for silent nodes; NaN until a meter's first reading
    # The GPUs' own readings plus the least overhead that counts. A meter that reads low cannot hide these.
    least_average_w: Array
    least_latest_w: Array
    test_w: Array  # to take from the jobs for now, to see whether the meter follows
    meter_problems: dict[str, str]  # by device, why its meter is not believed

    @property
    def shown_w(self) -> Array:
        """The draw for status and history. It is NaN until a meter's first reading, when the worst is only assumed."""
        return np.where(np.isnan(self.measured_w), np.nan, self.latest_w)

    @property
    def certain_w(self) -> Array:
        """The draw for metrics. With no meter, a sum that lacks a silent node or an unreadable GPU is NaN too."""
        return np.where(self.is_metered | (self.latest_w - self.measured_w < 1), self.measured_w, np.nan)


@dataclass(frozen=True, kw_only=True)
class Ratings:
    """A row for each rating: its budget, and the watts that are not there to be shared out."""

    budget_w: Array
    usable_w: Array  # `trigger_percent` of the budget
    is_hot: Array  # Its average has reached `usable_w`, or its latest reading is over the budget.
    fixed_w: Array  # all that no lease changes: overhead, idle GPUs, and uncontrolled ones at their most
    sag_w: Array  # how far its jobs are below their peaks on average, checkpoints aside
    idle_draw_w: Array  # the idle GPUs' part of `fixed_w`
    ending_w: Array  # how much of that is above their floors, where a job has only just ended
    waking_w: Array  # how far the overhead may rise if they all start
    contested_w: Array  # what another dimmerd may have lent, unknown to this one
    has_silent: Array  # A node under it may be on its way to the safe cap.


@dataclass(frozen=True, kw_only=True)
class Loads:
    """A row for each set of GPUs that gets one cap: a job, a heterogeneous job, or jobs that share a GPU."""

    job_id: Array  # the lowest of its jobs' ids
    gpus: Array
    tier: Array  # a position in TIERS, after the rules on job size
    is_flexible: Array  # by its own tier, before those rules
    curve: Array  # a position in the config's curves, if all its GPUs have the same one
    min_w: Array
    floor_w: Array
    cap_w: Array  # the job's own cap, above which a lease changes nothing
    max_w: Array
    safe_w: Array
    lease_w: Array  # the lowest that any of its GPUs holds
    has_silent: Array
    is_dipping: Array  # It draws far less than usual, as during a checkpoint.
    is_new: Array  # It has not had its share yet.
    is_reported: Array  # False in a dry run for a load that is enforced, since the real decision reports that one


@dataclass(frozen=True, kw_only=True)
class Demand:
    """What the loads would draw under any caps. It has a row for each rating above each node of each load."""

    load: Array
    rating: Array
    gpus: Array  # a fraction, where the node has other feeds or phases
    cap_w: Array
    limit_w: Array
    held_w: Array  # the highest limit that they may have: a reduction counts only once it is acknowledged
    peak_w: Array
    rise: Array  # see `draw_at`
    fall: Array
    least_w: Array  # what GPUs that ignore their limit keep on drawing

    def only(self, chosen: Array) -> Self:
        rows = np.flatnonzero(chosen)
        if len(rows) == len(chosen):
            return self
        return type(self)(**{column.name: getattr(self, column.name).take(rows) for column in fields(self)})

    def draw_w(self, lease_w: Array) -> Array:
        """Each row's watts, given each row's lease."""
        obeying_w = draw_at(np.minimum(lease_w, self.cap_w), self.limit_w, self.peak_w, self.rise, self.fall)
        np.maximum(obeying_w, self.least_w, out=obeying_w)
        obeying_w *= self.gpus
        return obeying_w

    def by_rating(self, values: Array, ratings: int) -> Array:
        return np.bincount(self.rating, values, ratings).astype(float, copy=False)

    def total_w(self, lease_w: Array, ratings: int) -> Array:
        """Each rating's watts, given each load's lease."""
        return self.by_rating(self.draw_w(lease_w.take(self.load)), ratings)

    def mean_limit_w(self, ratings: int) -> Array:
        """The mean limit of each rating's busy GPUs, as read back from them. It is NaN where there are none."""
        gpus = self.by_rating(self.gpus, ratings)
        mean_w: Array = self.by_rating(self.gpus * self.limit_w, ratings) / np.where(gpus > 0, gpus, np.nan)
        return mean_w


@dataclass(frozen=True, kw_only=True)
class IdleGpus:
    # A row for each rating above each node that has idle GPUs.
    node: Array
    rating: Array
    gpus: Array
    # A row for each node.
    floor_w: Array
    max_w: Array
    lease_w: Array


@dataclass(frozen=True, kw_only=True)
class Snapshot:
    """Everything that one decision is made from."""

    tree: TreeArrays
    nodes: NodeStates
    reading: DeviceReading
    ratings: Ratings
    loads: Loads
    demand: Demand
    idle: IdleGpus
    members: Mapping[int, list[int]]  # by `Loads.job_id`, where a load may have several jobs
    is_starting: bool  # Within a lease period of its start, dimmerd does not know what is lent out.
    is_early: bool  # This is an extra decision between two intervals, which must not speed up a raise.
    is_dry_run: bool

    def jobs_of(self, load_job_id: int) -> list[int]:
        return self.members.get(load_job_id) or [load_job_id]


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The caps that were decided, and why."""

    # A row for each load.
    lease_w: Array
    target_w: Array  # where the lease is heading
    even_w: Array  # where it would be heading if no curve were known
    cause: Array  # the rating that holds the target below the job's own cap
    # A row for each node.
    idle_w: Array
    idle_cause: Array
    # A row for each rating.
    spare_w: Array  # what is left with every job at its floor
    short_w: Array  # what is still too much with every job at its floor
    stuck_w: Array  # what is still too much with every job as low as the site allows
