"""Reads a saved kernel log, however it was saved, in bounded memory."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from functools import lru_cache, partial
from itertools import chain
from typing import Any

import msgspec

from slurm_power.errors import SlurmPowerError

MAX_LINE_CHARS = 2**16
_CHUNK_BYTES = 2**18
_HEAD_BYTES = 4096
_MAX_XZ_MEMORY_BYTES = 2**27  # twice what `xz -9` needs
_AS_JSON = "save it with `journalctl -k -o json`"
_REFUSED = {
    rb"LPKSHHRH": "is a binary journal; run: journalctl --file FILE -o json | slurm-power triage -",
    rb"\x28\xb5\x2f\xfd": "is packed with zstd; run: zstdcat FILE | slurm-power triage -",
    rb"PK\x03\x04|(?s:.{257})ustar": "is an archive; unpack it, and name the log inside",
    rb'\s*(?:\[\s*\{\s*|\{\s*\n\s*)"': f"is JSON, but not with one record on each line; {_AS_JSON}",
    rb"(?:-- .*\n)?\w+ [\d-]+ [\d:.]+ \S+ \[s=\w+;i=": f"is in journalctl's verbose format; {_AS_JSON}",
}
# What journalctl prints for a user who may not read the kernel's messages, after any hint.
_NO_ENTRIES = re.compile(rb"(?:(?:-- |Hint: | ).*\n)*-- No entries --\s*")
_COLOUR = re.compile(r"\x1b\[[\d;]*[mK]")
_CONTROL = re.compile(rb"[\x01-\x08\x0e-\x1a\x1c-\x1f]")
_JSON = re.compile(r'(?:\x1e|data: )?(\{ ?")')
_EXPORTED = {b"MESSAGE", b"_TRANSPORT", b"SYSLOG_IDENTIFIER", b"_HOSTNAME", b"__REALTIME_TIMESTAMP"}


class _Entry(msgspec.Struct, gc=False):
    """The journal writes a list for a field that is given twice, or that is not printable."""

    message: str | list[Any] | None = msgspec.field(default=None, name="MESSAGE")
    transport: Any = msgspec.field(default=None, name="_TRANSPORT")
    sender: Any = msgspec.field(default=None, name="SYSLOG_IDENTIFIER")
    host: Any = msgspec.field(default=None, name="_HOSTNAME")
    time_us: Any = msgspec.field(default=None, name="__REALTIME_TIMESTAMP")


_decode_entry = msgspec.json.Decoder(_Entry).decode


class _Xz(io.RawIOBase):
    """lzma.open takes as much memory as the file's own header asks for, up to 4 GB."""

    def __init__(self, file: io.BufferedReader) -> None:
        self._file = file
        self._stream = lzma.LZMADecompressor(memlimit=_MAX_XZ_MEMORY_BYTES)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = b""
        while not data:
            packed = b""
            if self._stream.eof:  # Another stream may follow, after some padding.
                rest = chain([self._stream.unused_data], iter(partial(self._file.read, _CHUNK_BYTES), b""))
                if not (packed := next(filter(None, (part.lstrip(b"\0") for part in rest)), b"")):
                    return 0
                self._stream = lzma.LZMADecompressor(memlimit=_MAX_XZ_MEMORY_BYTES)
            elif self._stream.needs_input and not (packed := self._file.read(_CHUNK_BYTES)):
                raise EOFError("its xz data has no end")
            data = self._stream.decompress(packed, len(buffer))
        buffer[: len(data)] = data
        return len(data)


_UNPACKERS: dict[bytes, Callable[[Any], Any]] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ\0": _Xz}


