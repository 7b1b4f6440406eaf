"""The items of a JSON file's list of jobs, one at a time: sacct writes several kB for each."""

import json
import re
from collections.abc import Generator, Iterator
from typing import Any

import numpy as np

from slurm_power.inputs.jobs.source import Source
from slurm_power.text import quoted

MAX_JOB_BYTES = 64 * 2**20  # with all its steps
MAX_FRAME_BYTES = 2**24
_MARKS = bytes(byte in b'"[]{}' for byte in range(256))
_JOBS_OPEN = re.compile(rb'"jobs"\s*:\s*\[\s*$')
_AGAIN = "copy or export it again"


class JobStream:
    """Reads replies with a list `jobs`, a bare list of jobs, or one job after another, as jq writes them."""

    def __init__(self, source: Source, start: int) -> None:
        self._source = source
        self._start = start
        head = source.head[start:]
        is_reply = re.search(r'"(?:jobs|meta|errors)"\s*:', head) is not None
        self._job_depth = 2 if head.startswith("[") else 3 if is_reply else 1
        self._frame = bytearray()  # all that is no job
        self._is_in_jobs = False

    def jobs(self) -> Iterator[bytes]:
        rest, depth, fresh_bytes = b"", 0, 0
        fresh: list[bytes] = []
        for number, block in enumerate(self._source.blocks()):
            fresh.append(block[0 if number else self._start :].encode())
            fresh_bytes += len(fresh[-1])
            # A huge job is scanned again only when its length has doubled.
            if fresh_bytes >= len(rest):
                rest, depth = yield from self._split(b"".join([rest, *fresh]), depth)
                fresh, fresh_bytes = [], 0
            if len(rest) > MAX_JOB_BYTES:
                why = f"has a job of more than {MAX_JOB_BYTES // 2**20} MB, or a stray quote"
                raise self._source.error(f"{why}; export it with --allocations, which leaves out the steps")
        rest, depth = yield from self._split(b"".join([rest, *fresh]), depth)
        self._frame += rest

    def replies(self) -> list[Any]:
        """What is left once the jobs are read: it must be JSON too."""
        text, decoder, found = self._frame.decode().strip("\x1a \n"), json.JSONDecoder(strict=False), []
        at = 0
        while match := re.compile(r"[^\s\ufeff]").search(text, at):
            try:
                reply, at = decoder.raw_decode(text, match.start())
            except json.JSONDecodeError as error:
                near = quoted(" ".join(text[max(0, error.pos - 20) : error.pos + 40].split()))
                raise self._source.error(f"is cut short or is not valid JSON, near {near}; {_AGAIN}") from None
            except (ValueError, RecursionError):
                raise self._source.error("is not JSON as sacct writes it; is it the right file?") from None
            found.append(reply)
        return found

    def _split(self, data: bytes, depth: int) -> Generator[bytes, None, tuple[bytes, int]]:
        """Returns what follows the last whole item, and how deep that begins."""
        done = 0
        for begin, end in _objects(data, depth, self._job_depth):
            gap = data[done:begin]
            if not self._is_in_jobs or gap.strip() != (b"," if self._job_depth > 1 else b""):
                self._frame += gap
                self._is_in_jobs = self._job_depth < 3 or _JOBS_OPEN.search(gap) is not None
                # One empty job stands for all in its list.
                self._frame += b"{}" if self._is_in_jobs else data[begin:end]
                if len(self._frame) > MAX_FRAME_BYTES:
                    raise self._source.error("is JSON, but not a list of jobs; give the output of sacct --json")
            if self._is_in_jobs:
                yield data[begin:end]
            done = end
        return data[done:], self._job_depth - 1 if done else depth


def _objects(data: bytes, depth: int, wanted_depth: int) -> Iterator[tuple[int, int]]:
    """Where each whole object at one depth begins and ends."""
    if b"\\" in data:
        data = data.replace(b"\\\\", b"__").replace(b'\\"', b"__")
    places = np.flatnonzero(np.frombuffer(data.translate(_MARKS), np.bool_))
    marks = np.frombuffer(data, np.uint8)[places]
    is_quote = marks == ord('"')
    is_bracket = ~(is_quote | np.logical_xor.accumulate(is_quote))
    places, marks = places[is_bracket], marks[is_bracket]
    opens = (marks == ord("{")) | (marks == ord("["))
    depths = depth + np.cumsum(np.where(opens, 1, -1))
    begins = places[(marks == ord("{")) & (depths == wanted_depth)]
    ends = places[(marks == ord("}")) & (depths == wanted_depth - 1)] + 1
    return zip(begins.tolist(), ends.tolist(), strict=False)
