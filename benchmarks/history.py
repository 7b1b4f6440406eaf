"""Backs up 1,000,000 events and then lets them all expire, while a real recorder is asked and written to."""

import sqlite3
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

from slurm_power.config.load import load_config
from slurm_power.history.records import Event
from slurm_power.history.store import Store
from slurm_power.lab import cluster
from slurm_power.lab.cluster import LabUser
from slurm_power.lab.layout import Lab, LabSpec
from slurm_power.recorder.client import ask_events
from slurm_power.wire.messages import EventsQuery

EVENTS = 1_000_000
MOST_WAIT_S = 0.5
DEADLINE_S = 600


def fill(history: Path) -> None:
    # Under a day past the limit that is set later: older records would make the recorder doubt its clock.
    first = time.time() - 1.5 * 86_400
    summary = "job dimmed from 700 W to 493 W per GPU: rpp1 draws 6000 W of its 4480 W"
    with closing(Store(history)) as store:
        store.add(
            Event(kind="dim", summary=summary, node=f"n{n % 10_000}", job_id=n // 4, time=first + n / 100)
            for n in range(EVENTS)
        )


def waits(lab: Lab, title: str, is_done: Callable[[], bool]) -> float:
    config, began_s, waits_s = load_config(lab.config_path), time.perf_counter(), []
    while not waits_s or not is_done():
        asked_s = time.perf_counter()
        if asked_s - began_s > DEADLINE_S:
            sys.exit(f"the {title} has not ended after {DEADLINE_S} s")
        ask_events(config, EventsQuery(limit=1))
        waits_s.append(time.perf_counter() - asked_s)
        time.sleep(0.05)
    print(
        f"{title}: {time.perf_counter() - began_s:.1f} s; the slowest of {len(waits_s)} answers: {max(waits_s):.3f} s"
    )
    return max(waits_s)


def one_delete_s(copy: Path) -> float:
    with closing(sqlite3.connect(copy)) as db:
        db.execute("PRAGMA journal_mode=WAL")
        began_s = time.perf_counter()
        with db:
            db.execute("DELETE FROM events WHERE time < ?", (time.time() - 86_400,))
        return time.perf_counter() - began_s


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, cluster.running(Lab(Path(folder)), LabSpec(nodes=1)) as lab:
        user, history, copy = (
            LabUser(lab),
            load_config(lab.config_path).paths.state / "recorder/history.sqlite",
            lab.folder / "copy",
        )
        cluster.ask_service_manager(lab, "kill", "recorder")
        fill(history)
        cluster.start(lab, "recorder")
        user.submit("--gres=gpu:1", "--wrap", "sleep 3600")  # Its record is written every second.
        with ThreadPoolExecutor() as pool:
            backup = pool.submit(user.attempt, "slurm-power", "backup", copy, timeout_s=600)
            longest_s = waits(lab, "backup", backup.done)
        backup.result().check_returncode()
        print(backup.result().stdout, end="")
        lab.config_path.write_text(lab.config_path.read_text() + "\n[recorder]\nkeep_days = 1\n")
        cluster.ask_service_manager(lab, "kill", "recorder")
        cluster.start(lab, "recorder")
        with closing(sqlite3.connect(history)) as db:
            old = f"SELECT 1 FROM events WHERE time < {time.time() - 86_400} LIMIT 1"
            longest_s = max(longest_s, waits(lab, "expiry", lambda: not db.execute(old).fetchall()))
        print(f"baseline, one DELETE, during which nothing would be answered: {one_delete_s(copy):.1f} s")
    if longest_s > MOST_WAIT_S:
        sys.exit(f"no answer should take over {MOST_WAIT_S} s")


if __name__ == "__main__":
    main()
