"""The files that ship beside the package: prolog/, epilog/, spank/ and etc/."""

import re
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent.parent


def asset(name: str) -> Path:
    """The path of a file that ships with us. A wheel has prolog/, epilog/, spank/ and etc/ under share/, and a checkout
    at its top.
    """
    share = _PACKAGE / "share"
    return (share if share.is_dir() else _PACKAGE.parent) / name


def filled(name: str, /, **values: object) -> bytes:
    """A template with each @NAME@ replaced."""
    return re.sub(r"@([A-Z_]+)@", lambda match: str(values[match[1].lower()]), asset(name).read_text()).encode()
