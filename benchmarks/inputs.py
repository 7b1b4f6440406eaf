"""Times the readers of users' files at one size and at ten times that, beside a loop over the csv module.

It also gives them input with no end, under a cap on memory. Times are CPU time, and memory is the process's peak.
An argument scales the sizes: 0.1 makes a quick run.
"""

import gzip
import itertools
import json
import os
import resource
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

START = 1_772_352_000
MAX_GROWTH = 15  # of time and memory, for ten times the input
REFUSAL_S, MEMORY_CAP_BYTES = 15, 2**30
READERS = {
    "series": "from slurm_power.inputs.series.read import *; read = lambda path: read_recording(path, SeriesOptions())",
    "jobs": "from slurm_power.inputs.jobs.read import read_trace as read",
    "csv": "import csv; read = lambda path: sum(map(len, csv.reader(path.open())))",
}
TIMED = """
import pathlib, re, sys, time
began_s = time.process_time()
read(pathlib.Path(sys.argv[1]))
peak_kb = re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]
print(time.process_time() - began_s, int(peak_kb) / 1000)
"""


def long_series(size: int, nodes: int = 100) -> Iterator[str]:
    yield "node,time,watts"
    yield from (f"gpu{n % nodes},{START + n // nodes},{5000 + n * 7919 % 20_000 / 10}" for n in range(size))


def wide_series(size: int) -> Iterator[str]:
    yield ",".join(["time", *(f"node{n}" for n in range(size // 200))])
    for second in range(200):
        yield ",".join([str(START + second), *(str(5000 + (n + second) % 999) for n in range(size // 200))])


def nvidia_smi(size: int) -> Iterator[str]:
    yield "timestamp, index, name, power.draw [W]"
    for n in range(size):
        at = f"{datetime.fromtimestamp(START + n // 8):%Y/%m/%d %T}.{n % 8:03}"
        yield f"{at}, {n % 8}, NVIDIA H100, {300 + n * 7919 % 40_000 / 100:.2f} W"


def spreadsheet(size: int) -> Iterator[str]:
    yield "Time;Power (kW)"
    yield from (f"{datetime.fromtimestamp(START + n):%d.%m.%Y %T};{n % 97 + 1},5" for n in range(size))


def job_table(size: int) -> Iterator[str]:
    yield "submit,duration,gpus,user"
    yield from (f"{10 * n},{n * 7919 % 90_000},{1 + n % 8},user{n}" for n in range(size))


def sacct(size: int) -> Iterator[str]:
    yield "JobID|User|Submit|Start|End|ElapsedRaw|State|AllocTRES|JobName"
    for n, at in enumerate(range(START, START + size)):
        yield f"{n}|u{n % 99}|{at}|{at + 5}|{at + 65}|60|COMPLETED|cpu=8,gres/gpu={1 + n % 8},node=1|run{n}"


def sacct_json(size: int) -> Iterator[str]:
    tres = {"allocated": [{"type": "gres", "name": "gpu", "count": 8}] * 5}
    for n, at in enumerate(range(START, START + size)):
        times = {"submission": at, "start": at + 5, "end": at + 65, "elapsed": 60}
        yield json.dumps({"job_id": n + 1, "time": times, "tres": tres, "steps": [{"time": times, "tres": tres}] * 9})


# By name: the reader, the lines, and the smaller size.
CASES = {
    "series, many rows": ("series", long_series, 500_000),
    "series, many columns": ("series", wide_series, 500_000),
    "series, many names": ("series", lambda size: long_series(size, size // 100), 500_000),
    "nvidia-smi": ("series", nvidia_smi, 200_000),
    "spreadsheet dates": ("series", spreadsheet, 50_000),
    "jobs, CSV": ("jobs", job_table, 100_000),
    "jobs, sacct": ("jobs", sacct, 100_000),
    "jobs, JSON": ("jobs", sacct_json, 10_000),
}
# By name: how the input begins, and what follows for ever.
ENDLESS = {
    "one line": (b"time,watts,submit,duration,gpus\n", b"1" * 2**16),
    "gzip bomb": (gzip.compress(b"time,watts,submit,duration,gpus\n"), gzip.compress((b" " * 9999 + b"\n") * 999)),
    "JSON string": (b'{"jobs":[{"name":"', b"x" * 2**16),
    "JSON list": (b'{"jobs":[{"steps":[', b"{}," * 2**14),
    "JSON nesting": (b'{"jobs":[{"steps":', b"[" * 2**16),
}


def measure(reader: str, path: Path) -> tuple[float, ...]:
    command = [sys.executable, "-c", READERS[reader] + TIMED, path]
    return tuple(map(float, subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.split()))


def growth(path: Path, scale: float) -> Iterator[str]:
    print(f"{'FILE':22}{'SIZE':>9}{'READER':>17}{'AT TEN TIMES':>17}{'CSV MODULE':>12}")
    for name, (reader, lines, size) in CASES.items():
        figures = []
        for count in (round(size * scale), round(10 * size * scale)):
            with path.open("w") as file:
                file.writelines(line + "\n" for line in lines(count))
            figures.append(measure(reader, path))
        shown = "".join(f"{cpu_s:8.2f} s{peak_mb:4.0f} MB" for cpu_s, peak_mb in figures)
        print(f"{name:22}{round(size * scale):9,}{shown}{measure('csv', path)[0]:10.2f} s", flush=True)
        if any(large > MAX_GROWTH * small for small, large in zip(*figures, strict=True)):
            yield name


def cap_memory() -> None:
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_CAP_BYTES, MEMORY_CAP_BYTES))


def refusals() -> Iterator[str]:
    for (name, (start, repeated)), reader in itertools.product(ENDLESS.items(), ("series", "jobs")):
        with subprocess.Popen(
            [sys.executable, "-c", READERS[reader] + TIMED, "-"],
            bufsize=0,
            stdin=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},  # Each thread reserves memory that it never uses.
            preexec_fn=cap_memory,
        ) as process:
            try:
                for piece in itertools.chain([start], itertools.repeat(repeated)):
                    process.stdin.write(piece)
            except BrokenPipeError:
                message = process.stderr.read().decode().splitlines()[-1]
            usage = os.wait4(process.pid, 0)[2]
        cpu_s = usage.ru_utime + usage.ru_stime
        print(f"{name:13}{reader:7}{cpu_s:5.1f} s  {message.partition(': ')[2][:80]}", flush=True)
        if cpu_s > REFUSAL_S or "InputError" not in message:
            yield f"{name} ({reader})"


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        misses = [*growth(Path(folder, "input"), float(sys.argv[1]) if sys.argv[1:] else 1), *refusals()]
    if misses:
        sys.exit(f"grows faster than its input, or is not refused in {REFUSAL_S} s: {'; '.join(misses)}")


if __name__ == "__main__":
    main()
