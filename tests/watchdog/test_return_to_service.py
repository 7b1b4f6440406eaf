import pytest

from slurm_power.watchdog.journal import Journal
from tests.watchdog.world import World


def drained(settings="", **fault):
    world = World(settings)
    world.heartbeat(faults=("xid48",) if fault.get("is_persistent") else ())
    world.settle(world.finding(**fault))
    return world


@pytest.mark.parametrize(
    ("fault", "heartbeat", "returns"),
    [
        ({}, {}, False),
        ({}, {"boot_id": "second"}, True),
        ({}, {"reset_at": {"GPU-a": 2000}}, True),
        ({"time_s": 50}, {"reset_at": {"GPU-a": 900}, "reset_s": {"GPU-a": 60}}, True),
        ({"time_s": 50}, {"reset_at": {"GPU-a": 2000}, "reset_s": {"GPU-a": 40}}, False),
        ({}, {"reset_at": {"GPU-a": 900, "GPU-b": 2000}}, False),
        pytest.param({}, {"boot_id": "second", "is_checked": False}, False, id="https://github.com/mej/nhc/issues/81"),
        ({}, {"boot_id": "second", "faults": ("ib-down",)}, False),
        ({"remedy": "reset, then replace"}, {"boot_id": "second"}, False),
        pytest.param(
            {"remedy": "replace"},
            {"boot_id": "second", "gpu_uuids": ("GPU-b",)},
            True,
            id="https://github.com/nebius/soperator/issues/1316",
        ),
        ({"is_persistent": True}, {}, True),
        ({"is_persistent": True}, {"boot_id": "second", "faults": ("xid48",)}, False),
    ],
)
def test_a_node_returns_only_on_evidence_of_repair(fault, heartbeat, returns):
    world = drained(**fault)
    world.heartbeat(**heartbeat)
    world.wait(1)
    assert world.drained
    world.wait(300)
    assert (not world.drained, "undrain" in world.kinds) == (returns, returns)


def released_in_an_outage():
    world = drained()
    (incident,) = world.journal.incidents.values()
    incident.enter("returning", world.now)
    incident.returned_by = "root"
    return world


def past_its_probation():
    world = drained()
    world.heartbeat(boot_id="second")
    world.wait(1)
    world.now += 300
    return world


@pytest.mark.parametrize("lapse", [{"faults": ("ib-down",)}, {"is_checked": False}, None])
def test_a_kept_release_waits_while_the_node_is_not_known_to_be_well(lapse):
    world = released_in_an_outage()
    world.heartbeat(**lapse) if lapse else world.heartbeats.clear()
    world.wait(60)
    assert not world.did("resume")
    world.heartbeat()
    world.wait(1)
    assert world.event("undrain").summary == "n1 was returned to service by root"


@pytest.mark.parametrize("due", [released_in_an_outage, past_its_probation])
@pytest.mark.parametrize("fault_age_s", [None, 1, 3600])
def test_a_return_waits_for_the_findings_that_an_outage_or_a_takeover_has_held_up(due, fault_age_s):
    world = due()
    world.now += 3600
    world.has_all_findings = False
    world.settle()
    world.has_all_findings, boot_id = True, world.heartbeats["n1"].boot_id
    world.settle(*([world.finding(time=world.now - fault_age_s, boot_id=boot_id)] if fault_age_s else []))
    assert bool(world.did("resume")) == (not fault_age_s)


@pytest.mark.parametrize("lapse", [{"faults": ("xid48",)}, None])
def test_a_lapse_or_a_silence_starts_the_probation_anew(lapse):
    """https://github.com/leptonai/gpud/pull/1110"""
    world = drained(is_persistent=True)
    world.heartbeat()
    world.wait(1)
    world.heartbeat(**lapse) if lapse else world.heartbeats.clear()
    world.wait(200)
    world.heartbeat()
    world.wait(1)
    world.wait(200)
    assert world.drained
    world.wait(100)
    assert not world.drained


def test_probation_grows_with_each_relapse_and_a_repeat_offender_stays_out():
    """https://github.com/NVIDIA/NVSentinel/issues/695"""
    world, took_s = World(), []
    for boot in "abc":
        world.heartbeat(boot_id=boot)
        world.settle(world.finding(boot_id=boot))
        world.heartbeat(boot_id="next")
        began = world.now
        while world.drained and world.now - began < 5000:
            world.now += 9.5
            world.step()
        took_s.append(round(world.now - began, -2))
    assert (took_s, world.drained) == ([300, 600, 5000], ["n1"])
    assert "slurm-power release n1" in world.event("kept_out").summary


def test_a_node_is_no_longer_ours_once_an_admin_has_given_it_a_reason():
    world = drained()
    world.set_node("n1", "IDLE", "DRAIN", reason="ticket 12")
    world.heartbeat(boot_id="second")
    world.wait(1)
    world.wait(1000)
    assert world.drained


def test_auto_return_can_be_switched_off():
    world = drained("auto_return = false")
    world.heartbeat(boot_id="second")
    world.wait(1)
    world.wait(1000)
    assert (world.drained, "release n1" in world.event("probation").summary) == (["n1"], True)


def test_remedies_wait_for_an_empty_node_and_each_is_tried_once():
    world = World('remedies = ["reset", "reboot"]')
    world.set_node("n1", "MIXED")
    world.heartbeat()
    world.settle(world.finding(action="drain"))
    assert not world.resets
    world.set_node("n1", "IDLE", "DRAIN", reason=world.nodes["n1"].reason)
    world.settle()
    assert (world.resets["n1"][1], world.did("reboot")) == (("GPU-a",), [])
    world.wait(120)
    world.wait(86_400)
    assert (world.resets, world.did("reboot")) == ({}, [("n1",)])


