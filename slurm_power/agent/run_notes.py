"""The hooks' notes of each job's run, by which the plugin knows that slurmd 22.05 has skipped a prolog.

The prolog leaves `begun/ID` in the node's run folder. The epilog replaces it with `ended/ID`, which holds a version and
its variables, separated by NULs. The next prolog's launcher moves it back, so a step that finds it has had no prolog.
A job that runs with no call of our prolog gets no note. Like the hooks, this imports only the cheapest modules.
"""

import os

_VERSION = b"1"  # of announcements too, as in spank/gpupower.c
# By count and not by age, since a job's first step on a node may come days after its start.
_KEPT, _MOST = 1000, 1200


def _write(node_dir: str, folder: str, job_id: str, data: bytes) -> None:
    mask = os.umask(0o022)
    try:
        os.makedirs(f"{node_dir}/{folder}", 0o700, exist_ok=True)
    finally:
        os.umask(mask)
    draft = f"{node_dir}/{folder}/.{job_id}"
    with open(draft, "wb") as file:
        file.write(data)
    os.replace(draft, f"{node_dir}/{folder}/{job_id}")


def note_hook(kind: str, node_dir: str) -> None:
    job_id = str(int(os.environ["SLURM_JOB_ID"]))
    if kind == "prolog":
        _write(node_dir, "begun", job_id, b"")
        return
    begun = f"{node_dir}/begun/{job_id}"
    has_begun = os.path.exists(begun)
    # slurmd remembers the end of a job that never reached it, too. On 22.05 the plugin announces any that does.
    if has_begun or not os.path.exists(f"{node_dir}/announced/{job_id}"):
        _write(node_dir, "ended", job_id, encode(list(os.environ.items())))
        if len(ended := list(os.scandir(f"{node_dir}/ended"))) > _MOST:
            for entry in sorted(ended, key=lambda entry: entry.stat().st_mtime_ns)[:-_KEPT]:
                os.unlink(entry)
        if has_begun:
            os.unlink(begun)


def written_at(folder: str) -> dict[int, float]:
    """When each job's file in the folder was written, by job id."""
    found: dict[int, float] = {}
    if not os.path.isdir(folder):
        return found
    for name in os.listdir(folder):
        try:
            found[int(name)] = os.stat(f"{folder}/{name}").st_mtime
        except (FileNotFoundError, ValueError):  # It has just gone, or is a draft.
            continue
    return found


def ended_at(node_dir: str) -> dict[int, float]:
    return written_at(f"{node_dir}/ended")


def parse_variables(entries: list[bytes]) -> dict[str, str]:
    pairs = (os.fsdecode(entry).partition("=") for entry in entries)
    return {name: value for name, _, value in pairs}


def encode(variables: list[tuple[str, str]]) -> bytes:
    return b"\0".join([_VERSION, *(os.fsencode(f"{name}={value}") for name, value in variables)])


def variables_in(note: bytes) -> dict[str, str]:
    """Empty if the note is of another version."""
    version, *entries = note.split(b"\0")
    return parse_variables(entries) if version == _VERSION else {}


def read_variables(path: str) -> dict[str, str]:
    """Empty too if the file has gone."""
    try:
        with open(path, "rb") as file:
            return variables_in(file.read())
    except FileNotFoundError:
        return {}


def begun_since_boot(node_dir: str) -> list[int]:
    return sorted(job_id for job_id, at in written_at(f"{node_dir}/begun").items() if at)


def restore_begun(node_dir: str, job_ids: list[int]) -> None:
    """A boot empties the run folder, and the epilogs of the jobs that it has ended may come afterwards."""
    for job_id in job_ids:
        _write(node_dir, "begun", str(job_id), b"")
        os.utime(f"{node_dir}/begun/{job_id}", (0, 0))  # Most get no epilog, and must not be kept for ever.
