"""One run of the job at one cap: the samples that were taken of it, and the result that they give. No I/O."""

import statistics
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from msgspec import Struct

from slurm_power.history.records import DIMMED_SOURCES
from slurm_power.units import format_duration

WARM_UP_SHARE = 0.2
MIN_STEPS = 3
MAX_OFF_CAP_SHARE = 0.02
_MAX_DRAW_OVER_CAP = 1.25  # as dimmerd judges it
_MAX_SAMPLES = 400
_MIN_ENERGY_SPAN_S = 1.9  # The recorder gives times to a tenth of a second.
# Nodes report their energy at different moments, so their sum is only good over many reports.
_MIN_READINGS_OF_MANY_NODES = 20

TrialOutcome = Literal["ok", "failed", "requeued", "dimmed", "cap_not_applied", "unrecorded", "too_short", "cancelled"]


class StepSample(NamedTuple):
    at: float
    steps: int
    blocked_s: float

    def rate_until(self, end: "StepSample") -> float:
        """Saves come by the clock, so a short run has one or none by chance. They are left out."""
        return (end.steps - self.steps) / (end.at - self.at - (end.blocked_s - self.blocked_s))


class EnergySample(NamedTuple):
    """The recorder's totals so far."""

    at: float
    energy_j: float | None
    dimmed_s: float
    off_cap_s: float  # at another limit, for any other reason


class TrialResult(Struct):
    outcome: TrialOutcome
    why: str = ""
    steps_per_s: float | None = None
    run_s: float | None = None  # only of a job that ran to its end
    draw_w: float | None = None
    is_draw_steady: bool = False  # else it is the whole run's average


_FAILURES = {
    "": TrialResult("unrecorded", "Slurm no longer knows how it ended"),
    "TIMEOUT": TrialResult("failed", "it ran out of time; a low cap is slower, so raise its --time"),
    "CANCELLED": TrialResult("cancelled", "somebody cancelled it"),
}