@pytest.mark.parametrize(("settings", "remedy"), [("", "reset"), ('remedies = "reset,reboot"', "replace the DIMM")])
def test_no_remedy_is_tried_unasked_or_where_it_cannot_help(settings, remedy):
    world = drained(settings, remedy=remedy)
    world.wait(1000)
    assert (world.resets, world.command_names) == ({}, ["drain"])


def test_a_fault_that_names_no_gpu_ends_when_all_have_been_reset():
    world, uuids = World('remedies = "reset"\nprobation_s = 1'), ("GPU-a", "GPU-b")
    world.heartbeat(gpu_uuids=uuids)
    world.settle(world.finding(action="drain", code="gpu-reset-required", gpu_uuid=None))
    assert world.resets["n1"][1] == uuids
    for count in (1, 2):
        world.heartbeat(gpu_uuids=uuids, reset_at=dict.fromkeys(uuids[:count], world.now + 1))
        world.wait(10)
        assert bool(world.did("resume")) == (count == 2)


def test_a_node_that_was_drained_while_the_clock_was_ahead_still_returns():
    world = World("probation_s = 1")
    world.now += 86_400
    world.heartbeat()
    world.settle(world.finding())
    world.now -= 86_400
    world.heartbeat(boot_id="second")
    world.settle()
    assert len(world.did("resume")) == 1


def test_a_reboot_follows_a_failed_reset_though_the_clock_was_set_back():
    world = drained('remedies = ["reset", "reboot"]')
    assert world.resets
    world.wait(-86_400)
    world.wait(130)
    assert len(world.did("reboot")) == 1


def test_a_drain_that_a_full_disk_kept_out_of_the_journal_is_taken_up_when_the_agent_repeats_its_finding():
    world = World()
    finding = world.finding()
    world.settle(finding)
    world.journal = Journal(last_number=7)
    world.heartbeat(boot_id="second")
    world.settle(finding)
    for _ in range(700):
        world.step()
    assert (len(world.did("drain")), len(world.did("resume"))) == (1, 1)


@pytest.mark.parametrize(("states", "drained"), [(("REBOOT_ISSUED",), ["n1"]), ((), [])])
def test_a_drain_that_slurm_lifts_after_a_reboot_waives_no_fault(states, drained):
    world = World()
    finding = world.finding(action="drain", is_persistent=True)
    world.settle(finding)
    world.set_node("n1", "DRAIN", *states, reason=world.nodes["n1"].reason)
    world.wait(60)
    world.set_node("n1", "IDLE")
    world.heartbeat(boot_id="second", faults=(finding.key,))
    world.settle()
    world.wait(60)
    assert (world.drained, bool(world.journal.waived)) == (drained, not drained)


PASSING = [
    {"code": "nvml-hang", "remedy": "reboot", "is_persistent": True, "gpu_uuid": None},
    {"code": "fabric-pending", "remedy": "start Fabric Manager", "is_persistent": True, "gpu_uuid": None},
    {"code": "gpu-recovery", "remedy": "wait", "is_persistent": True},
    {"code": "gpu-recovery", "remedy": "restart IMEX", "is_persistent": True},
    {"code": "xid154", "remedy": "wait"},
]


@pytest.mark.parametrize("fault", PASSING, ids=lambda fault: f"{fault['code']} {fault['remedy']}")
def test_a_fault_that_passes_by_itself_costs_a_probation_but_no_strike(fault):
    world = World('remedies = ["reset"]')
    for _ in range(4):
        finding = world.finding(action="drain", **fault)
        world.heartbeat(faults=(finding.key,))
        world.settle(finding)
        world.wait(10)
        world.heartbeat()
        world.wait(1)
        world.wait(200)
        assert world.drained
        world.wait(100)
        assert not world.drained
    assert not world.journal.strikes.get("n1")
    assert "remedy" not in world.kinds


@pytest.mark.parametrize("cure", [{"boot_id": "second"}, {"reset_at": {"GPU-a": 2000}}])
def test_a_hang_that_took_a_reboot_or_a_reload_counts(cure):
    world = World()
    finding = world.finding(action="drain", **PASSING[0])
    world.heartbeat(faults=(finding.key,))
    world.settle(finding)
    world.heartbeat(**cure)
    world.wait(1)
    world.wait(300)
    assert (bool(world.drained), len(world.journal.strikes["n1"])) == (False, 1)


@pytest.mark.parametrize("remedy", ["reset", "reboot"])
@pytest.mark.parametrize(
    "echo",
    [
        *PASSING[1:],
        {"code": "fabric-failed", "remedy": "check Fabric Manager", "is_persistent": True, "gpu_uuid": None},
    ],
    ids=lambda fault: f"{fault['code']} {fault['remedy']}",
)
def test_what_a_broken_gpu_does_to_its_peers_holds_up_no_remedy(echo, remedy):
    world = World(f'remedies = "{remedy}"')
    broken = world.finding(action="drain", code="ecc-uncorrected", remedy=remedy, is_persistent=True)
    other = world.finding(action="drain", **echo)
    world.heartbeat(faults=(broken.key, other.key))
    world.settle(broken, other)
    world.wait(10)
    assert "remedy" in world.kinds
