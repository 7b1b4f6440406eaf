"""How far the watchdog may go."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from slurm_power.config.types import CaseBlind, Count, Listed, PositiveCount, Seconds, Section

Remedy = Literal["reset", "reboot"]


class Watchdog(Section):
    """[The watchdog](../faults.md): its brakes, dead nodes, and the return to service."""

    max_drains: Count = Field(
        6, description="It drains at most this many nodes in `drain_window_s`, but for those that are certainly broken."
    )
    max_downs: Count = Field(
        2, description="It marks nodes DOWN for at most this many failures in `drain_window_s`. A rack is one."
    )
    drain_window_s: Seconds = Field(600, description="The period over which drains and dead nodes are counted.")
    max_drained_percent: Annotated[Count, Field(le=100)] = Field(
        20, description="It keeps at most this share of the nodes drained, or `max_drains` nodes if that is more."
    )
    max_requeues: Count = Field(5, description="It restarts one job at most this often in a day, and then holds it.")
    max_nodes_per_job: PositiveCount = Field(
        3, description="A job or array that meets the same fault on this many nodes within an hour is its likely cause."
    )
    keep_nodes_s: Seconds = Field(300, description="How long a requeued job keeps its healthy nodes while it waits.")
    stuck_s: Seconds = Field(600, description="A job that is not running again after this long raises an alert.")
    pulse_s: Seconds = Field(4, description="Time between an agent's signs of life.")
    silent_s: Seconds = Field(13, description="After this long without one, the node's slurmd is probed.")
    down_may_kill: bool = Field(False, description="Mark a dead node DOWN even if that kills a job for good.")
    end_stranded_steps: bool = Field(True, description="End a requeued job's empty steps that wait for a lost node.")
    auto_return: bool = Field(True, description="Return a node to service once it shows a repair.")
    probation_s: Seconds = Field(300, description="How long it must then stay well; doubled for each relapse.")
    max_strikes: PositiveCount = Field(3, description="A node drained this often in 30 days stays out until `release`.")
    remedies: Annotated[tuple[Annotated[Remedy, CaseBlind], ...], Listed] = Field(
        (), description="What it may try on a drained node once that is empty: `reset` (the GPU), `reboot`, or both."
    )

    @model_validator(mode="after")
    def _silence_outlasts_lost_heartbeats(self) -> Self:
        if self.silent_s < 3 * self.pulse_s:
            raise ValueError(f"silent_s is {self.silent_s:g}; make it at least {3 * self.pulse_s:g} (3 x pulse_s)")
        return self
