"""Computes the energy report, as the dict that --json prints. No I/O."""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from slurm_power.history.period import AttemptUsage
from slurm_power.history.records import user_name
from slurm_power.reports.history import History
from slurm_power.reports.model import timeline_steps

_SUMMED = ("gpu_s", "unmetered_gpu_s", "dimmed_s", "dimmed_gpu_s")


def energy_report(history: History) -> dict[str, Any]:
    jobs = [row for attempts in history.jobs if (row := _job_row(attempts, history.since, history.until))]
    total, notes = _total(jobs), list(history.notes)
    if unknown := sum(bool(job["unmetered_gpu_s"]) or job["energy_j"] is None for job in jobs):
        notes.append(f"The energy of {unknown:,} of the jobs is unknown, in whole or in part, and is in no sum.")
    return {
        "source": history.source,
        "since": history.since,
        "until": history.until,
        "job_count": total.pop("jobs"),
        **total,
        "accounts": _groups(jobs, "account"),
        "users": _groups(jobs, "user"),
        "jobs": _largest_first(jobs),
        **_timeline(history),
        "notes": notes,
    }


def _share_within(attempt: AttemptUsage, since: float, until: float) -> float:
    """A record has only totals, so an attempt that crosses the period's edge is shared out by time."""
    if since <= attempt.started_at < until and attempt.ended_at <= until:
        return 1.0
    seconds = min(attempt.ended_at, until) - max(attempt.started_at, since)
    return seconds / (attempt.ended_at - attempt.started_at) if seconds > 0 else 0.0


def _job_row(attempts: Sequence[AttemptUsage], since: float, until: float) -> dict[str, Any] | None:
    energy_j, is_estimate, count = None, False, 0
    seconds = gpu_s = metered_gpu_s = dimmed_s = dimmed_gpu_s = 0.0
    for attempt in attempts:
        if not (share := _share_within(attempt, since, until)):
            continue
        count += 1
        seconds += share * (attempt.ended_at - attempt.started_at)
        gpu_s += share * attempt.gpu_s
        metered_gpu_s += share * attempt.metered_gpu_s
        dimmed_s += share * attempt.dimmed_s
        dimmed_gpu_s += share * min(attempt.dimmed_s * attempt.gpus, attempt.gpu_s)
        if attempt.energy_j is not None:
            energy_j = (energy_j or 0) + share * attempt.energy_j
            is_estimate |= attempt.is_estimate or share < 1
    if not count:
        return None
    last = attempts[-1]
    return {
        "job_id": last.label,
        "user": user_name(last.uid),
        "account": last.account or None,
        "started_at": attempts[0].started_at,
        "has_ended": last.has_ended,
        "attempts": count,
        "gpus": last.gpus,
        "cap_w": last.cap_w,
        "run_s": seconds,
        "gpu_s": gpu_s,
        "energy_j": energy_j,
        "energy_is_estimate": is_estimate,
        "unmetered_gpu_s": round(max(0, gpu_s - metered_gpu_s), 3),
        "mean_gpu_w": energy_j / metered_gpu_s if energy_j is not None and metered_gpu_s else None,
        "dimmed_s": dimmed_s,
        "dimmed_gpu_s": dimmed_gpu_s,
        "dimmed_share": dimmed_gpu_s / gpu_s if gpu_s else None,
    }


def _total(jobs: Sequence[dict[str, Any]]) -> dict[str, Any]:
    known_j = [job["energy_j"] for job in jobs if job["energy_j"] is not None]
    sums = {key: sum(job[key] for job in jobs) for key in _SUMMED}
    metered_gpu_s = sums["gpu_s"] - sums["unmetered_gpu_s"]
    return {
        "jobs": len(jobs),
        "energy_j": sum(known_j) if known_j else None,
        "energy_is_estimate": any(job["energy_is_estimate"] for job in jobs),
        "mean_gpu_w": sum(known_j) / metered_gpu_s if known_j and metered_gpu_s > 0 else None,
        **sums,
        "dimmed_share": sums["dimmed_gpu_s"] / sums["gpu_s"] if sums["gpu_s"] else None,
    }


def _groups(jobs: Iterable[dict[str, Any]], key: str) -> list[dict[str, Any]]:
    groups: dict[str | None, list[dict[str, Any]]] = defaultdict(list)
    for job in jobs:
        groups[job[key]].append(job)
    return _largest_first({key: name} | _total(group) for name, group in groups.items())


def _largest_first(rows: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    return sorted(rows, key=lambda row: -1 if row["energy_j"] is None else row["energy_j"], reverse=True)


def _timeline(history: History) -> dict[str, Any]:
    step, starts = timeline_steps(history.since, history.until)
    edges = [history.since, *starts[1:], history.until]
    known_j: dict[int, float] = defaultdict(float)
    gpu_s, dimmed_gpu_s = [0.0] * len(starts), [0.0] * len(starts)
    for attempt in itertools.chain.from_iterable(history.jobs):
        first = max(0, bisect.bisect_right(starts, attempt.started_at) - 1)
        for n in range(first, bisect.bisect_right(starts, attempt.ended_at)):
            share = _share_within(attempt, edges[n], edges[n + 1])
            gpu_s[n] += share * attempt.gpu_s
            dimmed_gpu_s[n] += share * min(attempt.dimmed_s * attempt.gpus, attempt.gpu_s)
            if share and attempt.energy_j is not None:
                known_j[n] += share * attempt.energy_j
    rows = [
        {"at": at, "energy_j": known_j.get(n, None if gpu_s[n] else 0.0), "gpu_s": gpu_s[n], "dimmed_gpu_s": dimmed}
        for n, (at, dimmed) in enumerate(zip(starts, dimmed_gpu_s, strict=True))
    ]
    return {"timeline_step": step, "timeline": rows}
