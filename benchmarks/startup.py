"""Times `--help` and a Tab in bash, beside an empty Python. They take turns, so a busy moment costs them all alike."""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROUNDS = 20
TARGET_MS = 150
EVERYDAY = ("job", "run", "status", "top", "events", "node", "release", "pause", "curtail", "triage", "doctor")
COMMAND = str(Path(sys.executable).with_name("slurm-power"))
TAB = (
    'source "$0"; PATH=${1%/*}:$PATH; COMP_WORDS=(slurm-power report energy --st); COMP_CWORD=3; '
    "_slurm_power_completion slurm-power; [ $COMPREPLY = --starttime ]"
)
IMPORT_ALL = "from slurm_power.cli.main import cli; [cli.get_command(None, name) for name in cli.list_commands(None)]"


def run_ms(argv: list[str]) -> float:
    began_s = time.perf_counter()
    subprocess.run(argv, check=True, stdout=subprocess.DEVNULL)
    return (time.perf_counter() - began_s) * 1000


def main() -> None:
    with tempfile.NamedTemporaryFile() as script:
        subprocess.run([COMMAND, "completion", "bash"], stdout=script, check=True)
        baselines = {
            "an empty Python": [sys.executable, "-c", ""],
            "importing click": [sys.executable, "-c", "import click"],
            "importing every command": [sys.executable, "-c", IMPORT_ALL],
        }
        ours = {"--help": [COMMAND, "--help"]}
        ours |= {f"{name} --help": [COMMAND, name, "--help"] for name in EVERYDAY}
        ours["a first Tab in a new bash"] = ["bash", "-c", TAB, script.name, COMMAND]
        rounds = [{name: run_ms(argv) for name, argv in (baselines | ours).items()} for _ in range(ROUNDS)]
    medians_ms = {name: statistics.median(each[name] for each in rounds) for name in rounds[0]}
    print(f"{'WHAT':28}{'MEDIAN':>10}{'WORST':>10}")
    for name, median_ms in medians_ms.items():
        print(f"{name:28}{median_ms:7.0f} ms{max(each[name] for each in rounds):7.0f} ms")
    if slow := [name for name in ours if medians_ms[name] >= TARGET_MS]:
        sys.exit(f"these should take under {TARGET_MS} ms: {', '.join(slow)}")


if __name__ == "__main__":
    main()
