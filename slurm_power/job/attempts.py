"""Each attempt's summary: it is saved for the next attempt, sent to the recorder, and printed when a run ends."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import msgspec

from slurm_power.history.records import Ending, RunSummary
from slurm_power.job.folder import Progress, RunFolder
from slurm_power.job.policy import is_fruitless
from slurm_power.units import format_duration, format_energy

_MAX_GPUS = 10**7


def summarize(
    job_id: int, attempt: int, started_at: float, ended_at: float, ending: Ending, progress: Progress | None
) -> RunSummary:
    """The program's times come from another node's clock, so each span is clamped to the attempt's length."""
    seconds = max(0.0, ended_at - started_at)
    summary = RunSummary(job_id=job_id, attempt=attempt, started_at=started_at, seconds=seconds, ending=ending)
    if not progress:
        return summary

    def clamped(span_s: float) -> float:
        return round(min(seconds, max(0.0, span_s)), 3)

    safe_at = max(progress.saved_at, progress.first_step_at)
    is_clean = ending == "finished" or (progress.is_stopping and progress.saved_at_steps == progress.steps)
    lost_s = None
    if is_clean:
        lost_s = 0.0
    elif safe_at:
        lost_s = clamped(ended_at - safe_at)
    return msgspec.structs.replace(
        summary,
        steps=int(progress.steps) if progress.steps > 0 else None,
        flops_per_step=progress.flops_per_step if progress.flops_per_step > 0 else None,
        gpus=int(progress.gpus) if 0 < progress.gpus <= _MAX_GPUS else None,
        startup_s=clamped(progress.first_step_at - started_at) if progress.steps else None,
        blocked_s=clamped(progress.blocked_s),
        lost_s=lost_s,
    )


@dataclass(frozen=True)
class Attempt:
    folder: RunFolder
    summary: RunSummary
    progress: Progress | None
    is_recorded: bool

    @property
    def is_fruitless(self) -> bool:
        return is_fruitless(self.summary.ending, self.progress)

    def save(self, *, is_recorded: bool) -> None:
        self.folder.write("summary", {"summary": msgspec.to_builtins(self.summary), "is_recorded": is_recorded})


def earlier_attempts(folder: RunFolder, program: str, job_id: int) -> list[Attempt]:
    """Oldest first."""
    return [attempt for earlier in folder.earlier(program) if (attempt := _load_attempt(earlier, job_id))]


def _load_attempt(folder: RunFolder, job_id: int) -> Attempt | None:
    """An attempt that was killed, or whose node died, has saved no summary. It counts up to its last sign of life."""
    progress, saved = folder.progress(), folder.read("summary")
    try:
        if saved:
            return Attempt(folder, msgspec.convert(saved["summary"], RunSummary), progress, bool(saved["is_recorded"]))
        ended_at = max(os.stat(folder.path / "run.json").st_mtime, progress.at if progress else 0)
        summary = summarize(job_id, folder.attempt, folder.read("run")["started_at"], ended_at, "lost", progress)
    except (OSError, KeyError, TypeError, msgspec.ValidationError):
        return None
    return Attempt(folder, summary, progress, is_recorded=False)


_CAUSES = {
    "time_limit": "time limit",
    "preempted": "preemption",
    "node_fault": "node fault",
    "stopped": "outside",
    "lost": "outside",
}


def _cause(run: RunSummary, report: dict[str, Any] | None) -> str:
    """The recorder's cause comes first, since it names the fault."""
    attempts = report["attempts"] if report else ()
    known = next((a["cause"] for a in attempts if a["attempt"] == run.attempt and a["cause"]), None)
    return str(known or _CAUSES.get(run.ending, run.ending))


def _time_lost(runs: Sequence[RunSummary]) -> str | None:
    if all(run.lost_s is None for run in runs):
        return None
    parts = {
        "of unsaved work": sum(run.lost_s or 0 for run in runs),
        "starting again": sum(run.seconds if run.startup_s is None else run.startup_s for run in runs[1:]),
        "between attempts": sum(
            max(0, after.started_at - before.started_at - before.seconds) for before, after in pairwise(runs)
        ),
        "in saves": sum(run.blocked_s or 0 for run in runs),
    }
    shown = ", ".join(f"{format_duration(seconds)} {what}" for what, seconds in parts.items() if seconds >= 0.05)
    return f"time lost {format_duration(sum(parts.values()))}" + (f": {shown}" if shown else "")


def summary_lines(runs: Sequence[RunSummary], report: dict[str, Any] | None, *, has_gpus: bool) -> list[str]:
    """`runs` ends with this attempt. `report` is the recorder's, of the whole job so far."""
    restarts = runs[-1].attempt
    causes = ", ".join(dict.fromkeys(_cause(run, report) for run in runs[:-1]))
    line = "1 restart" if restarts == 1 else f"{restarts or 'no'} restarts"
    if causes:
        line += f" ({causes})"
    if report and report["energy_j"] is not None:
        energy = f"GPU energy about {format_energy(report['energy_j'])}"
        line = f"{energy}; dimmed for {format_duration(report['dimmed_s'])}; {line}"
    elif has_gpus:
        why = "not yet reported" if report else "unknown (no record)"
        line = f"GPU energy and time dimmed {why}; {line}"
    time_lost = _time_lost(runs)
    return [line, time_lost] if time_lost else [line]
