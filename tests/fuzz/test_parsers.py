"""Damaged input gives a sound value, or a short message that is safe to print. `make fuzz` tries many more cases."""

import io
import math
import tempfile
from pathlib import Path

import numpy as np
import pytest

from slurm_power import units
from slurm_power.errors import SlurmPowerError
from slurm_power.faults.log_parser import LogParser, conclusion, faults_in
from slurm_power.inputs.jobs.read import read_trace
from slurm_power.inputs.saved_log import SavedLog
from slurm_power.slurm import hostlist
from slurm_power.slurm.parse_text import gpu_count
from slurm_power.wire.messages import Finding, decode, encode
from tests.agent.test_classifier import MESSAGES, PREFIXES
from tests.cli.test_triage import SAVED
from tests.fuzz.mutate import damaged, damaged_text
from tests.traces.test_sacct_json import job, reply, wrapped
from tests.traces.test_source import SEEDS

NOW = 1_772_528_400


def read_hosts(text):
    try:
        hosts = hostlist.expand(text)
    except ValueError as error:
        raise SlurmPowerError(error) from None
    assert len(hosts) <= hostlist.MAX_HOSTS
    assert set(hostlist.expand(hostlist.fold(hosts[:1000]))) == set(hosts[:1000])


def read_tres(text):
    assert 0 <= gpu_count(text) < 2**128


def read_units(text):
    for parse, show in (
        (units.parse_power_w, units.format_power),
        (units.parse_duration_s, lambda seconds: units.format_instant(NOW + seconds)),
        (lambda text: units.parse_instant(text, NOW), units.format_instant),
        (lambda text: units.parse_start(text, NOW), units.format_instant),
    ):
        try:
            value = parse(text)
        except ValueError as error:
            check_message(error)
        else:
            assert math.isfinite(value)
            assert show(value)


def read_log(data):
    faults = faults_in(LogParser().scan(SavedLog(io.BufferedReader(io.BytesIO(data)), "log").lines()), {})
    assert conclusion(faults).isprintable()
    assert all(fault.count > 0 and fault.code.isascii() for fault in faults)


def read_log_line(data):
    """A finding that cannot be sent would be lost."""
    for fault in faults_in(LogParser().scan([data.decode(errors="replace")]), {}):
        facts = {key: getattr(fault, key) for key in ("code", "meaning", "action", "evidence", "pci", "count")}
        finding = Finding(node="n1", time=NOW, **facts)
        assert len(encode(finding)) < 4000
        assert decode(encode(finding), Finding) == finding


def read_jobs(data):
    with tempfile.NamedTemporaryFile() as file:
        file.write(data)
        file.flush()
        trace = read_trace(Path(file.name))
    assert np.all((trace.submit_s >= 0) & (trace.submit_s < 1e10) & (trace.run_s >= 0) & (trace.run_s < 2e8))
    assert np.all((trace.gpus > 0) & (trace.gpus < 2**31) & (trace.nodes >= 0) & (trace.nodes < 2**31))
    assert not np.any((trace.limit_s <= 0) | np.isinf(trace.limit_s))
    assert all(text.isprintable() for text in (*trace.notes, *(skipped.first for skipped in trace.skipped)))


def check_message(error):
    assert str(error).isprintable()
    assert len(str(error)) < 1000
    assert "; " in str(error), "no next step"


HOSTS = ["gpu[01-04,07]", "r[1-2]n[08-11]-ib,head", "n3,n1 n10"]
TRES = ["cpu=8,gres/gpu:a100=1,gres/gpu=1", "gpu:h100:2(IDX:0,3),shard:a40:40(0/200)", "gres:gpu:2", "gpu:3090:4"]
UNITS = ["450W", "2.5MW", "80%", "1h30m", "2weeks", "1-2:03:04", "now-2weeks", "2026-03-01T08:00+01:00", "03/01-8:15pm"]
LINES = [prefix + message for prefix in PREFIXES for message in MESSAGES]
TRACES = [
    *SEEDS,
    reply(job(1), job(2, time={"limit": wrapped(5)}, het={"job_id": 2}, array={"job_id": 1})),
    "JobID|User|Submit|Eligible|Start|End|Elapsed|Timelimit|NNodes|State|AllocTRES\n"
    "7_1|ana|2026-03-01T08:00:00|2026-03-01T08:00:01|2026-03-01T08:00:05|2026-03-01T09:00:05|01:00:00|1-00:00:00|2|"
    "COMPLETED|cpu=8,gres/gpu:a100=4,gres/gpu=4,node=2\n",
    'Submit;Start;End;GPUs\n13.03.2026 08:00;13.03.2026 08:05;13.03.2026 09:00;"2,0"\n',
    "job_id,submit_time,duration,num_gpu\n1,0,60,1\n2,5,1.5e2,8\n",
]
CASES = {
    "hostlist": (read_hosts, lambda: damaged_text(HOSTS, 500)),
    "tres": (read_tres, lambda: damaged_text(TRES, 1000)),
    "units": (read_units, lambda: damaged_text(UNITS, 1000)),
    "kernel line": (read_log_line, lambda: damaged(LINES, 3000, max_run=8192)),
    "saved log": (read_log, lambda: damaged(list(SAVED.values()), 500)),
    "trace": (read_jobs, lambda: damaged(TRACES, 100)),
}


@pytest.mark.parametrize("name", CASES)
def test_damage_gives_a_sound_value_or_a_message(name):
    read, cases = CASES[name]
    for case in cases():
        try:
            try:
                read(case)
            except SlurmPowerError as error:
                check_message(error)
        except Exception as error:
            error.add_note(f"the input was {case!r}")
            raise
