"""Reads a job history in whichever layout it has."""

import re
from collections.abc import Callable, Collection
from pathlib import Path

from slurm_power.inputs import SEPARATORS
from slurm_power.inputs.jobs.assemble import Reading, assemble
from slurm_power.inputs.jobs.sacct import read_sacct
from slurm_power.inputs.jobs.sacct_json import read_sacct_json
from slurm_power.inputs.jobs.sacct_rows import EXPORT, sacct_headings
from slurm_power.inputs.jobs.source import Source, TraceError, open_source
from slurm_power.inputs.jobs.swf import is_swf, read_swf
from slurm_power.inputs.jobs.table import read_table, table_headings
from slurm_power.inputs.jobs.trace import Trace
from slurm_power.text import quoted

# With 2>&1, sacct's warnings come first.
_JSON = re.compile(r'(?:\s|sacct: .*\n)*(?=\{\s*["}]|\[\s*[{\]]|[{\[]\s*$)')
_FIXED_WIDTH = re.compile(r"(?m)^(?=.*\b(?:JobID|AllocTRES|ReqTRES)\b).*\n-{2,}(?: -{2,})+ *$")


def read_trace(path: Path, *, pools: Collection[str] = (), progress: Callable[[float], None] | None = None) -> Trace:
    """`pools` keeps only the jobs of those partitions or the like. `progress` gets the fraction read."""
    with open_source(path, progress) as source:
        trace = assemble(source.name, _reading(source), pools)
    if progress:
        progress(1.0)
    return trace


def json_start(source: Source) -> int | None:
    return match.end() if (match := _JSON.match(source.head)) else None


def refuse_fixed_width(source: Source, export: str) -> None:
    if match := _FIXED_WIDTH.search(source.head[:20_000]):
        why = f"this is sacct's fixed-width output, which cuts values short; export with: {export}"
        raise source.error(why, source.head.count("\n", 0, match.start()) + 1)


def _reading(source: Source) -> Reading:
    if (start := json_start(source)) is not None:
        return read_sacct_json(source, start)
    refuse_fixed_width(source, EXPORT)
    if headings := sacct_headings(source):
        return read_sacct(source, headings)
    if is_swf(source.head):
        return read_swf(source)
    if headings := table_headings(source):
        return read_table(source, headings)
    raise _unknown_layout(source)


def _unknown_layout(source: Source) -> TraceError:
    if not (match := re.search(r"(?m)^[^#\n].*", source.head)) or not source.head.strip(SEPARATORS + "\n "):
        return source.error("is empty; is it the right file?")
    step = "give sacct's output, SWF, or CSV with the headings submit, duration and gpus"
    if re.search(r"(?:billing|cpu)=[0-9]", source.head):
        step = f"export without --noheader: {EXPORT}"
    line = source.head.count("\n", 0, match.start()) + 1
    return source.error(f"{quoted(match[0])} is not a row of headings that lists jobs; {step}", line)
