"""How many requests wrapped jobs make of slurmctld, and that none that is slow or refused costs a requeue."""

import contextlib
import random
import re
import threading
import time
from types import SimpleNamespace

import msgspec
import pytest

from slurm_power.errors import SlurmPowerError
from slurm_power.job import policy, slurm_link
from slurm_power.job.environment import JobEnvironment, RunOptions
from slurm_power.job.slurm_link import DaemonClient, RelayedState, SlurmLink
from slurm_power.lab.cluster import wait_for
from slurm_power.service import job_relay
from slurm_power.service.job_relay import JobRelay
from slurm_power.slurm.client import Slurm
from slurm_power.slurm.own_job import JobState, OwnJob
from slurm_power.slurm.records import SlurmError
from slurm_power.wire.messages import JobStateQuery, RelayRequest, RequeueRequest, decode, encode
from slurm_power.wire.rpc import Caller

OWNER, OTHER = Caller(1000, "owner"), Caller(1001, "other")
DAY_S, ALLOWANCE_PER_S = 86_400, 2


class Controller(Slurm):
    """Answers the few commands in question for one user's jobs, and notes each."""

    def __init__(self, jobs, conf=None):
        super().__init__()
        self.conf, self.commands, self.failures, self.ends_at = conf, [], [], int(time.time()) + DAY_S
        self.states = dict.fromkeys(range(1, jobs + 1), ("RUNNING", 0))
        self.other_job = None  # when it was submitted and became eligible

    def run(self, command, *arguments, stdin="", check=True):
        self.commands.append(command)
        words = " ".join((*arguments, stdin))
        if self.failures:
            raise SlurmError(self.failures.pop())
        if command == "sinfo":
            return b"n1|mixed+drain|\n"
        if words.endswith("JobID:|,UserID:| "):
            return b"1|1000|\n2|1000|\n3|1001|\n"
        if "Name:|" in words and self.other_job:
            return "2|2|N/A|N/A|N/A|PENDING|0|1000|1|1|{}|{}|N/A|N/A|N/A||normal|next|\n".format(
                *self.other_job
            ).encode()
        if "EndTime" in words:
            rows = (f"{job}|{job}|N/A|N/A|N/A|{state}|{attempt}" for job, (state, attempt) in self.states.items())
            return "".join(f"{row}|1000|1|1|1|1|1|{self.ends_at}|N/A|n1|normal|\n" for row in rows).encode()
        for is_careful, job in re.findall(r"requeue (Incomplete )?(\d+)", words):
            state, attempt = self.states[int(job)]
            if state == "RUNNING" or not is_careful:
                self.states[int(job)] = "PENDING", attempt + 1
        return b""

    @property
    def requests(self):
        return len(self.commands) + self.commands.count("sinfo") + self.commands.count("squeue")  # for the partitions


@pytest.fixture
def relay_to(monkeypatch):
    monkeypatch.setattr(job_relay, "_MIN_SLEEP_S", 0.01)

    def make(controller, *, mode="observe", hides_nodes=False):
        config = SimpleNamespace(mode=mode, slurm=SimpleNamespace(client=lambda: controller))
        daemon = SimpleNamespace(config=config, attempt=lambda cycle: cycle())
        return JobRelay(daemon, SimpleNamespace(hides=lambda *_: hides_nodes))

    return make


def answers(relay, caller, questions):
    def have_all():
        found = [relay.answer(caller, question) for question in questions]
        return all(found) and found

    return wait_for("the answers", have_all, 30)


def test_a_daemon_answers_five_hundred_jobs_from_one_reading(relay_to):
    controller = Controller(500)
    found = answers(relay_to(controller), OWNER, [JobStateQuery(job, 0, 30) for job in controller.states])
    assert {(one["standing"]["user_jobs"], *one["standing"]["drained"]) for one in found} == {(500, "n1")}
    assert controller.requests <= 6  # A question that comes during the first reading brings on a second.


def test_a_daemon_requeues_five_hundred_jobs_once_each_in_a_few_commands(relay_to):
    controller = Controller(500)
    found = answers(relay_to(controller), OWNER, [RequeueRequest(job, 0) for job in controller.states])
    assert (found, set(controller.states.values())) == ([{"is_done": True}] * 500, {("PENDING", 1)})
    assert len(controller.commands) < 40


