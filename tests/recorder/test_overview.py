"""From the statuses that the real daemons' logic sends to the overview and its problems."""

from types import SimpleNamespace
from unittest.mock import Mock

import msgspec
import pytest

from slurm_power.config.load import parse_config
from slurm_power.dimmer.reporting import StatusBuilder
from slurm_power.history.records import Event, Hello
from slurm_power.recorder.status import cache
from slurm_power.recorder.status.cache import SlurmNodes, Visibility
from slurm_power.recorder.status.model import Overview
from slurm_power.service.pause import Pause
from slurm_power.slurm.node_summaries import parse_groups
from slurm_power.watchdog.events import health_status
from slurm_power.watchdog.nodes.liveness import ReceivedHeartbeat
from slurm_power.wire.messages import decode, encode
from slurm_power.wire.sockets import MAX_MESSAGE_BYTES
from slurm_power.wire.status import CurtailmentRow, DaemonStatus, DimmedJobRow, HealthStatus, PowerStatus, cut_to_fit
from tests.dimmer.hall import METER, Hall, device, hardware, panel
from tests.watchdog.world import World


@pytest.fixture(autouse=True)
def surroundings(monkeypatch, tmp_path):
    """The status cache gets the clock and the pauses of the newest `Recorder`."""
    monkeypatch.setattr(Recorder, "state_dir", tmp_path)
    monkeypatch.setattr(cache, "time", SimpleNamespace(time=lambda: Recorder.newest.now))
    cache.time.monotonic = cache.time.time
    monkeypatch.setattr(cache, "pause_of", lambda _config, part, _now: Recorder.newest.pauses.get(part))


class Recorder:
    """A real status cache, with a fake Slurm and an empty history."""

    newest = state_dir = None

    def __init__(self, config, sinfo="idle|n[1-2]|none", now=1000):
        Recorder.newest = self
        self.config, self.sinfo, self.now = config, sinfo, now
        self.jobs, self.pauses, self.slurm_error = {}, {}, None  # A job has a label, a uid, a name and a user.
        self._statuses = StatusBuilder("ctl")
        self._poller = Mock()
        self.restart()

    def restart(self):
        self.cache = cache.StatusCache(self, Mock(events=lambda **_: []), self._poller)

    def receive_status(self, status):
        self.cache.receive([decode(encode(status), DaemonStatus)])

    def receive_hellos(self, part, *hosts, **more):
        self.cache.receive(Hello(part=part, host=host, version="1", config="", **more) for host in hosts)

    def follow_hall(self, hall, seconds=0):
        hall.run(seconds)
        self.now += seconds
        outcome = hall.controller.tick(hall._readings, hall.now_s, hall.now_s)
        self.receive_status(self._statuses.write(hall.controller, outcome, {}, self.now))
        return self.overview()

    def follow_world(self, world):
        self.now = world.now
        heartbeats = {node: ReceivedHeartbeat(heartbeat, world.now) for node, heartbeat in world.heartbeats.items()}
        self.receive_status(health_status("ctl", world.journal, heartbeats, world.config, world.now))
        return self.overview()

    def overview(self, **visibility):
        self._poller.owners = {raw_id: job[:2] for raw_id, job in self.jobs.items()}
        self._poller.names = {raw_id: job[2:] for raw_id, job in self.jobs.items()}
        self._poller.nodes = SlurmNodes(parse_groups(self.sinfo.encode()), self.now, self.slurm_error)
        return msgspec.json.decode(msgspec.json.encode(self.cache.answer(Visibility(**visibility))), type=Overview)


def alarms(overview):
    return [(problem.severity, problem.kind) for problem in overview.problems if problem.severity != "info"]


def problem(overview, kind):
    (found,) = (problem for problem in overview.problems if problem.kind == kind)
    return found


def states(overview):
    return [(daemon.part, daemon.state) for daemon in overview.daemons]


@pytest.fixture
def recorder(surroundings):
    return Recorder(Hall().config)


def test_a_daemon_that_never_ran_is_an_alarm_only_if_it_leaves_a_power_tree_unwatched(recorder):
    assert recorder.overview().problems == []
    overview = Recorder(panel(5000).config).overview()
    assert (alarms(overview), overview.nodes) == ([("warning", "absent")], {"unwatched": "n[1-2]"})
    assert {state for _, state in states(overview)} == {"absent"}
    assert [(d.level, d.draw_w, d.meter) for d in overview.devices] == [("unknown", None, "unknown")]


