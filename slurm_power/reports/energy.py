"""The energy report, as its JSON has it. No I/O."""

import bisect
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from slurm_power.history.period import JobRun
from slurm_power.reports import timeline
from slurm_power.reports.history import History, user_name

_SUMMED = ("gpu_s", "unmetered_gpu_s", "dimmed_s", "dimmed_gpu_s")


def energy(history: History) -> dict[str, Any]:
    jobs = [row for stints in history.jobs if (row := _job_row(stints, history.since, history.until))]
    total = _total(jobs)
    notes = list(history.notes)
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


def _share_within(stint: JobRun, since: float, until: float) -> float:
    """A record has only totals, so an attempt that crosses the period's edge is shared out by time."""
    if since <= stint.started_at < until and stint.ended_at <= until:
        return 1.0
    seconds = min(stint.ended_at, until) - max(stint.started_at, since)
    return seconds / (stint.ended_at - stint.started_at) if seconds > 0 else 0.0


def _job_row(stints: Sequence[JobRun], since: float, until: float) -> dict[str, Any] | None:
    energy_j, is_estimate, attempts = None, False, 0
    seconds = gpu_s = metered_gpu_s = dimmed_s = dimmed_gpu_s = 0.0
    for stint in stints:
        if not (share := _share_within(stint, since, until)):
            continue
        attempts += 1
        seconds += share * (stint.ended_at - stint.started_at)
        gpu_s += share * stint.gpu_s
        metered_gpu_s += share * stint.metered_gpu_s
        dimmed_s += share * stint.dimmed_s
        dimmed_gpu_s += share * min(stint.dimmed_s * stint.gpus, stint.gpu_s)
        if stint.energy_j is not None:
            energy_j = (energy_j or 0) + share * stint.energy_j
            is_estimate |= stint.is_estimate or share < 1
    if not attempts:
        return None
    last = stints[-1]
    return {
        "job_id": last.label,
        "user": user_name(last.uid),
        "account": last.account or None,
        "started_at": stints[0].started_at,
        "has_ended": last.has_ended,
        "attempts": attempts,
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
    step, starts = timeline.steps(history.since, history.until)
    edges = [history.since, *starts[1:], history.until]
    known_j: dict[int, float] = defaultdict(float)
    gpu_s, dimmed_gpu_s = [0.0] * len(starts), [0.0] * len(starts)
    for stint in (stint for stints in history.jobs for stint in stints):
        first = max(0, bisect.bisect_right(starts, stint.started_at) - 1)
        for n in range(first, bisect.bisect_right(starts, stint.ended_at)):
            share = _share_within(stint, edges[n], edges[n + 1])
            gpu_s[n] += share * stint.gpu_s
            dimmed_gpu_s[n] += share * min(stint.dimmed_s * stint.gpus, stint.gpu_s)
            if share and stint.energy_j is not None:
                known_j[n] += share * stint.energy_j
    rows = [
        {"at": at, "energy_j": known_j.get(n, None if gpu_s[n] else 0.0), "gpu_s": gpu_s[n], "dimmed_gpu_s": dimmed}
        for n, (at, dimmed) in enumerate(zip(starts, dimmed_gpu_s, strict=True))
    ]
    return {"timeline_step": step, "timeline": rows}
