"""The choice among the partitions, virtual clusters or tenants that one file holds."""

from collections import Counter, defaultdict
from collections.abc import Collection

import numpy as np

from slurm_power.inputs.jobs.batch import Batch, Mask, where
from slurm_power.inputs.jobs.source import TraceError
from slurm_power.text import printable, quoted

_MAX_LISTED = 30
_MAX_KNOWN = 10_000


class Pools:
    def __init__(self, wanted: Collection[str]) -> None:
        self._wanted = set(wanted)
        self._present: set[str] = set()
        self._jobs: dict[int, Counter[str]] = defaultdict(Counter)  # by column

    def chosen(self, batch: Batch) -> Mask:
        is_chosen = np.full(len(batch.places), not self._wanted)
        for column in batch.pools if self._wanted else ():
            # A job that is pending in several partitions lists them all.
            names = {name for name in set(column) if name in self._wanted or "," not in name}
            self._present |= names if len(self._present) < _MAX_KNOWN else names & self._wanted
            is_chosen |= where(column, self._wanted.__contains__)
        return is_chosen

    def count(self, batch: Batch, kept: Mask) -> None:
        for position, column in enumerate(batch.pools):
            if len(self._jobs[position]) < _MAX_KNOWN:
                self._jobs[position].update(
                    name for name, is_kept in zip(column, kept.tolist(), strict=True) if is_kept
                )

    def check(self, source: str) -> None:
        if unknown := sorted(self._wanted - self._present):
            names = _listed([printable(name, 60) for name in sorted(self._present) if name])
            step = f"choose from {names}" if names else "it names none, so choose none"
            raise TraceError(f"{source} has no pool {quoted(unknown[0])}; {step}")

    def notes(self) -> list[str]:
        notes = []
        for jobs in () if self._wanted else self._jobs.values():
            names = [f"{printable(name, 60)} ({count:,})" for name, count in jobs.most_common() if name]
            if len(names) > 1:
                notes.append(f"The jobs of {len(names):,} pools are taken together: {_listed(names)}.")
        return notes


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _MAX_LISTED:,} more" if names[_MAX_LISTED:] else ""
    return ", ".join(names[:_MAX_LISTED]) + more