@pytest.mark.parametrize(
    ("before", "has_successor", "after"),
    [
        (("TIMEOUT", 0), False, ("PENDING", 1)),
        (("TIMEOUT", 0), True, None),
        (("CANCELLED", 0), False, None),
        (("FAILED", 0), False, None),
        pytest.param(("RUNNING", 1), False, None, id="a later attempt"),
    ],
)
def test_a_late_order_requeues_only_a_job_that_has_timed_out_and_freed_no_other(relay_to, before, has_successor, after):
    controller = Controller(1)
    controller.states[1], controller.ends_at = before, 500
    controller.other_job = 100, 501 if has_successor else 100
    assert answers(relay_to(controller), OWNER, [RequeueRequest(1, 0)]) == [{"is_done": bool(after)}]
    assert controller.states[1] == (after or before)


@pytest.mark.parametrize("eligible_at", [501, "N/A"])
def test_a_job_whose_trap_has_resubmitted_it_at_its_time_limit_is_not_requeued_too(relay_to, eligible_at):
    controller = Controller(1)
    controller.states[1], controller.ends_at = ("TIMEOUT", 0), 500
    controller.other_job = 501, eligible_at
    assert answers(relay_to(controller), OWNER, [RequeueRequest(1, 0)]) == [{"is_done": False}]
    assert controller.states[1] == ("TIMEOUT", 0)


def test_the_successor_is_seen_though_the_controller_has_no_name_for_its_user(relay_to, mocker):
    """As under AuthInfo=use_client_ids. Asked for such a uid, squeue shows no job and succeeds."""
    mocker.patch("pwd.getpwuid", side_effect=KeyError)
    controller, asked = Controller(1), []
    controller.states[1], controller.ends_at, plain = ("TIMEOUT", 0), 500, controller.run
    controller.other_job = 501, 501

    def run(*words, **how):
        asked.extend(words)
        return b"" if "--user=1000" in words else plain(*words, **how)

    controller.run = run
    assert answers(relay_to(controller), OWNER, [RequeueRequest(1, 0)]) == [{"is_done": False}]
    assert controller.states[1] == ("TIMEOUT", 0)
    assert "--jobs=1,2" in asked  # and not the other user's


def test_a_late_requeue_of_a_task_revives_those_who_wait_for_its_whole_array(relay_to, mocker):
    controller, revive = Controller(1), mocker.patch.object(job_relay.dependencies, "revive")
    controller.states[1], plain = ("TIMEOUT", 0), controller.run
    controller.run = lambda *words, **how: plain(*words, **how).replace(b"1|1|N/A|N/A|", b"1|1|7|N/A|")
    answers(relay_to(controller), OWNER, [RequeueRequest(1, 0)])
    assert set(revive.call_args.args[1]) == {"1_7", "1"}


def test_a_requeue_that_a_slow_slurmctld_never_got_to_does_not_count_as_refused(relay_to, mocker):
    controller = Controller(5)
    plain = controller.run

    def run(command, *arguments, stdin="", **how):
        shown = plain(command, *arguments, stdin=stdin.partition("\n")[0], **how)
        if stdin.count("\n") > 1:
            raise SlurmError("scontrol gave no answer in 10 s")
        return shown

    controller.run = run
    mocker.patch.object(JobRelay, "_run")
    relay = relay_to(controller)
    for job in controller.states:
        relay.answer(OWNER, RequeueRequest(job, 0))
    for _ in range(6):
        with contextlib.suppress(SlurmError):
            relay._round()
    assert [relay.answer(OWNER, RequeueRequest(job, 0)) for job in controller.states] == [{"is_done": True}] * 5


@pytest.mark.parametrize("state", ["RUNNING", "TIMEOUT"])
def test_an_order_that_is_no_longer_repeated_requeues_only_a_job_that_times_out(relay_to, mocker, state):
    controller = Controller(1)
    controller.states[1] = state, 0
    mocker.patch.object(JobRelay, "_run")
    mocker.patch.object(job_relay, "REQUEUE_REQUEST_LASTS_S", 0)
    relay = relay_to(controller)
    relay.answer(OWNER, RequeueRequest(1, 0))
    relay._round()
    assert controller.states[1] == (("PENDING", 1) if state == "TIMEOUT" else (state, 0))


