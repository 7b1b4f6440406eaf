"""A process named slurmstepd stands in for one; tests/cluster has the real thing."""

import os
import shutil
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

from slurm_power.agent.steps import NodeSteps
from slurm_power.files import StateFile

STEPD = """
import socket, subprocess, sys, time, psutil
open("/proc/self/comm", "w").write(sys.argv[2])
line = socket.socket(socket.AF_UNIX)
line.bind(sys.argv[1])
line.listen()
HALF_DEAD = "import ctypes, sys, threading; threading.Thread(target=sys.stdin.read).start()"
HALF_DEAD += "; ctypes.CDLL(None).pthread_exit(0)"
if sys.argv[3] != "empty":
    task = psutil.Popen(["cat"] if sys.argv[3] == "busy" else [sys.argv[4], "-c", HALF_DEAD])
while sys.argv[3] == "half dead" and task.status() != "zombie":
    time.sleep(0.01)
print(flush=True)
sys.stdin.read()
"""


@contextmanager
def stepds():
    with ExitStack() as stack:
        folder = subprocess.check_output(["mktemp", "-d"], text=True).strip()  # A socket's path must be short.
        stack.callback(shutil.rmtree, folder)

        def start(socket_name, name="slurmstepd", state="empty"):
            title = f"slurmstepd: [{socket_name.partition('_')[2]}]"
            argv = [title, "-c", STEPD, f"{folder}/{socket_name}", name, state, sys.executable]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONHOME": sys.base_prefix}
            process = stack.enter_context(subprocess.Popen(argv, executable=sys.executable, env=environment, **pipes))
            process.stdout.readline()
            return process

        StateFile(Path(folder, "spool.json"), str, str).save(folder)
        start.folder, start.on_node = Path(folder), NodeSteps("unit", Path(folder))
        yield start