class Trial(Struct, kw_only=True):
    """It is stored in runs.json, so its fields keep their names."""

    cap_w: int
    number: int
    job_id: int
    state: str = "PENDING"  # Slurm's; empty if it has forgotten the job
    restarts: int = 0
    is_stopped: bool = False  # by us, once it had run long enough
    programs: dict[float, list[StepSample]] = {}  # by the time of their first step
    readings: list[EnergySample] = []
    report: dict[str, Any] | None = None
    result: TrialResult | None = None

    @property
    def steps(self) -> list[StepSample]:
        """Of the program that stepped for longest, since a script may also run a short test."""
        return max(self.programs.values(), key=lambda steps: steps[-1].at - steps[0].at, default=[])

    @property
    def ok_result(self) -> TrialResult | None:
        return self.result if self.result and self.result.outcome == "ok" else None

    @property
    def is_recorded(self) -> bool:
        return bool(self.report and all(attempt["has_ended"] for attempt in self.report["attempts"]))

    def add_step(self, first_at: float, latest: StepSample) -> None:
        if first_at in self.programs or len(self.programs) < _MAX_SAMPLES:
            steps = self.programs.setdefault(first_at, [StepSample(first_at, 1, 0)])
            if latest.steps > steps[-1].steps and latest.at > steps[-1].at:
                self.programs[first_at] = _thinned([*steps, latest])

    def add_report(self, report: Mapping[str, Any]) -> None:
        if not report["attempts"]:
            return
        self.report = {key: report[key] for key in ("mode", "energy_j", "energy_is_estimate", "limits", "attempts")}
        first, others = report["attempts"][0], self._other_limits()
        dimmed_s = sum(limit["seconds"] for limit in others if limit["source"] in DIMMED_SOURCES)
        off_cap_s = sum(limit["seconds"] for limit in others) - dimmed_s
        reading = EnergySample(first["started_at"] + first["seconds"], first["energy_j"], dimmed_s, off_cap_s)
        self.readings = _thinned([*(other for other in self.readings if other.at < reading.at), reading])

    def _other_limits(self) -> list[dict[str, Any]]:
        limits = self.report["limits"] if self.report else ()
        return [limit for limit in limits if limit["watts"] != self.cap_w or limit["source"] == "uncapped"]

    def early_failure(self) -> TrialResult | None:
        """A failure that makes the run useless however it ends, so that it can be cancelled at once."""
        attempts = self.report["attempts"] if self.report else []
        if self.restarts or any(attempt["attempt"] for attempt in attempts):
            cause = next((f" ({attempt['cause']})" for attempt in attempts if attempt["cause"]), "")
            return TrialResult("requeued", f"it was requeued{cause}, which spoils its timing")
        if self.report and self.report["mode"] != "enforce":
            why = f"the site's mode is {self.report['mode']} there, so no cap is set; ask for nodes that enforce caps"
            return TrialResult("cap_not_applied", why)
        if attempts and (cap_w := attempts[0]["cap_w"]) and cap_w != self.cap_w:
            why = f"it got {cap_w} W; keep within the GPU's range and the site's bounds, and check its own options"
            return TrialResult("cap_not_applied", why)
        return None

    def window(self, warm_up_s: float | None) -> tuple[StepSample, StepSample] | None:
        """From the end of the warm-up to the last step. All before the first step's end is always left out."""
        if not (steps := self.steps):
            return None
        first, last = steps[0], steps[-1]
        warm_at = first.at + (WARM_UP_SHARE * (last.at - first.at) if warm_up_s is None else warm_up_s)
        usable = [step for step in steps if last.steps - step.steps >= MIN_STEPS]
        start = next((step for step in usable if step.at >= warm_at), None)
        if warm_up_s is None and not start and usable:  # Nobody watched it, or it was over in a moment.
            start = usable[-1]
        return (start, last) if start and last.at - start.at > last.blocked_s - start.blocked_s else None

    def judge(self, warm_up_s: float | None) -> TrialResult:
        """The result of a run that has ended."""
        window = self.window(warm_up_s)
        if failure := self.early_failure() or self._failure_at_end(has_steps=bool(window)):
            return failure
        if not (self.report and self.readings):
            why = "the recorder has no record of it; ask for GPUs, as with --gres=gpu:8, or run `slurm-power doctor`"
            return TrialResult("unrecorded", why)
        attempt = self.report["attempts"][0]
        began_at, ended_at = attempt["started_at"], attempt["started_at"] + attempt["seconds"]
        span = (window[0].at, window[1].at) if window else (began_at, ended_at)
        if span[1] <= span[0]:
            return TrialResult("too_short", "it ended at once; give it more work")
        if failure := self._failure_off_cap(*span):
            return failure
        steady_w = self._steady_w(span[0], span[1], len(attempt["nodes"])) if window else None
        total_w = steady_w or (attempt["energy_j"] or 0) / max(attempt["seconds"], 0.1)
        draw_w = total_w / max(1, attempt["gpus"])
        if draw_w > _MAX_DRAW_OVER_CAP * self.cap_w:
            return TrialResult("cap_not_applied", f"its GPUs drew {draw_w:.0f} W each; tell the site's admin")
        return TrialResult(
            outcome="ok",
            steps_per_s=window[0].rate_until(window[1]) if window else None,
            run_s=attempt["seconds"] if self.state == "COMPLETED" and self.is_recorded else None,
            draw_w=draw_w or None,
            is_draw_steady=bool(steady_w),
        )

    def _failure_at_end(self, *, has_steps: bool) -> TrialResult | None:
        """Steps that were done count even if time ran out after them. A run time needs the whole job."""
        if has_steps and (self.is_stopped or self.state in ("COMPLETED", "TIMEOUT", "")):
            return None
        if self.state == "COMPLETED":
            why = "the recorder has no record of its end, so its run time is unknown; run `slurm-power doctor`"
            return None if self.is_recorded or not self.report else TrialResult("unrecorded", why)
        return _FAILURES.get(self.state) or TrialResult("failed", f"it ended as {self.state}; see its output")

    def _failure_off_cap(self, start_at: float, end_at: float) -> TrialResult | None:
        """Between the readings on either side of the span, so that a dimmed start-up does not count."""
        before = next((r for r in reversed(self.readings) if r.at <= start_at), EnergySample(0, None, 0, 0))
        after = next((r for r in self.readings if r.at >= end_at), self.readings[-1])
        allowed_s, others = MAX_OFF_CAP_SHARE * (end_at - start_at), self._other_limits()
        if (off_s := after.off_cap_s - before.off_cap_s) > allowed_s:
            limit = max((x for x in others if x["source"] not in DIMMED_SOURCES), key=lambda x: x["seconds"])
            why = {
                "external": f"its GPUs are held at {limit['watts']} W from outside, as by a BMC; try caps up to that",
                "uncapped": f"a GPU took no cap for {format_duration(off_s)}; use whole, healthy GPUs",
            }.get(limit["source"], f"it ran at {limit['watts']} W for {format_duration(off_s)}; use whole GPUs")
            return TrialResult("cap_not_applied", why)
        if (dimmed_s := after.dimmed_s - before.dimmed_s) > allowed_s:
            lowest_w = min(limit["watts"] for limit in others if limit["source"] in DIMMED_SOURCES)
            why = f"it was dimmed for {format_duration(dimmed_s)}, down to {lowest_w} W; try when its panel has room"
            return TrialResult("dimmed", why)
        return None

    def _steady_w(self, start_at: float, end_at: float, nodes: int) -> float | None:
        inside = [(r.at - start_at, r.energy_j) for r in self.readings if r.energy_j and start_at <= r.at <= end_at]
        least = 2 if nodes == 1 else _MIN_READINGS_OF_MANY_NODES
        if len(inside) < least or inside[-1][0] - inside[0][0] < _MIN_ENERGY_SPAN_S:
            return None
        times_s, energies_j = zip(*inside, strict=True)
        return max(0.0, statistics.linear_regression(times_s, energies_j).slope) or None


def _thinned(samples: list[Any]) -> list[Any]:
    """Drop the one whose loss leaves the smallest gap, so that a long run stays evenly covered."""
    if len(samples) <= _MAX_SAMPLES:
        return samples
    index = min(range(1, len(samples) - 1), key=lambda i: samples[i + 1].at - samples[i - 1].at)
    return samples[:index] + samples[index + 1 :]
