import bz2
import gzip
import io
import lzma
import os
import sys
import tarfile
import threading
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import slurm_power.inputs.source as source
from slurm_power.errors import SlurmPowerError
from slurm_power.inputs import skipped
from slurm_power.inputs.jobs import read as job_reader
from slurm_power.inputs.jobs.read import read_trace

TEXT = "submit,duration,gpus,user\n10,60,1,Zoë\n15,90,8,Zoé\n"
JOBS = [(0, 60, 1), (5, 90, 8)]
LONG = "submit,duration,gpus\n" + "".join(f"{n},{n * 7919 % 10_007},1\n" for n in range(9000))


@pytest.mark.parametrize(
    "pack",
    [bytes, gzip.compress, bz2.compress, lzma.compress, lambda data: gzip.compress(data[:9]) + gzip.compress(data[9:])],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_packing_encoding_and_line_ends_make_no_difference(read, jobs, pack, encoding, line_end):
    trace = read(pack(TEXT.replace("\n", line_end).encode(encoding)))
    assert (jobs(trace), trace.user.tolist(), trace.skipped) == (JOBS, [0, 1], [])


def test_a_pipe_and_standard_input_are_read(tmp_path, monkeypatch, jobs):
    os.mkfifo(pipe := tmp_path / "pipe")
    writer = threading.Thread(target=pipe.write_bytes, args=[gzip.compress(TEXT.encode())], daemon=True)
    writer.start()
    assert jobs(read_trace(pipe)) == JOBS
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(TEXT.encode())))
    trace = read_trace(Path("-"))
    assert (trace.source, jobs(trace)) == ("standard input", JOBS)


def test_progress_rises_to_one_and_lines_are_counted_across_blocks(read, skips, monkeypatch):
    monkeypatch.setattr(source, "_BLOCK_BYTES", 4099)
    seen = []
    trace = read((LONG + "9001,x,1\n").replace("\n", "\r\n"), progress=seen.append)
    assert (len(trace), skips(trace)) == (9000, {"have an unusable duration": (1, 'line 9002: duration "x"')})
    assert seen == sorted(seen)
    assert (0 < seen[0] < 0.2, seen[-1]) == (True, 1)


def tar():
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo("jobs.csv"))
    return data.getvalue()


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (b"", "jobs is empty"),
        (b"\n,,\n", "jobs is empty"),
        (b"submit,duration,gpus\n", "jobs lists no jobs"),
        (b"Dear all,\nthe cluster is down.\n", 'jobs:1: "Dear all," is not a row of headings'),
        (gzip.compress(LONG.encode())[:-100], "jobs is damaged or cut short"),
        (gzip.compress(TEXT.encode())[:-8] + b"12345678", "jobs is damaged or cut short (CRC check failed"),
        (gzip.compress(gzip.compress(b"x")), "gzipped twice"),
        (tar(), "is a tar archive"),
        (b"PK\x03\x04\x14\x00", "is a workbook"),
        (b"\x7fELF\x02\x01\x01" + bytes(99), "is not text"),
        (TEXT.encode() + b"1" * 2**21, "jobs:4: the line is longer than 1,048,576 characters"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_no_trace_is_named_for_what_it_is(refusal, content, complaint):
    assert complaint in refusal(content)


def test_a_missing_file_and_a_folder_are_refused(tmp_path):
    for path, why in ((tmp_path / "none", "No such file"), (tmp_path, "Is a directory")):
        with pytest.raises(SlurmPowerError, match=why):
            read_trace(path)


def test_a_gzip_bomb_is_refused_long_before_its_end(refusal):
    seen = []
    bomb = gzip.compress(TEXT.encode()) + gzip.compress((b"#" * 65_535 + b"\n") * 16) * 2000
    assert "unpacks to more than 400 times its size" in refusal(bomb, progress=seen.append)
    assert seen[-1] < 0.1


@pytest.mark.parametrize(
    ("module", "limit", "complaint"),
    [(source, "MAX_LINES", "100 lines"), (job_reader, "MAX_JOBS", "100 jobs")],
)
def test_each_limit_is_stated(refusal, monkeypatch, module, limit, complaint):
    monkeypatch.setattr(module, limit, 100)
    assert complaint in refusal(LONG)


def test_a_hopeless_file_is_not_read_to_its_end(refusal, monkeypatch):
    monkeypatch.setattr(skipped, "_HOPELESS_MALFORMED", 100)
    monkeypatch.setattr(source, "_BLOCK_BYTES", 4099)
    seen = []
    assert "rows have an unusable GPU count" in refusal(LONG.replace(",1\n", ",x\n") * 3, progress=seen.append)
    assert seen[-1] < 0.5


SEEDS = [
    b"submit,duration,gpus,limit,nodes,vc\n2024-03-01 08:00:00,1:00:00,8,2h,1,a\n2024-03-13 09:00:00,5.5,1,,,b\n",
    b"JobID|JobName|Submit|Start|End|AllocTRES\n1+0|a|1700000000|1700000001|1700000009|gres/gpu=1,node=1\n",
    b"; Version: 2\n1 0 5 60 4 -1 -1 4 600 -1 1 3 1 7 1 1 -1 -1\n",
    b'{"jobs":[{"time":{"submission":5,"start":6,"end":9,"elapsed":3,"limit":{"number":1}},"tres":{"allocated":'
    b'[{"type":"gres","name":"gpu","count":2}]}}],"errors":[]}',
]
SPLINTERS = [*(bytes([byte]) for byte in b'"\n,|;-.:09{}[]\\ \xff'), b"", b"e999", b"nan", b"9" * 400, "²".encode()]


@settings(max_examples=200)
@given(st.sampled_from(SEEDS), st.lists(st.tuples(st.integers(0, 170), st.sampled_from(SPLINTERS)), max_size=3))
def test_damage_gives_a_sound_trace_or_a_printable_message(tmp_path, data, damage):
    for at, splinter in damage:
        data = data[:at] + splinter + data[at + 1 :]
    (tmp_path / "jobs").write_bytes(data)
    try:
        trace = read_trace(tmp_path / "jobs")
    except SlurmPowerError as error:
        is_sound = str(error).isprintable()
    else:
        is_sound = trace.submit_s[0] == 0 and all((trace.run_s >= 0) & (trace.run_s < 2e8) & (trace.gpus > 0))
    assert is_sound