def test_a_requeue_that_slurm_refuses_is_given_up(relay_to):
    controller = Controller(1)
    controller.run = lambda *words, stdin="", **how: Controller.run(controller, *words, **how)
    with pytest.raises(SlurmPowerError, match="does not requeue job 1"):
        answers(relay_to(controller), OWNER, [RequeueRequest(1, 0)])


def test_a_job_is_not_told_of_a_drain_that_ended_before_it_began(relay_to):
    controller = Controller(1)
    relay, plain = relay_to(controller), controller.run
    answers(relay, OWNER, [JobStateQuery(1, 0, 30)])
    start = b"|1|1|1|1|%d|" % time.time()
    controller.run = lambda *words, **how: plain(*words, **how).replace(b"+drain", b"").replace(b"|1|1|1|1|1|", start)
    began_s = time.monotonic()
    found = wait_for("the answer", lambda: relay.answer(OWNER, JobStateQuery(1, 0, time.monotonic() - began_s)), 30)
    assert not found["standing"]["drained"]


@pytest.mark.parametrize("question", [JobStateQuery(1, 0, 30), RequeueRequest(1, 0)])
@pytest.mark.parametrize(("caller", "mode", "words"), [(OTHER, "enforce", "no job 1"), (OWNER, "off", "ask Slurm")])
def test_a_daemon_does_nothing_for_another_user_or_when_it_is_off(relay_to, question, caller, mode, words):
    controller = Controller(1)
    with pytest.raises(SlurmPowerError, match=words):
        answers(relay_to(controller, mode=mode), caller, [question])
    assert set(controller.commands) <= {"squeue", "sinfo"}


def test_one_users_crowd_of_orders_does_not_hold_up_that_of_another(relay_to, mocker):
    controller = Controller(500)
    plain = controller.run
    controller.run = lambda *words, **how: re.sub(rb"(\|500\|N/A.*)\|1000\|", rb"\1|1001|", plain(*words, **how))
    mocker.patch.object(JobRelay, "_run")  # The test makes the rounds.
    relay = relay_to(controller)
    for job in controller.states:
        relay.answer(OTHER if job == 500 else OWNER, RequeueRequest(job, 0))
    relay._round()
    assert controller.states[500] == ("PENDING", 1)


def test_an_older_wrappers_order_to_signal_is_not_taken_for_a_requeue():
    older = msgspec.defstruct("Older", ["job_id", "attempt", "step", "signal", "id"], tag="job_order")
    with pytest.raises(SlurmPowerError):
        decode(encode(older(1, 0, 0, 10, "a")), RelayRequest)


def test_private_data_keeps_a_drain_from_the_job(relay_to):
    (found,) = answers(relay_to(Controller(1), hides_nodes=True), OWNER, [JobStateQuery(1, 0, 30)])
    assert not found["standing"]["drained"]


class AtOnce(threading.Thread):
    def start(self):
        self.run()

    def join(self, timeout=None):
        pass


@pytest.fixture
def clock(monkeypatch):
    """Jobs with no daemon, on a clock that the test turns."""
    clock = SimpleNamespace(now_s=0.0, began_at=int(time.time()))
    clock.monotonic, clock.time = lambda: clock.now_s, lambda: clock.began_at + clock.now_s
    clock.sleep = lambda seconds: setattr(clock, "now_s", clock.now_s + seconds)
    monkeypatch.setattr(slurm_link, "time", clock)
    monkeypatch.setattr(slurm_link, "threading", SimpleNamespace(Thread=AtOnce))
    monkeypatch.setattr(slurm_link, "random", random.Random(0))
    monkeypatch.setenv("SLURM_JOB_START_TIME", str(clock.began_at))
    monkeypatch.setenv("SLURM_JOB_END_TIME", str(clock.began_at + DAY_S))
    return clock


