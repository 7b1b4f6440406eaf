"""Every run of every job that sacct lists, with its nodes and how it ended. Requeued and running ones count too."""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from slurm_power.inputs.jobs import sacct
from slurm_power.inputs.jobs.layouts import without_placeholders
from slurm_power.inputs.jobs.sacct_json import sacct_json_table
from slurm_power.inputs.source import Source
from slurm_power.inputs.table import Chunk
from slurm_power.inputs.values import EPOCH_S, LOCAL_DATE, MISSING, Floats, ValueReader, each
from slurm_power.slurm import hostlist
from slurm_power.text import quoted

FIELDS = "JobID,User,Account,Start,End,ElapsedRaw,State,AllocTRES,NodeList"
OPTIONS = ("--allocations", "--duplicates", "--parsable2")
EXPORT = f"sacct --allusers {' '.join(OPTIONS)} --starttime=now-90days --format={FIELDS}"
MAX_UNNAMED_NODES = 5_000_000  # summed over the runs of an export with no NodeList
_LABELS = ("jobid jobidraw", "cluster", "user uid", "account", "state", "nodelist", "failednode")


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
        table = sacct_json_table(source) or sacct.sacct_table(source, EXPORT, is_certain=True)
        if not table:
            raise source.error(f"has no row of sacct's headings; export with: {EXPORT}")
        needs: dict[str, object] = {
            "JobID": table.first("jobid", "jobidraw"),
            "Start": table.first("start"),
            "State": table.first("state"),
            "NodeList": table.first("nodelist", "nnodes", "allocnodes", "alloctres"),
            "End": table.first("end", "elapsedraw", "elapsed"),
        }
        sacct.require_fields(table, needs, EXPORT)
        self._table = table
        self._values = ValueReader(table, has_dates=True, is_whole=True)
        self._expand = functools.lru_cache(maxsize=2**16)(lambda text: tuple(hostlist.expand(text)))
        self._has_node_names = table.first("nodelist") is not None
        self._unnamed_nodes = 0

    def attempts(self) -> Iterator[Attempt]:
        """Rows that make no sense are left out, and the file is refused if they are many."""
        with self._values.stopping_at_ambiguity():
            for chunk in sacct.without_steps(self._table):
                self._table.skipped.rows += len(chunk.lines)
                yield from self._attempts_in(chunk)
        self._table.skipped.check()

    def notes(self) -> list[str]:
        """What was left out or assumed, once the attempts have been read."""
        skipped = self._table.skipped.skipped()
        notes = [f"Left out: {skip.count:,} rows that {skip.reason}, the first at {skip.first}." for skip in skipped]
        if not self._has_node_names:
            notes.append(
                "The export has no NodeList, so each run counts as having nodes of its own. A node that jobs share "
                "counts once for each, as does its fault, and no lemon can show. Add NodeList to sacct's --format."
            )
        return notes

    def _attempts_in(self, chunk: Chunk) -> Iterator[Attempt]:
        first, values, size = self._table.first, self._values, len(chunk.lines)
        times = [column for column in (first("start"), first("end"), first("elapsedraw", "elapsed")) if column]
        start_s, end_s = values.instants_s(chunk.texts(times[0]), times[0]), np.full(size, MISSING)
        for column in times[1:]:
            if column.name == "end":
                end_s = values.instants_s(chunk.texts(column), column)
            else:
                end_s = np.where(np.isnan(end_s), start_s + values.durations_s(chunk.texts(column), column), end_s)
        gpus = np.zeros(size)
        for column in filter(None, map(first, ("alloctres", "allocgres", "reqtres"))):
            gpus = np.where(gpus == 0, each(chunk.texts(column), sacct.gpus_in), gpus)
        columns = (first(*names.split()) for names in _LABELS)
        labels = [without_placeholders(chunk.texts(column)) if column else [""] * size for column in columns]
        figures = start_s.tolist(), end_s.tolist(), np.clip(gpus, 0, 10**7).tolist(), self._node_counts(chunk).tolist()
        for row, (start, end, gpu_count, node_count, *texts) in enumerate(zip(*figures, *labels, strict=True)):
            job, cluster, user, account, state, nodelist, failed_node = texts
            if math.isnan(start) or (nodelist.lower() in ("", "none assigned") and not node_count > 0):
                continue  # It never started.
            line = chunk.lines[row]
            if not EPOCH_S[0] < start < EPOCH_S[1] or end < start - 3600 or end > EPOCH_S[1]:
                shown = ", ".join(chunk.shown(row, column) for column in times)
                self._table.skipped.add("have unusable times", 1, line, shown, "write them like 2026-03-01T08:00:05")
                continue
            nodes = self._named(line, nodelist) if nodelist else self._unnamed(line, job, node_count)
            if nodes:
                end = start if end < start else end  # Local times can run backwards for an hour, when the clocks do.
                state, has_zone = state.partition(" ")[0].upper(), values.time_kind != LOCAL_DATE
                yield Attempt(
                    job, cluster, user, account, state, nodes, failed_node, int(gpu_count), start, end, has_zone
                )

    def _node_counts(self, chunk: Chunk) -> Floats:
        """They are needed only for want of the nodes' names."""
        column = self._table.first("nnodes", "allocnodes", "alloctres")
        if self._has_node_names or not column:
            return np.zeros(len(chunk.lines))
        texts = chunk.texts(column)
        return each(texts, sacct.nodes_in) if column.name == "alloctres" else self._values.counts(texts, column)

    def _named(self, line: int, nodelist: str) -> tuple[str, ...]:
        try:
            return self._expand(nodelist)
        except ValueError:
            self._table.skipped.add("have an unusable NodeList", 1, line, quoted(nodelist), f"export with: {EXPORT}")
            return ()

    def _unnamed(self, line: int, job: str, count: float) -> tuple[str, ...]:
        if self._unnamed_nodes + count > MAX_UNNAMED_NODES:
            why = f"has no NodeList, and its runs have over {MAX_UNNAMED_NODES:,} nodes in all; export with: {EXPORT}"
            raise self._table.source.error(why)
        self._unnamed_nodes += int(count)
        return tuple(f"(node {number + 1} of job {job[:30]}, line {line})" for number in range(int(count)))