class SavedLog:
    def __init__(self, stream: io.BufferedReader, name: str) -> None:
        self._stream = stream
        self._name = name
        self.unreadable = 0  # journal records
        self.has_no_entries = False

    def lines(self) -> Iterator[str]:
        """One for each line of text, or each record of a journal."""
        return chain.from_iterable(self._batches())

    def _batches(self) -> Iterator[list[str]]:
        try:
            for magic, unpack in _UNPACKERS.items():
                if self._stream.peek(_HEAD_BYTES).startswith(magic):
                    self._stream = io.BufferedReader(unpack(self._stream))
            head = self._stream.peek(_HEAD_BYTES)[:_HEAD_BYTES]
            self.has_no_entries = bool(_NO_ENTRIES.fullmatch(head))
            if head.startswith((b"__CURSOR=", b"__REALTIME_TIMESTAMP=")):
                yield from ([_as_line(entry)] for entry in self._exported())
            else:
                yield from self._text(self._encoding(head))
        except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
            if "limit" in str(error) and isinstance(error, lzma.LZMAError):
                raise SlurmPowerError(
                    f"{self._name} needs over 128 MB to unpack; if you trust it, run: xzcat FILE | slurm-power triage -"
                ) from None
            raise SlurmPowerError(
                f"{self._name} is damaged or cut short ({error}); copy it again, or unpack what is left of it"
            ) from None

    def _encoding(self, head: bytes) -> str:
        for pattern, problem in _REFUSED.items():
            if re.match(pattern, head):
                raise SlurmPowerError(f"{self._name} {problem}")
        if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
            return "utf-32"
        if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            return "utf-16"
        if len(_CONTROL.findall(head)) > 8 + len(head) / 25:
            raise SlurmPowerError(f"{self._name} is not text; give it the output of dmesg or journalctl -k")
        return "utf-8"  # The NULs of UTF-16 with no mark go the way of those that a crash leaves in a file.

    def _text(self, encoding: str) -> Iterator[list[str]]:
        decoder, rest = codecs.getincrementaldecoder(encoding)(errors="replace"), ""
        for data in iter(partial(self._stream.read, _CHUNK_BYTES), b""):
            text = rest + decoder.decode(data).replace("\0", "").replace("\ufeff", "").replace("\xa0", " ")
            if "\x1b" in text:
                text = _COLOUR.sub("", text)
            *lines, rest = text.split("\n" if "\n" in text else "\r")
            rest = rest[:MAX_LINE_CHARS]
            yield list(map(self._from_json, lines)) if '"MESSAGE"' in text else lines
        if rest:
            yield [self._from_json(rest)]

    def _from_json(self, line: str) -> str:
        if not line.startswith('{"'):
            if not (match := _JSON.match(line)):
                return line
            line = line[match.start(1) :]
        try:
            return _as_line(_decode_entry(line))
        except (ValueError, TypeError, RecursionError, msgspec.DecodeError):
            self.unreadable += 1
            return ""

    def _exported(self) -> Iterator[_Entry]:
        fields: dict[str, str] = {}
        while line := self._stream.readline(MAX_LINE_CHARS):
            if line in (b"\n", b"\r\n"):
                yield msgspec.convert(fields, _Entry)
                fields = {}
                continue
            name, equals, value = line.partition(b"=")
            if not equals:
                name, value = line.rstrip(), self._sized_value()
            while line and not line.endswith(b"\n"):
                line = self._stream.readline(MAX_LINE_CHARS)
            if name in _EXPORTED:
                fields[name.decode()] = value.decode(errors="replace").rstrip("\r\n")
        if fields:
            yield msgspec.convert(fields, _Entry)

    def _sized_value(self) -> bytes:
        """A value with line breaks follows its length, so nothing in it can pass for a field."""
        left = int.from_bytes(self._stream.read(8), "little") + 1
        value = data = self._stream.read(min(left, MAX_LINE_CHARS))
        while left := left - len(data):
            if not (data := self._stream.read(min(left, _CHUNK_BYTES))):
                raise EOFError("a field of the journal ends early")
        return value


@lru_cache(maxsize=64)
def _header(seconds: str, host: str) -> str:
    date = f"{datetime.fromtimestamp(int(seconds), UTC):%FT%TZ} " if seconds.isdecimal() else ""
    return f"{date}{host} kernel: " if re.fullmatch(r"[\w.-]{1,255}", host) else f"{date}kernel: "


def _as_line(entry: _Entry) -> str:
    """Any program can call itself "kernel", but only the journal sets the transport."""
    message = entry.message
    if not message or (entry.transport or entry.sender or "kernel") != "kernel":
        return ""
    if not isinstance(message, str):
        message = bytes(message).decode(errors="replace")
    if entry.sender and entry.sender != "kernel":  # written to /dev/kmsg by root; the journal took its first word
        message = f"{entry.sender}: {message}"
    return _header(str(entry.time_us)[-16:-6], str(entry.host or "")) + message