def links_to(controller, tmp_path, jobs, setting="SlurmctldParameters=rl_enable"):
    controller.conf = tmp_path / "slurm.conf"
    controller.conf.write_text("Include more.conf\n")
    (tmp_path / "more.conf").write_text(setting)
    return [link_without_daemons(controller, job_id) for job_id in range(1, jobs + 1)]


def link_without_daemons(controller, job_id):
    env = JobEnvironment(job_id=job_id, uid=1000, array_size=len(controller.states))
    job = OwnJob(controller, job_id, str(job_id), 0)
    return SlurmLink(DaemonClient(None, job, env), job, env, 60)


def test_with_no_daemon_five_hundred_jobs_leave_their_user_most_of_the_allowance(clock, tmp_path):
    controller, sample = Controller(500), 25
    links, counts = links_to(controller, tmp_path, sample), [0]
    for clock.now_s in range(0, 7200, 20):
        for link in links:
            link.poll_if_due()
        counts.append(controller.requests)
    assert counts[3] <= 4  # in the first minute
    assert controller.requests * 500 / sample / clock.now_s < ALLOWANCE_PER_S / 3
    assert all(link.state.drained for link in links)
    leads_s = sorted(link.lead_s for link in links)
    assert 500 * 5 / (leads_s[-1] - leads_s[0]) < ALLOWANCE_PER_S / 2


@pytest.mark.parametrize(("jobs", "setting"), [(5, "SlurmctldParameters=rl_enable"), (500, "# rl_enable")])
def test_with_no_daemon_a_job_asks_every_minute_unless_its_users_requests_are_scarce(clock, tmp_path, jobs, setting):
    controller = Controller(jobs)
    (link,) = links_to(controller, tmp_path, 1, setting)
    for clock.now_s in range(600):
        link.poll_if_due()
    assert 10 <= controller.commands.count("squeue") <= 13


@pytest.mark.parametrize("signals_step", [False, True])
def test_jobs_that_signal_their_steps_spread_their_stops_though_a_daemon_answers(clock, tmp_path, signals_step):
    controller = Controller(500, tmp_path / "slurm.conf")
    controller.conf.write_text("SlurmctldParameters=rl_enable")
    daemons = SimpleNamespace(job_state=lambda *_: RelayedState(JobState(user_jobs=500), clock.now_s, []))
    job = OwnJob(controller, 1, "1", 0)
    links = [SlurmLink(daemons, job, JobEnvironment(), 60, signals_step=signals_step) for _ in range(25)]
    for link in links:
        link.poll()
    assert (max(link.lead_s for link in links) > 500 * 3 / ALLOWANCE_PER_S, controller.requests) == (signals_step, 0)


def test_a_job_that_slurm_never_answers_knows_its_limit_and_tries_until_it_is_requeued(clock, tmp_path):
    controller = Controller(1)
    (link,) = links_to(controller, tmp_path, 1)
    controller.failures = ["squeue gave no answer in 20 s; is slurmctld up?"] * 30
    clock.now_s = DAY_S - 10
    assert policy.find_request(RunOptions(), link.poll(), None, clock.time()).reason == "time_limit"
    assert (link.requeue(lambda: False), controller.states[1]) == (True, ("PENDING", 1))


def test_an_old_run_that_wakes_does_not_requeue_its_successor(clock, tmp_path):
    controller = Controller(1)
    (link,) = links_to(controller, tmp_path, 1)
    link.poll()
    clock.now_s, controller.states[1] = 1000, ("RUNNING", 1)
    controller.failures = ["Unable to contact slurm controller"] * 5
    link.requeue(lambda: False)
    assert controller.states[1] == ("RUNNING", 1)


def test_an_early_stop_keeps_its_whole_margin_for_the_checkpoint():
    day = JobState(started_at=0, ends_at=DAY_S)
    assert policy.find_request(RunOptions(), day, None, 84_000, lead_s=2000) is None
    assert policy.find_request(RunOptions(), day, None, 85_000, lead_s=2000).deadline_at == 85_285
    assert policy.find_request(RunOptions(), day, None, 85_200, lead_s=2000, asked_at=85_000).deadline_at == 85_285
