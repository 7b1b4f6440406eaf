"""A user's file or pipe as a stream of text: unpacked, decoded, and held to limits on its size."""

import bz2
import codecs
import contextlib
import gzip
import io
import itertools
import lzma
import os
import re
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from slurm_power.errors import SlurmPowerError
from slurm_power.text import encoding_of, printable

MB = 2**20
MAX_BYTES = 64 * 2**30
MAX_LINES = 100_000_000
MAX_LINE_LENGTH = 2**20
MAX_RATIO = 400  # Real files shrink 5 to 100 times; gzip's best is about 1,000.
_BLOCK_BYTES = 2**18
_HEAD_LENGTH = 2**16
_MAX_XZ_MEMORY_BYTES = 128 * MB  # twice what `xz -9` needs
_NOT_READ = {
    rb"PK\x03\x04|\xd0\xcf\x11\xe0": "is a workbook or an archive; save the sheet as CSV, or unpack it",
    rb"(?s:.{256})\0ustar": "is a tar archive; unpack it, and give the one file that is needed",
    rb"7z\xbc\xaf|\x28\xb5\x2f\xfd": "is packed with 7z or zstd; unpack it with 7z or zstdcat",
    rb"\x1f\x8b": "is gzipped twice; gunzip it once",
}

Progress = Callable[[float], None]  # It gets the fraction of the file that has been read.


class InputError(SlurmPowerError):
    pass


class _XzReader:
    """lzma.open would take as much memory as the file's own header asks for, which may be 4 GB."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._stream = lzma.LZMADecompressor(memlimit=_MAX_XZ_MEMORY_BYTES)

    def read(self, size: int) -> bytes:
        data = b""
        while not data:
            packed = b""
            if self._stream.eof:  # Another stream may follow, after some padding.
                rest = itertools.chain([self._stream.unused_data], iter(lambda: self._file.read(_BLOCK_BYTES), b""))
                if not (packed := next(filter(None, (part.lstrip(b"\0") for part in rest)), b"")):
                    return b""
                self._stream = lzma.LZMADecompressor(memlimit=_MAX_XZ_MEMORY_BYTES)
            elif self._stream.needs_input and not (packed := self._file.read(_BLOCK_BYTES)):
                raise EOFError("its xz data has no end")
            data = self._stream.decompress(packed, size)
        return data


_UNPACKERS: dict[bytes, Any] = {rb"\x1f\x8b": gzip.open, rb"BZh[1-9]": bz2.open, rb"\xfd7zXZ\0": _XzReader}


class _CountingReader(io.RawIOBase):
    """Counts the bytes that pass, since a pipe cannot tell its position."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.count = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._file.read(len(buffer))
        buffer[: len(data)] = data
        self.count += len(data)
        return len(data)


class Unpacked(_CountingReader):
    """A file's bytes, after gzip, bzip2 or xz. Past `ratio_from_bytes`, it must not unpack to over MAX_RATIO times."""

    def __init__(self, file: IO[bytes], name: str, max_bytes: int = MAX_BYTES, ratio_from_bytes: int = 16 * MB) -> None:
        self._name, self._max_bytes, self._ratio_from_bytes = name, max_bytes, ratio_from_bytes
        self.packed = _CountingReader(file)
        stream = io.BufferedReader(self.packed)
        unpack = next((unpack for magic, unpack in _UNPACKERS.items() if re.match(magic, stream.peek())), None)
        super().__init__(unpack(stream) if unpack else stream)

    def readinto(self, buffer: Any) -> int:
        try:
            size = super().readinto(buffer)
        except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
            if isinstance(error, lzma.LZMAError) and "limit" in str(error):
                raise self._error("needs over 128 MB to unpack; if you trust it, unpack it with xzcat") from None
            raise self._error(f"is damaged or cut short ({printable(str(error))}); copy or export it again") from None
        for pattern, problem in _NOT_READ.items():
            if size == self.count and re.match(pattern, buffer[:size]):
                raise self._error(problem)
        if self.count > self._max_bytes:
            raise self._error(f"is larger than {self._max_bytes / MB:,g} MB; cut it down to the rows that are needed")
        if self.count > max(self._ratio_from_bytes, MAX_RATIO * self.packed.count):
            raise self._error(f"unpacks to more than {MAX_RATIO} times its size; if you trust it, unpack it first")
        return size

    def _error(self, problem: str) -> InputError:
        return InputError(f"{self._name} {problem}")


