"""Follows the kernel log, which is /dev/kmsg or a file, from where this boot's last reader stopped."""

import os
import re
import stat
import time
from collections import deque
from collections.abc import Iterator
from itertools import islice, takewhile
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct

from slurm_power.files import StateFile

_MAX_BYTES_PER_READ = 2 * 2**20
_MAX_RECORD_BYTES = 8192
_TAIL_BYTES = 256 * 1024
_MAX_TAIL_READS = 300_000
_RECORD = re.compile(rb"\d+,(\d+),(\d+),[^;]*;")


class LogLine(NamedTuple):
    text: str
    age_s: float = 0.0  # above zero only for what was logged while no agent was reading


class _Cursor(Struct):
    boot_id: str = ""
    position: int = -1  # the last record's number in /dev/kmsg; the offset in a file
    path: str = ""
    inode: int = 0
    is_in_long_line: bool = False


def _records(descriptor: int) -> Iterator[bytes]:
    """The first line of each record of /dev/kmsg, with the header that marks where its text begins."""
    while True:
        try:
            record = os.read(descriptor, _MAX_RECORD_BYTES)
        except BrokenPipeError:  # The ring overtook us; the next record's number shows by how much.
            continue
        except BlockingIOError:
            return
        yield record.partition(b"\n")[0]


def last_lines(path: Path, count: int) -> list[str]:
    """Read afresh, so that it reaches back before this agent's start."""
    with open(path, "rb", buffering=0, opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
        if stat.S_ISREG((status := os.fstat(file.fileno())).st_mode):
            lines = os.pread(file.fileno(), _TAIL_BYTES, max(0, status.st_size - _TAIL_BYTES)).splitlines()
        else:  # A storm may never let us reach the end.
            lines = list(deque(islice(takewhile(bool, _records(file.fileno())), _MAX_TAIL_READS), count))
    return [line.decode(errors="replace") for line in lines[-count:]]


class KernelLog:
    def __init__(self, path: Path, cursor_file: Path, boot_id: str) -> None:
        self._path = path
        self._file = StateFile(cursor_file, _Cursor, _Cursor, durable=False)
        saved = self._file.load()
        self._cursor = saved if saved.boot_id == boot_id and saved.path in ("", str(path)) else _Cursor(boot_id)
        self._cursor.path = str(path)
        self._has_caught_up = False
        self.is_at_end = False  # The last read left nothing behind.
        self._descriptor: int | None = None
        self._is_file = False
        # While /dev/kmsg is quiet, a descriptor that turns readable with the next line. A file must be polled.
        self.handle: int | None = None

    def read(self) -> list[LogLine]:
        """The lines that are new, and one of our own for each gap. Call `commit` once they have been dealt with."""
        self.is_at_end, self.handle = False, None
        if self._descriptor is None:
            self._descriptor = self._open()
        return self._from_file(self._descriptor) if self._is_file else self._from_device(self._descriptor)

    def commit(self) -> None:
        self._file.save(self._cursor)

    def _open(self) -> int:
        try:
            descriptor = os.open(self._path, os.O_RDONLY | os.O_NONBLOCK)
        except FileNotFoundError:
            self._cursor.position = max(self._cursor.position, 0)  # When it appears, all of it is new.
            raise
        self._is_file = stat.S_ISREG(os.fstat(descriptor).st_mode)
        return descriptor

    def _from_device(self, descriptor: int) -> list[LogLine]:
        lines: list[LogLine] = []
        size, cursor = 0, self._cursor
        for record in _records(descriptor):
            if not (head := _RECORD.match(record)):
                return lines
            size += len(record)
            lost = int(head[1]) - cursor.position - 1
            if lost < 0:
                continue
            if lost and cursor.position >= 0:
                lines.append(LogLine(f"** {lost} printk messages dropped **"))  # as the kernel says it on a console
            cursor.position = int(head[1])
            # The log's clock drifts from ours, so it is not trusted to call a record old that we saw arrive.
            age_s = 0.0 if self._has_caught_up else max(0.0, time.monotonic() - int(head[2]) / 1e6)
            lines.append(LogLine(record.decode(errors="replace"), age_s))
            if size >= _MAX_BYTES_PER_READ:
                return lines
        self._has_caught_up = self.is_at_end = True
        self.handle = None if lines else descriptor
        return lines

    def _from_file(self, descriptor: int) -> list[LogLine]:
        status, cursor, lines = os.fstat(descriptor), self._cursor, []
        if cursor.position < 0:  # A file may reach back over many boots, and its lines have no clock.
            cursor.position = status.st_size
        if status.st_size < cursor.position or cursor.inode not in (0, status.st_ino):
            cursor.position, cursor.is_in_long_line = 0, False
            lines.append(LogLine("** log file replaced or cut short **"))
        cursor.inode = status.st_ino
        data = os.pread(descriptor, min(_MAX_BYTES_PER_READ, max(0, status.st_size - cursor.position)), cursor.position)
        self.is_at_end = len(data) < _MAX_BYTES_PER_READ
        *whole, rest = data.split(b"\n")
        is_too_long = len(rest) == _MAX_BYTES_PER_READ
        if is_too_long:
            whole, rest = [rest], b""
        if whole:
            if cursor.is_in_long_line:  # The first is the tail of a line that was cut, and could pass for the kernel's.
                del whole[0]
            lines += [LogLine(text[:_MAX_RECORD_BYTES].decode(errors="replace")) for text in whole]
            cursor.position += len(data) - len(rest)
            cursor.is_in_long_line = is_too_long
        elif self._is_rotated(status):
            os.close(descriptor)
            self.is_at_end = False
            self._descriptor, self._cursor = None, _Cursor(cursor.boot_id, 0, cursor.path)
        return lines

    def _is_rotated(self, status: os.stat_result) -> bool:
        """Until the new file has its first line, the writer may still be adding to the old one."""
        try:
            new = self._path.stat()
        except FileNotFoundError:
            return False
        return new.st_ino != status.st_ino and new.st_size > 0
