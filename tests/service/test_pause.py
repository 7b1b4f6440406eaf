import os
import socket
import time

import pytest

from slurm_power.config.schema import Config
from slurm_power.errors import SlurmPowerError
from slurm_power.history.alerts import dedup_key, resolved_keys
from slurm_power.lab.cluster import wait_for
from slurm_power.recorder.daemon import PauseWatch
from slurm_power.service.access import Access
from slurm_power.service.pause import PAUSABLE_PARTS, Pause, handle_pause_request, pause_file, pause_of
from slurm_power.wire.messages import PauseRequest
from slurm_power.wire.rpc import Caller

ADMIN = Caller(0, "root")


@pytest.fixture(scope="module")
def access():
    return Access(Config().slurm.client(may_use_pyslurm=True))


@pytest.fixture
def config(tmp_path):
    return Config(paths={"shared": tmp_path})


@pytest.fixture
def events():
    return []


@pytest.fixture
def ask(config, access, events):
    def ask(verb, caller=ADMIN, config=config, **fields):
        answer = handle_pause_request(config, access, caller, PauseRequest(verb=verb, **fields), events.append)
        return [pause["part"] for pause in answer["pauses"]]

    return ask


def test_parts_are_paused_and_lifted_apart(ask, events):
    assert ask("pause") == list(PAUSABLE_PARTS)
    assert ask("unpause", part="dimmer") == ask("list") == ["watchdog", "prioritizer"]
    assert ask("unpause") == ask("unpause") == []
    assert [event.kind for event in events] == ["pause"] * 3 + ["unpause"] * 3
    assert {key for event in events[3:] for key in resolved_keys(event)} == set(map(dedup_key, events[:3]))


def test_a_pause_runs_out_and_its_reason_is_only_text(ask, config, events):
    ask("pause", part="watchdog", for_s=600, reason="fans\x1b[2J")
    assert pause_of(config, "watchdog", time.time() + 500).set_by == "root"
    assert pause_of(config, "watchdog", time.time() + 700) is None
    assert events[0].summary.endswith(r": fans\x1b[2J")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"caller": Caller(12_345, "ann")}, "ann may not pause"),
        ({"part": "../caps"}, '"../caps" cannot be paused; name one of watchdog'),
        ({"for_s": float("nan")}, "--for is nan"),
        ({"reason": "x" * 201}, "keep it to 200"),
    ],
)
def test_a_refused_request_changes_nothing(ask, fields, message):
    with pytest.raises(SlurmPowerError, match=message):
        ask("pause", **fields)
    assert ask("list", caller=Caller(12_345, "ann")) == []


@pytest.mark.parametrize("content", [b"", b"\xff{", b'{"version": 1, "data": 5}', b'{"version": 2, "data": {}}'])
def test_a_file_that_cannot_be_read_is_a_pause_until_it_is_lifted(ask, config, tmp_path, content):
    pause_file(tmp_path, "watchdog").write_bytes(content)
    assert ask("list") == ask("list") == ["watchdog"]
    assert str(tmp_path) in pause_of(config, "watchdog", time.time()).reason
    assert ask("unpause") == []


def test_a_missing_shared_folder_is_a_pause_but_a_state_folder_not_yet_made_is_not(ask, tmp_path):
    gone = Config(paths={"shared": tmp_path / "gone"})
    assert ask("list", config=gone) == list(PAUSABLE_PARTS)
    with pytest.raises(SlurmPowerError, match=r"cannot use .*gone"):
        ask("unpause", config=gone)
    assert ask("list", config=Config(paths={"state": tmp_path / "gone"})) == []


def test_a_folder_that_hangs_is_a_pause_until_it_answers(config, tmp_path):
    path = pause_file(tmp_path, "dimmer")
    os.mkfifo(path)  # Opening it waits for a writer.
    assert "does not answer" in pause_of(config, "dimmer", time.time()).reason
    assert pause_of(config, "watchdog", time.time()).is_presumed
    with path.open("wb"):
        path.unlink()
    wait_for("the folder", lambda: pause_of(config, "dimmer", time.time()) is None, 10)


def test_a_standby_keeps_no_pause_that_the_first_host_would_not_see(ask, tmp_path):
    alone = Config(controller={"hosts": ["elsewhere", socket.gethostname()]}, paths={"state": tmp_path})
    with pytest.raises(SlurmPowerError, match="only elsewhere keeps pauses"):
        ask("pause", config=alone)


def test_a_pause_that_runs_out_is_reported_once_even_across_a_restart():
    watch, pause = PauseWatch(), Pause(set_by="root", set_at=0, ends_at=60)
    (event,) = (event for now in (59, 61, 63) for event in watch.tell("watchdog", pause, now))
    assert (event.kind, event.time) == ("unpause", 60)
    assert [again.id for again in PauseWatch().tell("watchdog", pause, 99)] == [event.id]


def test_a_presumed_pause_raises_an_alert_only_if_it_lasts():
    watch, presumed = PauseWatch(), Pause(set_by="unknown", set_at=0, is_presumed=True)
    seen = {0: presumed, 10: None, 35: presumed, 70: presumed, 80: presumed, 90: None}
    events = [(now, event.kind) for now, pause in seen.items() for event in watch.tell("dimmer", pause, now)]
    assert events == [(70, "pause"), (90, "unpause")]