def test_a_dimmed_job_keeps_its_start_and_its_device_until_it_is_restored():
    hall = panel(7000)
    recorder = Recorder(hall.config)
    hall.start(7, "n1", "n2")
    recorder.jobs = {7: ("5_2", 1, "llama", "ann")}
    assert recorder.follow_hall(hall, 60).problems == []

    hall.curtail("a", "60%")
    first = recorder.follow_hall(hall, 10)
    ((job,), (a,)) = first.dimmed, first.devices
    assert (job.job, job.name, job.user, job.gpus, job.cap_w) == ("5_2", "llama", "ann", 8, 700)
    assert (job.limit_w, job.device) == (hall.cap_w(7), "a")
    assert (a.level, a.meter, a.draw_w) == ("limiting", "ok", round(hall.draw_w("a")))
    assert a.effective_w == pytest.approx(0.6 * a.budget_w, abs=1)
    assert [problem.kind for problem in first.problems] == ["near_budget", "dimmed", "curtail"]

    hall.curtail("a", None)
    (climbing,) = recorder.follow_hall(hall, 3).dimmed
    assert (climbing.since, climbing.device) == (job.since, "a")
    assert recorder.follow_hall(hall, 200).dimmed == []


def test_floors_that_are_not_enough_and_a_lost_meter():
    hall = panel(7000)
    recorder = Recorder(hall.config)
    hall.start(7, "n1", "n2")
    hall.curtail("a", "10%")
    hall.meters["a"] = lambda watts: None
    overview = recorder.follow_hall(hall, 60)
    assert alarms(overview) == [("critical", "over_budget"), ("warning", "meter_lost")]
    assert (overview.nodes, overview.devices[0].is_estimate) == ({"held": "n[1-2]"}, True)
    assert "ease the curtailment" in overview.problems[0].next


def test_an_overload_in_observe_mode_says_that_nothing_was_done():
    hall = panel(4000, mode="observe")
    hall.start(7, "n1", "n2")
    overview = Recorder(hall.config).follow_hall(hall, 20)
    assert alarms(overview) == [("critical", "overload")]
    assert "nothing" in overview.problems[0].done
    assert problem(overview, "dimmed").what == "1 job would be dimmed, for a (observe mode)"


def test_a_full_phase_outranks_its_devices_watts():
    phases = f'volts = 400\namps = 20\nphases = {{ L2 = "n1" }}\n{METER}'
    hall = Hall(hardware("n[1-2]"), device("a", 20_000, "n1", phases), device("b", 20_000, "n2"))
    hall.start(7, "n1", "n2")
    a, b = Recorder(hall.config).follow_hall(hall, 60).devices
    assert (a.rating, b.rating) == ("a L2", None)
    assert a.load > 3 * a.draw_w / a.effective_w


def test_dimmerd_with_no_tree_is_off():
    hall = Hall()
    overview = Recorder(hall.config).follow_hall(hall)
    assert (overview.problems, overview.devices, states(overview)[0]) == ([], [], ("dimmerd", "off"))


def test_a_silent_dimmerd_leaves_no_device_looking_calm_even_if_it_still_says_hello():
    hall = panel(7000)
    recorder = Recorder(hall.config)
    assert recorder.follow_hall(hall).devices[0].level == "ok"
    recorder.now += 10
    recorder.receive_hellos("dimmerd", "ctl")
    overview = recorder.overview()
    assert alarms(overview) == [("critical", "daemon_silent")]
    assert (overview.power.is_stale, overview.devices[0].level) == (True, "unknown")
    assert overview.problems[0].next == "on ctl: systemctl status slurm-power-dimmerd"


def test_a_restart_of_the_recorder_hides_no_silence(recorder):
    recorder.receive_hellos("prioritizer", "ctl")
    recorder.receive_hellos("agent", "n1", "gone")
    recorder.now += 100
    recorder.cache.receive([Hello(part="agent", host="n2", version="1", config=""), HealthStatus(host="ctl")])
    recorder.restart()
    overview = recorder.overview()
    assert states(overview) == [("dimmerd", "off"), ("watchdog", "awaited"), ("prioritizer", "silent")]
    assert overview.nodes == {"silent": "n1", "unknown": "n2"}
    recorder.now += 100
    assert recorder.overview().nodes == {"silent": "n[1-2]"}
    assert alarms(recorder.overview())[0] == ("critical", "daemon_silent")
    recorder.config = parse_config('mode = "off"')
    assert recorder.overview().problems == []


