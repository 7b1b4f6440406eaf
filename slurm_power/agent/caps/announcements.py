"""Files that say that a job is on this node: one for each job, until its epilog.

The SPANK plugin writes one as a job's first step starts, with the job's two options. The prolog writes one under
`mode = "off"`, with all that Slurm told it. A file holds a version and then variables, separated by NULs.
"""

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path

from slurm_power.files import make_folder, write_atomically

_VERSION = b"1"


class Announcements:
    def __init__(self, run_dir: Path) -> None:
        self._folder = run_dir / "announced"

    def prepare(self) -> None:
        """The plugin makes no folder."""
        make_folder(self._folder, 0o700)

    def written_ns(self) -> dict[int, int]:
        """By job id. The time tells a job's announcement from that of its earlier run."""
        found = {}
        with contextlib.suppress(FileNotFoundError), os.scandir(self._folder) as entries:
            for entry in entries:
                if entry.name.isascii() and entry.name.isdigit():
                    with contextlib.suppress(FileNotFoundError):
                        found[int(entry.name)] = entry.stat().st_mtime_ns
        return found

    def read(self, job_id: int) -> dict[str, str]:
        """Empty if the file has gone, or is of another version."""
        try:
            version, *variables = (self._folder / str(job_id)).read_bytes().split(b"\0")
        except FileNotFoundError:
            return {}
        if version != _VERSION:
            return {}
        pairs = (os.fsdecode(variable).partition("=") for variable in variables)
        return {name: value for name, _, value in pairs}

    def write(self, job_id: int, variables: Mapping[str, str]) -> None:
        self.prepare()
        pairs = (os.fsencode(f"{name}={value}") for name, value in variables.items())
        write_atomically(self._folder / str(job_id), b"\0".join([_VERSION, *pairs]))

    def remove(self, job_id: int) -> None:
        (self._folder / str(job_id)).unlink(missing_ok=True)
