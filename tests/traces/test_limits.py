"""Input with no end is refused soon, and in little memory, by every reader."""

import gzip
import io
import itertools
import sys
import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import pytest

from slurm_power.curves.sheet import read_curve
from slurm_power.errors import SlurmPowerError
from slurm_power.inputs import saved_log
from slurm_power.inputs.jobs.read import read_trace
from slurm_power.inputs.series import read as series
from slurm_power.planning.schedule.tables import import_schedule
from slurm_power.reports import fault_trace

READERS = {
    "jobs": (read_trace, b"submit,duration,gpus\n"),
    "series": (lambda path: series.read_recording(path, series.SeriesOptions()), b"time,watts\n"),
    "curve": (read_curve, b"cap_w,throughput\n"),
    "schedule": (import_schedule, b"name,budget\n"),
    "faults": (fault_trace._read, b"node,start\n"),
}


class Endless(io.RawIOBase):
    def __init__(self, start, repeated):
        self._pieces = itertools.chain([start], itertools.repeat(repeated * (1 + 4000 // len(repeated))))
        self._rest = b""

    def readable(self):
        return True

    def readinto(self, buffer):
        data = self._rest or next(self._pieces)
        piece, self._rest = data[: len(buffer)], data[len(buffer) :]
        buffer[: len(piece)] = piece
        return len(piece)


@pytest.fixture
def refusal_of_endless(monkeypatch):
    def refusal(read, start, repeated):
        monkeypatch.setattr(sys, "stdin", SimpleNamespace(buffer=io.BufferedReader(Endless(start, repeated))))
        tracemalloc.start()
        try:
            with pytest.raises(SlurmPowerError) as caught:
                read(Path("-"))
            assert tracemalloc.get_traced_memory()[1] < 100e6
        finally:
            tracemalloc.stop()
        return str(caught.value)

    return refusal


@pytest.mark.parametrize("kind", READERS)
def test_an_endless_line(refusal_of_endless, kind):
    message = refusal_of_endless(*READERS[kind], b"1")
    assert "line is longer than" in message or "is larger than 1 MB" in message


@pytest.mark.parametrize("kind", READERS)
def test_a_gzip_bomb(refusal_of_endless, kind):
    read, headings = READERS[kind]
    message = refusal_of_endless(read, gzip.compress(headings), gzip.compress((b" " * 65_535 + b"\n") * 16))
    assert "unpacks to more than" in message or "is larger than" in message


@pytest.mark.parametrize(
    ("start", "repeated", "words"),
    [(b'{"jobs":[{"steps":[', b"1,", "2,000,000 values"), (b'{"jobs":[{"steps":', b"[", "is not JSON as sacct")],
)
def test_a_json_value_with_no_end(refusal_of_endless, start, repeated, words):
    assert words in refusal_of_endless(read_trace, start, repeated)


def test_a_kernel_log_with_one_endless_line(refusal_of_endless, monkeypatch):
    monkeypatch.setattr(saved_log, "MAX_SKIPPED_BYTES", 2**21)
    message = refusal_of_endless(lambda _: list(saved_log.SavedLog(sys.stdin.buffer, "log").lines()), b"x", b"x")
    assert "has a line of over 2 MB" in message


def test_too_many_series(tmp_path, monkeypatch):
    monkeypatch.setattr(series, "MAX_SERIES", 2)
    (tmp_path / "p.csv").write_text("time,a,b,d\n1,1,1,1\n")
    with pytest.raises(SlurmPowerError, match="more than 2 series"):
        READERS["series"][0](tmp_path / "p.csv")