def test_a_standby_never_speaks_for_the_cluster_and_a_retired_one_is_forgotten(recorder):
    recorder.receive_status(HealthStatus(host="second", is_standby=True))
    assert problem(recorder.overview(), "stale").what == "watchdog runs, but only as a standby"
    recorder.receive_status(HealthStatus(host="ctl"))
    assert recorder.overview().problems == []
    for later_s, expected in ((100, [("warning", "daemon_silent")]), (8 * 86_400, [])):
        recorder.now += later_s
        recorder.receive_status(HealthStatus(host="ctl"))
        assert alarms(recorder.overview()) == expected


def test_slurms_own_states_and_reasons(recorder):
    recorder.receive_hellos("agent", *(f"n{number}" for number in range(1, 8)))
    recorder.now += 100
    recorder.receive_hellos("agent", "n1", "n6")
    recorder.sinfo = (
        "mixed|n1|none\ndown*|n2|Not responding\nidle~|n[3,6]|none\ndraining|n4|new | fans\nof the rack\n"
        "drained*|n5|pwr:xid79\nallocated*|n7|none\n"
    )
    overview = recorder.overview()
    assert overview.nodes == {"down": "n[2,7]", "drained": "n5", "out": "n4", "asleep": "n3", "ok": "n[1,6]"}
    assert ("n4", "new | fans") in [(group.nodes, group.reason) for group in overview.out_of_service]
    recorder.slurm_error = "sinfo failed"
    overview = recorder.overview()
    assert (alarms(overview)[0], overview.nodes["unknown"]) == (("critical", "slurm"), "n[1,6]")


def test_an_incident_from_the_fault_to_the_restart():
    world = World()
    recorder = Recorder(world.config)
    world.run_job(7, "n1")
    world.settle(world.finding(code="xid79", remedy="reboot", attempts={7: 0}))
    overview = recorder.follow_world(world)
    drain = problem(overview, "drain")
    assert (drain.what, drain.next, drain.events) == ("n1 is drained: xid79 bad (event 1)", "scontrol reboot n1", (1,))
    assert drain.done.startswith("1 job requeued")
    assert [(job.job, job.stage) for job in overview.recoveries] == [("7", "requeued")]
    world.wait(700)
    assert alarms(recorder.follow_world(world))[0] == ("critical", "recovery_stuck")
    world.run_job(7, "n2", attempt=1)
    world.settle()
    overview = recorder.follow_world(world)
    assert (alarms(overview), overview.recoveries) == ([("warning", "drain")], [])
    assert overview.problems[0].done.startswith("1 job running again")


def test_a_storm_folds_and_the_brake_comes_first():
    world = World("max_drains = 5", nodes=300)
    world.settle(*(world.finding(f"n{number}", "drain", "nvml-hang", remedy="reboot") for number in range(1, 301)))
    overview = Recorder(world.config).follow_world(world)
    assert alarms(overview) == [("critical", "brake"), ("warning", "drain")]
    assert overview.problems[0].what == "295 nodes (n[6-300]) are faulty and in service: nvml-hang bad"
    assert overview.problems[1].next == "scontrol reboot n[1-5]"


def test_a_job_that_cannot_be_requeued_is_critical():
    world = World()
    world.run_job(7, "n1", can_requeue=False)
    world.settle(world.finding(attempts={7: 0}))
    first = Recorder(world.config).follow_world(world).problems[0]
    assert (first.severity, first.next) == ("critical", "scancel 7")


@pytest.mark.parametrize("kind", ["cap_failed", "would_drain"])
def test_warnings_that_nothing_ends_fold_and_fade(recorder, kind):
    recorder.cache.receive(Event(kind=kind, node=f"n{n % 2 + 1}", summary="why", time=recorder.now) for n in range(9))
    recorder.cache.receive([Event(kind="dim", summary="no warning", time=recorder.now)])
    for later_s, expected in ((0, [("warning", "n[1-2]")]), (601, [("info", "n[1-2]")]), (3000, [])):
        recorder.now += later_s
        assert [(problem.severity, problem.nodes) for problem in recorder.overview().problems] == expected


