"""A trace's file as a stream of text, gzipped or not, seekable or not."""

import codecs
import contextlib
import gzip
import io
import itertools
import os
import sys
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from slurm_power.errors import SlurmPowerError
from slurm_power.inputs import WORKBOOKS, wide_encoding
from slurm_power.text import printable

MAX_BYTES = 64 * 2**30
MAX_LINES = 100_000_000
MAX_LINE_LENGTH = 2**20
# Real histories shrink 5 to 100 times; gzip's best is about 1,000.
MAX_RATIO = 400
RATIO_FROM_BYTES = 16 * 2**20
SHORTER_PERIOD = "export a shorter period"
_BLOCK_BYTES = 2**19
_HEAD_LENGTH = 2**17
_GZIP = b"\x1f\x8b"
_OTHER_PACKERS = {b"BZh91AY": "bzip2", b"\xfd7zXZ": "xz", b"\x28\xb5\x2f\xfd": "zstd", b"7z\xbc\xaf": "7z"}

Progress = Callable[[float], None]


class TraceError(SlurmPowerError):
    pass


def _as_windows_text(error: UnicodeError) -> tuple[str, int]:
    """A stream cannot start again in another encoding, so each byte that is not UTF-8 is read by itself."""
    assert isinstance(error, UnicodeDecodeError)
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


codecs.register_error("slurm_power.cp1252", _as_windows_text)


class _Counted(io.RawIOBase):
    """Counts the bytes that pass, and shows the first ones without seeking."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.first = self._unread = file.read(len(_GZIP))
        self.count = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._unread + self._file.read(len(buffer) - len(self._unread))
        buffer[: len(data)], self._unread = data, b""
        self.count += len(data)
        return len(data)


class Source:
    """Read it once, by `blocks` or by `lines`. `head` is its beginning, in which the layout shows."""

    def __init__(self, file: IO[bytes], name: str, size_bytes: int, progress: Progress | None) -> None:
        self.name = name
        self._blocks = self._decoded(self._unpacked(file, size_bytes, progress))
        self._first = next(self._blocks, "").lstrip("\ufeff")
        self.head = self._first[:_HEAD_LENGTH]

    def error(self, why: str, line: int | None = None) -> TraceError:
        return TraceError(f"{self.name}:{line}: {why}" if line else f"{self.name} {why}")

    def blocks(self) -> Iterator[str]:
        return itertools.chain([self._first], self._blocks)

    def lines(self, after: int = 0) -> Iterator[tuple[int, list[str]]]:
        """Runs of whole lines without their ends, each run with the number of its first."""
        number, rest = 1, ""
        for block in itertools.chain(self.blocks(), ["\n"]):
            # Files that were joined with cat have a byte-order mark at each joint.
            *lines, rest = (rest + block.replace("\ufeff", "").replace("\x1a", "")).split("\n")
            if len(rest) > MAX_LINE_LENGTH:
                why = f"the line is longer than {MAX_LINE_LENGTH:,} characters; is it the right file?"
                raise self.error(why, number + len(lines))
            if number > MAX_LINES:
                raise self.error(f"has more than {MAX_LINES:,} lines; {SHORTER_PERIOD}")
            passed = max(0, after + 1 - number)
            if lines[passed:]:
                yield number + passed, lines[passed:]
            number += len(lines)

    def _unpacked(self, file: IO[bytes], size_bytes: int, progress: Progress | None) -> Iterator[bytes]:
        try:
            counted, total = _Counted(file), 0
            buffered = io.BufferedReader(counted)
            stream = gzip.GzipFile(fileobj=buffered) if counted.first == _GZIP else buffered
            while data := stream.read(_BLOCK_BYTES):
                total += len(data)
                self._check_size(total, counted.count)
                if progress and size_bytes:
                    progress(min(1.0, counted.count / size_bytes))
                yield data
        except EOFError:
            raise self.error("is cut short: its gzip data has no end; copy or export it again") from None
        except (gzip.BadGzipFile, zlib.error) as error:
            raise self.error(f"is a damaged gzip file ({printable(str(error))}); copy or export it again") from None
        except OSError as error:
            raise self.error(f"cannot be read: {error.strerror}; check that path") from None

    def _check_size(self, unpacked_bytes: int, packed_bytes: int) -> None:
        if unpacked_bytes > MAX_BYTES:
            raise self.error(f"holds more than {MAX_BYTES / 2**30:g} GB; {SHORTER_PERIOD}")
        if unpacked_bytes > max(RATIO_FROM_BYTES, MAX_RATIO * packed_bytes):
            raise self.error(f"unpacks to more than {MAX_RATIO} times its size; if it is a real history, gunzip it")

    def _decoded(self, blocks: Iterator[bytes]) -> Iterator[str]:
        first = next(blocks, b"")
        self._check_kind(first)
        wide = wide_encoding(first)
        characters = codecs.getincrementaldecoder(wide or "utf-8")("replace" if wide else "slurm_power.cp1252")
        decoder = io.IncrementalNewlineDecoder(characters, translate=True)
        for data in itertools.chain([first], blocks, [b""]):
            text = decoder.decode(data, final=not data)
            if "\0" in text:
                raise self.error("is not text (it has NUL bytes); save it as plain text in UTF-8")
            yield text

    def _check_kind(self, first: bytes) -> None:
        if first.startswith(WORKBOOKS):
            raise self.error("is a workbook or an archive; open it, and save the sheet as CSV")
        if first[257:262] == b"ustar" and b"\0" in first[:257]:
            raise self.error("is a tar archive; unpack it, and give the one file that has the rows")
        if first.startswith(_GZIP):
            raise self.error("is gzipped twice; gunzip it once")
        for magic, packer in _OTHER_PACKERS.items():
            if first.startswith(magic):
                raise self.error(f"is packed with {packer}; unpack it, or pack it with gzip")


@contextlib.contextmanager
def open_source(path: Path, progress: Progress | None) -> Iterator[Source]:
    """`-` is standard input."""
    if str(path) == "-":
        yield Source(sys.stdin.buffer, "standard input", 0, progress)
        return
    name = printable(str(path))
    try:
        file = path.open("rb")
    except OSError as error:
        raise TraceError(f"cannot read {name}: {error.strerror}; check that path") from None
    with file:
        yield Source(file, name, os.fstat(file.fileno()).st_size if file.seekable() else 0, progress)