def blocks_of(stream: IO[bytes]) -> Iterator[bytes]:
    """A block ends on an ASCII byte, since half a character would make UTF-8 look like another encoding."""
    while data := stream.read(_BLOCK_BYTES):
        ending = data[-1:]
        while ending[-1] >= 0x80 and len(ending) < 4096 and (more := stream.read(2)):
            ending += more
        yield data + ending[1:]


def decoded(blocks: Iterable[bytes]) -> Iterator[str]:
    """The first block that is not plain ASCII decides the encoding. Every kind of line end becomes a newline."""
    encoding, newlines = "ascii", io.IncrementalNewlineDecoder(None, translate=True)
    for data in itertools.chain(blocks, [b""]):
        if encoding == "ascii":
            encoding = encoding_of(data)
            decoder = codecs.getincrementaldecoder(encoding)("replace")
        # Files that were joined with cat have a byte-order mark at each joint, and DOS ends a file with Ctrl-Z.
        text = decoder.decode(data, final=not data).replace("\ufeff", "").replace("\x1a", "")
        yield newlines.decode(text, final=not data)


class Source:
    """Read it once, by `blocks` or by `lines`. `head` is its beginning, in which the layout shows."""

    def __init__(
        self, file: IO[bytes], name: str, size_bytes: int, progress: Progress | None, max_bytes: int = MAX_BYTES
    ) -> None:
        self.name = name
        self.place_word = "line"  # In JSON, messages count records.
        self._rest = self._text(Unpacked(file, name, max_bytes), size_bytes, progress)
        self.head = ""
        for block in self._rest:  # A wide file's headings may be longer than a block.
            self.head += block
            if self.head.rfind("\n") > _HEAD_LENGTH or len(self.head) > MAX_LINE_LENGTH:
                break

    def error(self, why: str, place: int | None = None) -> InputError:
        if not place:
            return InputError(f"{self.name} {why}")
        if self.place_word == "line":
            return InputError(f"{self.name}:{place}: {why}")
        return InputError(f"{self.name}: {self.place_word} {place}: {why}")

    def blocks(self) -> Iterator[str]:
        return itertools.chain([self.head], self._rest)

    def lines(self, after: int = 0) -> Iterator[tuple[int, list[str]]]:
        """Runs of whole lines without their ends, each run with the number of its first line."""
        number, rest = 1, ""
        for block in itertools.chain(self.blocks(), ["\n"]):
            *lines, rest = (rest + block).split("\n")
            if len(rest) > MAX_LINE_LENGTH:
                why = f"the line is longer than {MAX_LINE_LENGTH:,} characters; is it the right file?"
                raise self.error(why, number + len(lines))
            if number > MAX_LINES:
                raise self.error(f"has more than {MAX_LINES:,} lines; export a shorter period")
            passed = max(0, after + 1 - number)
            if passed < len(lines):
                yield number + passed, lines[passed:]
            number += len(lines)

    def _text(self, unpacked: Unpacked, size_bytes: int, progress: Progress | None) -> Iterator[str]:
        for text in decoded(blocks_of(io.BufferedReader(unpacked))):
            if "\0" in text:
                raise self.error("is not text (it has NUL bytes); save it as plain text in UTF-8")
            if progress and size_bytes:
                progress(min(1.0, unpacked.packed.count / size_bytes))
            yield text


@contextlib.contextmanager
def open_source(path: Path, progress: Progress | None = None, max_bytes: int = MAX_BYTES) -> Iterator[Source]:
    """The path `-` is standard input."""
    if str(path) == "-":
        yield Source(sys.stdin.buffer, "standard input", 0, progress, max_bytes)
        return
    name = printable(str(path))
    try:
        file = path.open("rb")
    except OSError as error:
        raise InputError(f"cannot read {name}: {error.strerror}; check that path") from None
    with file:
        yield Source(file, name, os.fstat(file.fileno()).st_size if file.seekable() else 0, progress, max_bytes)
