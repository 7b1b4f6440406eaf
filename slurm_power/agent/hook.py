"""The prolog and the epilog: tell the node's agent that a job starts or ends, and wait until it has acted.

Every job on every node waits for this, so its usual path imports only the cheapest standard modules.
"""

import _socket  # `socket` would add 11 ms of imports.
import os
import sys

from slurm_power.agent import run_notes
from slurm_power.config.job_options import HOOK_VARIABLES

REQUEST_VERSION = b"1"
SOCKET_NAME = "agent.sock"
DONE = b"done\n"
# Slurm expects a prolog to end within MessageTimeout, which is 10 s by default.
_AGENT_TIMEOUT_S = 6.0
# By their whole names, since a user can add any number of variables that begin with SPANK_.
_VARIABLES = (b"CUDA_VISIBLE_DEVICES", *map(str.encode, HOOK_VARIABLES))


def send_request(kind: str, variables: list[bytes], timeout_s: float) -> bytes:
    """Return the agent's response. Call it in the node's run folder, since a socket's path may have only 107 bytes."""
    connection = _socket.socket(_socket.AF_UNIX)
    try:
        connection.settimeout(timeout_s)
        connection.connect(SOCKET_NAME)
        connection.sendall(b"\0".join([REQUEST_VERSION, kind.encode(), *variables]))
        connection.shutdown(_socket.SHUT_WR)
        return connection.recv(4096)
    finally:
        connection.close()


def _ask_agent(folder: str, kind: str) -> bool:
    names = [name for name in os.environb if name.startswith(b"SLURM") or name in _VARIABLES]
    try:
        os.chdir(folder)
        return send_request(kind, [name + b"=" + os.environb[name][:4096] for name in names], _AGENT_TIMEOUT_S) == DONE
    except OSError:
        return False


def main(kind: str) -> None:
    """Takes the run folder and the config as arguments. Any other exit status than 0 would drain the node."""
    try:
        run_dir, config_path = map(os.path.abspath, sys.argv[1:])
        node = os.environ["SLURMD_NODENAME"]
        folder = f"{run_dir}/node/{node}"
        has_gpus = os.environ.get("SLURM_JOB_GPUS") or os.environ.get("CUDA_VISIBLE_DEVICES")
        try:  # noqa: SIM105  # contextlib is slow to import.
            run_notes.note_hook(kind, folder)
        except (OSError, ValueError):  # The caps matter more.
            pass
        if not _ask_agent(folder, kind) and (has_gpus or kind != "prolog"):
            from slurm_power.agent.standalone import run_hook

            run_hook(kind, node, folder, config_path)
    except Exception as error:
        import syslog

        job = os.environ.get("SLURM_JOB_ID")
        message = f"{kind} of job {job} failed, and the job goes on: {type(error).__name__}: {error}"
        syslog.openlog("slurm-power")
        syslog.syslog(syslog.LOG_ERR, message)
        print(f"slurm-power: {message}", file=sys.stderr)
