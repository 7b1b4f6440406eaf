"""Every run of every job that sacct lists, with its nodes and how it ended. Requeued and running ones count too."""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from slurm_power.inputs.jobs import sacct
from slurm_power.inputs.jobs.layouts import SACCT_FIELDS, Batch, SacctLayout
from slurm_power.inputs.source import Source
from slurm_power.inputs.values import EPOCH_S, LOCAL_DATE
from slurm_power.slurm import hostlist
from slurm_power.text import quoted

FIELDS = "JobID,User,Account,Start,End,ElapsedRaw,State,AllocTRES,NodeList"
OPTIONS = ("--allocations", "--duplicates", "--parsable2")
EXPORT = f"sacct --allusers {' '.join(OPTIONS)} --starttime=now-90days --format={FIELDS}"
MAX_UNNAMED_NODES = 5_000_000  # summed over the runs of an export with no NodeList
_FIELDS = {field: SACCT_FIELDS[field] for field in ("start", "end", "run", "gpus", "user", "state")}
_FIELDS |= {name: name for name in ("cluster", "account", "nodelist", "failednode")} | {"job": "jobid jobidraw"}
_NEEDED = {
    "JobID": "jobid jobidraw",
    "Start": "start",
    "State": "state",
    "NodeList": "nodelist nnodes allocnodes alloctres",
    "End": "end elapsedraw elapsed",
}


class Attempt(NamedTuple):
    job: str
    cluster: str
    user: str
    account: str
    state: str  # its first word, in capitals
    nodes: tuple[str, ...]
    failed_node: str  # from Slurm 23.02
    gpus: int
    started_s: float
    ended_s: float  # NaN if it still ran, for a time that is unknown
    has_zone: bool  # If not, its times were read as if in UTC.


class AttemptReader:
    def __init__(self, source: Source) -> None:
        if not (table := sacct.sacct_table(source, EXPORT, is_certain=True)):
            raise source.error(f"has no row of sacct's headings; export with: {EXPORT}")
        if missing := [field for field in _NEEDED if field not in table.fields(_NEEDED)]:
            raise table.lacks(*missing, step=f"export with: {EXPORT}")
        # Nodes are counted only for want of their names.
        counts = {} if table.first("nodelist") else {"nodes": "nnodes allocnodes alloctres"}
        self._layout, self._skipped = SacctLayout(table, _FIELDS | counts), table.skipped
        self._expand = functools.lru_cache(maxsize=2**16)(lambda text: tuple(hostlist.expand(text)))
        self._unnamed_nodes = 0

    def attempts(self) -> Iterator[Attempt]:
        """Rows that make no sense are left out, and the file is refused if they are many."""
        with self._layout.values.stopping_at_ambiguity():
            for batch in self._layout.batches():
                self._skipped.rows += len(batch.chunk.lines)
                yield from self._attempts_in(batch)
        self._skipped.check()

    def notes(self) -> list[str]:
        """What was left out or assumed, once the attempts have been read."""
        notes = self._skipped.notes()
        if "nodelist" not in self._layout.fields:
            notes.append(
                "The export has no NodeList, so each run counts as having nodes of its own. A node that jobs share "
                "counts once for each, as does its fault, and no lemon can show. Add NodeList to sacct's --format."
            )
        return notes

    def _attempts_in(self, batch: Batch) -> Iterator[Attempt]:
        chunk, fields, has_zone = batch.chunk, self._layout.fields, self._layout.values.time_kind != LOCAL_DATE
        start_s, end_s = batch.values("start"), batch.values("end")
        end_s = np.where(np.isnan(end_s), start_s + batch.values("run"), end_s)
        figures = start_s, end_s, np.clip(np.nan_to_num(batch.values("gpus")), 0, 10**7), batch.values("nodes")
        labels = map(batch.texts, ("job", "cluster", "user", "account", "state", "nodelist", "failednode"))
        for row, cells in enumerate(zip(chunk.lines, *(values.tolist() for values in figures), *labels, strict=True)):
            line, start, end, gpus, node_count, job, cluster, user, account, state, nodelist, failed_node = cells
            if math.isnan(start) or (nodelist.lower() in ("", "none assigned") and not node_count > 0):
                continue  # It never started.
            if not EPOCH_S[0] < start < EPOCH_S[1] or end < start - 3600 or end > EPOCH_S[1]:
                shown = ", ".join(chunk.shown(row, fields[time]) for time in ("start", "end", "run") if time in fields)
                self._skipped.add("have unusable times", 1, line, shown, "write them like 2026-03-01T08:00:05")
            elif nodes := self._named(line, nodelist) if nodelist else self._unnamed(line, job, node_count):
                end = start if end < start else end  # Local times can run backwards for an hour, when the clocks do.
                state = state.partition(" ")[0].upper()
                yield Attempt(job, cluster, user, account, state, nodes, failed_node, int(gpus), start, end, has_zone)

    def _named(self, line: int, nodelist: str) -> tuple[str, ...]:
        try:
            return self._expand(nodelist)
        except ValueError:
            self._skipped.add("have an unusable NodeList", 1, line, quoted(nodelist), f"export with: {EXPORT}")
            return ()

    def _unnamed(self, line: int, job: str, count: float) -> tuple[str, ...]:
        if self._unnamed_nodes + count > MAX_UNNAMED_NODES:
            why = f"has no NodeList, and its runs have over {MAX_UNNAMED_NODES:,} nodes in all; export with: {EXPORT}"
            raise self._layout.table.source.error(why)
        self._unnamed_nodes += int(count)
        return tuple(f"(node {number + 1} of job {job[:30]}, line {line})" for number in range(int(count)))