def test_a_folded_warning_says_whose_words_it_quotes_and_private_data_says_that_it_hides_it(recorder):
    recorder.cache.receive(Event(kind="cap_failed", node=f"n{n}", summary=f"gpu{n}", time=990 + n) for n in (1, 2))
    (folded,) = recorder.overview().problems
    assert ("last on n2" in folded.what, folded.what[-4:], folded.next[-5:]) == (True, "gpu2", "-w n2")
    assert [problem.kind for problem in recorder.overview(hides_events=True).problems] == ["hidden"]


@pytest.mark.parametrize("is_one_check", [False, True])
def test_observe_modes_fault_is_shown_for_as_long_as_it_lasts(is_one_check):
    world = World()
    world.config = parse_config(
        'mode = "enforce"\n[checks]\nobserve = ["nvml"]' if is_one_check else 'mode = "observe"'
    )
    recorder = Recorder(world.config)
    for _ in range(15):  # 75 minutes of an agent's repeats
        finding = world.finding(code="gpu-lost", check="nvml", is_persistent=True)
        world.heartbeat(faults=() if is_one_check else (finding.key,))
        world.settle(finding)
        world.now += 300
    overview = recorder.follow_world(world)
    assert problem(overview, "would_drain").what == "n1 is faulty and in service: gpu-lost"
    assert (alarms(overview), overview.nodes["faulty"]) == ([("warning", "would_drain")], "n1")
    recorder.sinfo = "drained|n1|fans"
    assert alarms(recorder.overview()) == []

    recorder.sinfo = "idle|n1|none"
    world.heartbeat()
    world.now += 300 * is_one_check
    assert recorder.follow_world(world).problems == []


def test_private_data_keeps_other_jobs_and_the_nodes_out_of_every_field(recorder):
    world = World()
    world.run_job(4242, "n1")
    world.settle(world.finding(attempts={4242: 0}))
    recorder.follow_world(world)
    recorder.jobs = {11: ("11", 5, "mine", "me"), 4343: ("4343", 1, "secret", "other")}
    lines = [DimmedJobRow(job_id, 4, 700, 500, "a", 0, is_observed=False) for job_id in (11, 4343, 4444)]
    recorder.receive_status(
        PowerStatus(host="ctl", dimmed=lines, curtailments=[CurtailmentRow("rpp9", 1, 0, None, "root")])
    )
    recorder.cache.receive([Event(kind="cap_failed", job_id=4343, summary="job 4343", time=recorder.now)])
    secrets = (b"4242", b"4343", b"4444", b"secret", b"other", b"n1", b"xid48", b"rpp9")

    def leaks(**visibility):
        text = msgspec.json.encode(recorder.overview(**visibility)).replace(b"other users", b"")
        assert b"mine" in text
        return [secret for secret in secrets if secret in text]

    assert leaks() == list(secrets)
    assert leaks(owner_uid=5) == [b"n1", b"xid48", b"rpp9"]
    assert leaks(owner_uid=5, hides_nodes=True) == []


def test_pauses_fold_and_their_reason_stays_text(recorder):
    pause = Pause(set_by="ann", set_at=900, reason="new\x1b[2J driver")
    recorder.pauses = {"watchdog": pause, "dimmer": pause}
    assert problem(recorder.overview(), "pause").what == r"watchdog, dimmer are paused by ann: new\x1b[2J driver"


def test_a_status_that_is_too_large_loses_its_mildest_rows_and_says_so(recorder):
    lines = [DimmedJobRow(job_id, 1, 700, 500, "d" * 60, 0, is_observed=False) for job_id in range(20_000)]
    status = cut_to_fit(PowerStatus(host="ctl", dimmed=lines, short=["a"]))
    assert len(encode(status)) < MAX_MESSAGE_BYTES
    assert (status.dimmed, status.short) == (lines[:10_000], ["a"])
    recorder.receive_status(status)
    assert problem(recorder.overview(), "dimmed").what.startswith("20,000 jobs are dimmed")


def test_an_outdated_plugin_shows_until_it_is_rebuilt(recorder):
    recorder.receive_hellos("agent", "n1", "n2", has_outdated_plugin=True)
    found = problem(recorder.overview(), "plugin_outdated")
    assert (found.nodes, found.next.endswith(": slurm-power install")) == ("n[1-2]", True)
    recorder.receive_hellos("agent", "n1", "n2")
    assert ("warning", "plugin_outdated") not in alarms(recorder.overview())
