"""A message with one odd value is refused at the door, or else does its receiver no harm."""

import contextlib
import math
from types import SimpleNamespace

import msgspec
import pytest

from slurm_power.agent.caps.limits import allowance
from slurm_power.agent.caps.state import HeldLease
from slurm_power.dimmer import curtail
from slurm_power.errors import SlurmPowerError
from slurm_power.history.records import Event, LimitSpan, Record, Usage
from slurm_power.history.store import Store
from slurm_power.recorder.queries import QueryHandler
from slurm_power.recorder.status.liveness import Liveness
from slurm_power.watchdog.rpc import find_node
from slurm_power.wire import messages
from slurm_power.wire.rpc import Caller
from tests.dimmer.hall import panel
from tests.fuzz.mutate import damaged, with_odd_values
from tests.fuzz.test_parsers import NOW, check_message
from tests.watchdog.world import World

EVENT = Event(kind="drain", summary="", node="n1", job_id=7, incident=1, time=NOW, id="a")
USAGE = Usage(job_id=7, attempt=0, node="n1", uid=1, started_at=NOW, energy_j=1, limits=[LimitSpan(300, "flag", 1)])
ORDERS = messages.Curtailments(
    1, (messages.Curtailment(device="a", to_w=3000, from_w=4000, starts_at=0, ramp_s=60, ends_at=NOW),)
)
LEASE = messages.Lease(report_sent_s=0, lease_s=9, limits_w={"0": 700}, safe_cap_w=300, curtailments=ORDERS)
QUESTIONS = [
    messages.EventsQuery(nodes="n1", jobs=("7",), since=1, after_sequence=0, incident=1, last_incidents=1),
    messages.PageQuery(of="stints", until=NOW + 1, after=(1, 1), uids=(1,), accounts=("a",)),
    messages.PageQuery(of="marks", until=NOW + 1, after=(1, 1)),
    messages.PowerQuery(first=0, end=9),
    messages.AnonymousQuery(messages.SeriesQuery(device="a", first=0, end=9)),
]


def admitted(message, kind=None, *, only=object):
    """Its odd copies that pass for a message."""
    for tree in with_odd_values(msgspec.to_builtins(message), only):
        with contextlib.suppress(messages.WireError):
            yield messages.decode(bytes([messages.VERSION]) + msgspec.msgpack.encode(tree), kind or type(message))


@pytest.fixture
def store(tmp_path):
    store = Store(tmp_path / "history.sqlite")
    store._db.execute("PRAGMA synchronous=OFF")
    return store


def test_damaged_bytes_give_a_message_or_a_short_refusal():
    samples = [messages.encode(message) for message in (EVENT, USAGE, LEASE, World().finding(), *QUESTIONS)]
    # Lengths that promise gigabytes, and nesting deeper than any stack.
    samples += [samples[0].replace(b"\x80", odd) for odd in (b"\xdf\xff\xff\xff\xff", b"\x81\xa1a" * 100_000 + b"\0")]
    for data in damaged(samples, 1000):
        try:
            assert messages.encode(messages.decode(data, messages.Message))
        except messages.WireError as error:
            check_message(error)


@pytest.mark.parametrize("question", QUESTIONS, ids=lambda question: type(question).__name__)
def test_no_question_trips_the_recorder(store, question):
    store.add([EVENT, USAGE])
    answers = QueryHandler(store, SimpleNamespace(is_admin=lambda _: False, hides=lambda *_: False), Liveness(0), None)
    for odd in admitted(question, messages.RecorderRequest):
        try:
            assert messages.encode(messages.RpcResponse(data=answers(Caller(1, "ana"), odd)))
        except SlurmPowerError as error:
            check_message(error)


@pytest.mark.parametrize("record", [EVENT, USAGE], ids=["event", "usage"])
def test_no_record_blocks_those_that_come_with_it_or_spoils_their_reading(store, record):
    for odd in admitted(record, Record):
        store.add([odd])
    assert store.events(limit=1000) or store.usage(7)


@pytest.mark.parametrize("name", ["\0", "n[1-65000]", "9" * 5000], ids=["NUL", "hostlist", "long"])
def test_only_a_name_reaches_sinfo(name):
    with pytest.raises(SlurmPowerError, match="a name; "):
        find_node(None, name, None, None)


def test_a_restart_has_an_id_that_squeue_takes():
    assert {odd.job_id for odd in admitted(messages.RestartRequest(job_id=7, attempt=0))} == {1, 7}


def test_no_lease_outlasts_its_dimmerd():
    for odd in admitted(LEASE):
        held = HeldLease(odd.limits_w, odd.report_sent_s + odd.lease_s, odd.lease_s)
        assert allowance("0", [held], 300, 1e30).source == "safe_cap", odd


def test_no_order_makes_a_budget_that_is_no_number():
    config = panel(4000).config
    asked = messages.CurtailRequest(device="a", to="50%", for_s=600, ramp_s=60, starts_at=1)
    all_orders = list(admitted(ORDERS))
    for odd in admitted(asked):
        with contextlib.suppress(SlurmPowerError):
            all_orders.append(curtail.amend(messages.Curtailments(), odd, config, "root", 0))
    for orders in all_orders:
        assert all(0 <= watts < math.inf for watts in curtail.budgets_w(orders, config, 30).values()), orders
        assert all(
            event.summary for event in curtail.change_events(messages.Curtailments(), 0, orders, 30, config, "root")
        )
        assert curtail.amend(orders, messages.CurtailRequest(clear=True), config, "root", 30).revision > orders.revision


def test_one_nodes_odd_figure_never_overloads_the_panel():
    hall = panel(4000)
    hall.start(1, "n1")
    hall.start(2, "n2")
    hall.run(10)
    report = hall._report("n1")
    for odd in admitted(msgspec.structs.replace(report, gpus=report.gpus[:1]), only=int | float):
        hall.controller.take_report(msgspec.structs.replace(odd, gpus=odd.gpus + report.gpus[1:]), hall.now_s)
        hall.silent = {"n1"}
        hall.run(1)
        hall.silent = set()
        hall.run(2)
        assert hall.draw_w("a") <= 4200, odd


def test_no_finding_spoils_the_watchdogs_journal():
    for odd in admitted(World().finding(attempts={7: 0}, gpu_index=0), only=int | float):
        world = World()
        world.run_job(7, "n1")
        world.step(odd, world.finding("n2"))
        world.step()
        assert "n2" in world.drained, odd
