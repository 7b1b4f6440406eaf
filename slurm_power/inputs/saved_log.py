"""Reads a saved kernel log, however it was saved, in bounded memory."""

import io
import re
from collections.abc import Iterator
from datetime import UTC, datetime
from functools import lru_cache
from itertools import chain
from typing import IO, Any

import msgspec

from slurm_power.inputs.source import MB, InputError, Unpacked, blocks_of, decoded

MAX_LINE_CHARS = 2**16  # The rest of a longer line is skipped.
MAX_SKIPPED_BYTES = 256 * MB  # of one line
_RATIO_FROM_BYTES = 64 * MB  # higher than for tables, since a storm of one message packs very well
_HEAD_BYTES = 4096
_AS_JSON = "save it with `journalctl -k -o json`"
_REFUSED = {
    rb"LPKSHHRH": "is a binary journal; run: journalctl --file FILE -o json | slurm-power triage -",
    rb'\s*(?:\[\s*\{\s*|\{\s*\n\s*)"': f"is JSON, but not with one record on each line; {_AS_JSON}",
    rb"(?:-- .*\n)?\w+ [\d-]+ [\d:.]+ \S+ \[s=\w+;i=": f"is in journalctl's verbose format; {_AS_JSON}",
}
# What journalctl prints for a user who may not read the kernel's messages, after any hint.
_NO_ENTRIES = re.compile(rb"(?:(?:-- |Hint: | ).*\n)*-- No entries --\s*")
_NUL_RUN = re.compile(rb"\0\0\0\0\0+")
_COLOUR = re.compile(r"\x1b\[[\d;]*[mK]")
_CONTROL = re.compile(rb"[\x01-\x08\x0e-\x1a\x1c-\x1f]")
_JSON = re.compile(r'(?:\x1e|data: )?(\{ ?")')
_EXPORTED = {b"MESSAGE", b"_TRANSPORT", b"SYSLOG_IDENTIFIER", b"_HOSTNAME", b"__REALTIME_TIMESTAMP"}


class _JournalEntry(msgspec.Struct, gc=False):
    """The journal writes a list for a field that is given twice, or that is not printable."""

    message: str | list[Any] | None = msgspec.field(default=None, name="MESSAGE")
    transport: Any = msgspec.field(default=None, name="_TRANSPORT")
    sender: Any = msgspec.field(default=None, name="SYSLOG_IDENTIFIER")
    host: Any = msgspec.field(default=None, name="_HOSTNAME")
    time_us: Any = msgspec.field(default=None, name="__REALTIME_TIMESTAMP")


_decode_entry = msgspec.json.Decoder(_JournalEntry).decode


class SavedLog:
    def __init__(self, stream: IO[bytes], name: str) -> None:
        self._stream = io.BufferedReader(Unpacked(stream, name, ratio_from_bytes=_RATIO_FROM_BYTES))
        self._name = name
        self.unreadable = 0  # journal records
        self.has_no_entries = False

    def lines(self) -> Iterator[str]:
        """One for each line of text, or each record of a journal."""
        head = self._stream.peek()[:_HEAD_BYTES]
        self.has_no_entries = bool(_NO_ENTRIES.fullmatch(head))
        if head.startswith((b"__CURSOR=", b"__REALTIME_TIMESTAMP=")):
            return map(_as_line, self._exported())
        for pattern, problem in _REFUSED.items():
            if re.match(pattern, head):
                raise InputError(f"{self._name} {problem}")
        if len(_CONTROL.findall(head)) > 8 + len(head) / 25 and b"\n\0" not in head:  # UTF-16 has such bytes too.
            raise InputError(f"{self._name} is not text; give it the output of dmesg or journalctl -k")
        return chain.from_iterable(self._text_lines())

    def _text_lines(self) -> Iterator[list[str]]:
        rest = ""
        for block in decoded(self._blocks()):
            text = rest + block.replace("\0", "").replace("\xa0", " ")
            if "\x1b" in text:
                text = _COLOUR.sub("", text)
            *lines, rest = text.split("\n")
            rest = rest[:MAX_LINE_CHARS]
            yield list(map(self._from_json, lines)) if '"MESSAGE"' in text else lines
        if rest:
            yield [self._from_json(rest)]

    def _blocks(self) -> Iterator[bytes]:
        line_bytes = 0
        for data in blocks_of(self._stream):
            line_bytes = 0 if b"\n" in data or b"\r" in data else line_bytes + len(data)
            if line_bytes > MAX_SKIPPED_BYTES:
                raise InputError(f"{self._name} has a line of over {MAX_SKIPPED_BYTES // MB} MB; is it the right file?")
            # A crash leaves runs of NULs in a file, which would make it look like UTF-16.
            if data := _NUL_RUN.sub(b"", data):
                yield data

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

    def _exported(self) -> Iterator[_JournalEntry]:
        """The records of `journalctl -o export`."""
        fields: dict[str, str] = {}
        while line := self._stream.readline(MAX_LINE_CHARS):
            if line in (b"\n", b"\r\n"):
                yield msgspec.convert(fields, _JournalEntry)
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
            yield msgspec.convert(fields, _JournalEntry)

    def _sized_value(self) -> bytes:
        """A value with line breaks follows its length, so nothing in it can pass for a field."""
        left = int.from_bytes(self._stream.read(8), "little") + 1
        value = data = self._stream.read(min(left, MAX_LINE_CHARS))
        while left := left - len(data):
            if not (data := self._stream.read(min(left, MB))):
                raise InputError(f"{self._name} is damaged or cut short (a field ends early); copy or export it again")
        return value


@lru_cache(maxsize=64)
def _header(seconds: str, host: str) -> str:
    date = f"{datetime.fromtimestamp(int(seconds), UTC):%FT%TZ} " if seconds.isdecimal() else ""
    return f"{date}{host} kernel: " if re.fullmatch(r"[\w.-]{1,255}", host) else f"{date}kernel: "


def _as_line(entry: _JournalEntry) -> str:
    """Any program can call itself "kernel", but only the journal sets the transport."""
    message = entry.message
    if not message or (entry.transport or entry.sender or "kernel") != "kernel":
        return ""
    if not isinstance(message, str):
        message = bytes(message).decode(errors="replace")
    if entry.sender and entry.sender != "kernel":  # written to /dev/kmsg by root; the journal took its first word
        message = f"{entry.sender}: {message}"
    return _header(str(entry.time_us)[-16:-6], str(entry.host or "")) + message
