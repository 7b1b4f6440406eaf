"""Text that came from users, logs or hardware: its encoding, and how to show it safely."""

from collections.abc import Iterable


def encoding_of(data: bytes) -> str:
    """Whether a user's file is in ASCII, UTF-8, UTF-16 or Windows-1252, as the name of Python's codec."""
    has_nul = b"\0" in data
    if data.isascii() and not has_nul:  # This spares the hooks and the agent an import of 20 ms and 3 MB.
        return "ascii"
    import charset_normalizer

    # UTF-16 has a NUL in every line end. If it is offered for other files, short Windows ones are taken for Chinese.
    offered = ["utf_8", "cp1252", "utf_16", "utf_16_le", "utf_16_be"] if has_nul else ["utf_8", "cp1252"]
    found = charset_normalizer.from_bytes(data, cp_isolation=offered, threshold=100, preemptive_behaviour=False)
    encodings = [match.encoding for match in found] or ["utf_8"]  # the likeliest first
    # The library may rank valid UTF-8 below Windows-1252, as it does a file with a no-break space.
    return "utf_8" if "utf_8" in encodings and not has_nul else encodings[0]


def printable(text: str, max_length: int | None = None) -> str:
    """Escape whatever could move a terminal's cursor or start a new log line."""
    if max_length is not None and len(text) > max_length:
        text = text[:max_length] + "..."
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def quoted(text: str) -> str:
    """A value as an error message shows it."""
    return f'"{printable(text, 60)}"'


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def some_of(names: Iterable[str], most: int = 8) -> str:
    shown = [printable(name, 80) for name in names]
    more = f" and {len(shown) - most:,} more" if len(shown) > most else ""
    return ", ".join(shown[:most]) + more
