"""Jobs' lines for sacct. tests/cluster/long/test_sacct.py has them with a real slurmdbd."""

import threading
import time
from collections import defaultdict

import pytest

from slurm_power.config.load import parse_config
from slurm_power.history.records import LimitSpan, Usage
from slurm_power.history.store import Store
from slurm_power.recorder import sacct_comments
from slurm_power.recorder.sacct_comments import append_line
from slurm_power.slurm.accounting import AccountedJob, NoAccountingError
from slurm_power.slurm.records import SlurmError
from tests.meters.servers import until

LINE = "slurm-power(cap=400w energy=1.0wh dimmed=9s held=dimmer/rpp1:9s)"


@pytest.mark.parametrize(
    ("theirs", "on_22_05", "later"),
    [
        ("", True, True),
        ("billed to ml; ticket #7", True, True),
        ("gpu-power=410W power-tier=flexible", True, True),
        ("See Ticket 7", False, True),
        *(
            (text, False, False)
            for text in ("JS1:Short", "JS1:H4sIACj7KWIC/1XN==", '{"a": 1}', "[1]", "{}", "ab/+" * 12)
        ),
        *((text, False, False) for text in ("it's", "a\nb", "a\\b", "a|b", "caf\ufffd", "<a>b</a>", "a " * 600)),
    ],
)
def test_a_line_is_added_only_where_the_rest_survives(theirs, on_22_05, later):
    for keeps_case, is_safe in ((False, on_22_05), (True, later)):
        after = append_line(theirs, LINE, keeps_case=keeps_case)
        assert after == (f"{theirs} {LINE}".strip() if is_safe else None)
        assert not after or append_line(after, LINE, keeps_case=keeps_case) == after


class Database:
    def __init__(self):
        self.job, self.error, self.asked = AccountedJob("1", 1, ended_at=1000), None, 0
        self.fields, self.writes = defaultdict(str), 0

    def keeps_case(self, _slurm):
        return True

    def jobs(self, _slurm, _labels):
        self.asked += 1
        if self.error:
            raise self.error
        return {1: self.job}

    def read_comment(self, _slurm, _label, field):
        return self.fields[field]

    def overwritten_comment(self, _slurm, _field, _ours, _within_s):
        return None

    def write_comment(self, _slurm, _label, field, text):
        self.fields[field], self.writes = text, self.writes + 1


@pytest.fixture
def database(monkeypatch):
    database = Database()
    monkeypatch.setattr(sacct_comments, "accounting", database)
    monkeypatch.setattr(sacct_comments, "_EVERY_S", 0)
    return database


class Recorder:
    """A recorder, just started, that has received the job's last record."""

    def __init__(self, folder, top="", settings="", mode="enforce", has_received_end=True):
        self.config = parse_config(f"{top}\n[recorder]\nsacct_delay_s = 0.01\nsacct_per_minute = 60000\n{settings}")
        self.store = Store(folder / "history.sqlite")
        self.writer = sacct_comments.CommentWriter(self.store, print, threading.Event())
        spans = [LimitSpan(300, "dimmer", 9, "rpp1", 9, 9)]
        fields = {"cap_w": 400, "energy_j": 3600, "limits": spans, "mode": mode}
        usage = Usage(job_id=1, attempt=0, node="n1", uid=1, started_at=900, has_ended=True, **fields)
        if has_received_end:
            self.store.add([usage])
            self.writer.queue_ended_jobs([usage], self.config)

    def waiting(self):
        return self.store._db.execute("SELECT count(*) FROM unsummed").fetchone()[0]

    def run(self, is_done=None):
        def step():
            self.writer.step(self.config)
            return is_done() if is_done else not self.waiting()

        until("the writer", step)


def test_it_is_written_once_through_restarts_and_repeats(database, tmp_path):
    Recorder(tmp_path)
    Recorder(tmp_path, has_received_end=False).run()
    assert database.writes == 1
    Recorder(tmp_path).run()
    assert (database.fields, database.writes) == ({"AdminComment": LINE}, 1)


def test_it_goes_beside_what_jobstats_wrote(database, tmp_path):
    database.fields["AdminComment"] = "JS1:None"
    Recorder(tmp_path).run()
    assert database.fields == {"AdminComment": "JS1:None", "SystemComment": LINE}


@pytest.mark.parametrize(
    "job", [AccountedJob("1", 1, None), AccountedJob("1", 2, 1000), AccountedJob("1", 1, 5), AccountedJob("1", 1, 9e9)]
)
def test_it_waits_for_this_jobs_last_end(database, tmp_path, job):
    ended, database.job, recorder = database.job, job, Recorder(tmp_path)
    recorder.run(lambda: database.asked > 1)
    assert database.writes == 0
    database.job = ended
    recorder.run()
    assert database.writes == 1


def test_it_outlasts_slurmdbd_but_gives_up_where_there_is_none(database, tmp_path):
    database.error, recorder = SlurmError("down"), Recorder(tmp_path)
    with pytest.raises(SlurmError):
        recorder.run()
    assert recorder.waiting() == 1
    database.error = NoAccountingError()
    recorder.run()
    assert database.writes == 0


@pytest.mark.parametrize(
    ("top", "when", "mode", "writes"),
    [
        ("", "enforce", "observe", 0),
        ("", "always", "observe", 1),
        ("", "never", "enforce", 0),
        ('mode = "off"', "always", "enforce", 0),
    ],
)
def test_nothing_is_written_until_the_site_says_so(database, tmp_path, top, when, mode, writes):
    Recorder(tmp_path, top, f'sacct_summary = "{when}"', mode).run()
    assert database.writes == writes


def test_a_job_that_never_ends_is_given_up(tmp_path):
    queue, now = Store(tmp_path / "history.sqlite").pending_comments, time.time()
    queue.add([1], now, 120)
    counts = [len(queue.take_due(9, now + later_s, 120)) for later_s in (119, 121, 122, 8 * 86_400, 9 * 86_400)]
    assert counts == [0, 1, 0, 1, 0]
