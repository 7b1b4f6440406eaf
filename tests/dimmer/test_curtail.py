from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from slurm_power.config.load import parse_config
from slurm_power.dimmer import curtail
from slurm_power.dimmer.curtail import SavedCurtailments
from slurm_power.dimmer.daemon import Dimmerd
from slurm_power.errors import SlurmPowerError
from slurm_power.files import StateFile
from slurm_power.wire.messages import Curtailments, CurtailRequest
from slurm_power.wire.rpc import Caller
from tests.dimmer.hall import device, hardware, panel

CONFIG = parse_config(hardware("n1") + device("a", 970, "n1").replace("1000.010", "1000"))
NONE = Curtailments()


def amend(curtailments, now, **terms):
    return curtail.amend(curtailments, CurtailRequest(device="a", **terms), CONFIG, "root", now)


def budgets_w(curtailments, *times):
    return [round(curtail.budgets_w(curtailments, CONFIG, now).get("a", 1000)) for now in times]


def test_a_ramp_starts_from_the_present_budget_but_the_safe_cap_goes_straight_down():
    curtailments = amend(amend(NONE, 0, to="90%"), 10, to="700W", ramp_s=100)
    assert budgets_w(curtailments, 10, 60, 500) == [900, 800, 700]
    assert curtailments.lowest_budgets_w(CONFIG.tree.devices, 10) == {"a": 700}


@pytest.mark.parametrize("ramp_s", [0, 20])
def test_the_lowest_holds_whichever_came_last_and_the_other_is_there_when_it_ends(ramp_s):
    low, high = {"to": "500W", "for_s": 100}, {"to": "900W", "for_s": 200, "ramp_s": ramp_s}
    for first, second in ((low, high), (high, low)):
        curtailments = amend(amend(NONE, 0, **first), 1, **second)
        assert budgets_w(curtailments, 2, 99, 102, 199, 202) == [500, 500, 900, 900, 1000]
        assert [curtailments.lowest_budgets_w(CONFIG.tree.devices, now)["a"] for now in (2, 102)] == [500, 900]
        assert {curtail.lower_than(o, curtailments, 2) for o in curtailments.curtailments} == {
            None,
            min(curtailments.curtailments, key=lambda order: order.to_w),
        }


TERMS = st.fixed_dictionaries(
    {
        "to": st.sampled_from(["500W", "700W", "100%"]),
        "starts_at": st.sampled_from([None, 40, 60]),
        "ramp_s": st.sampled_from([0, 10, 30]),
        "for_s": st.sampled_from([None, 35, 90]),
    }
)


@given(st.lists(TERMS, max_size=5))
def test_no_new_curtailment_ever_raises_a_budget(requests):
    curtailments = NONE
    for now, terms in enumerate(requests):
        before, curtailments, times = curtailments, amend(curtailments, 5 * now, **terms), range(5 * now, 160, 5)
        assert all(
            new <= old for new, old in zip(budgets_w(curtailments, *times), budgets_w(before, *times), strict=True)
        )


def test_a_script_that_repeats_its_curtailment_does_not_fill_the_list():
    curtailments = NONE
    for now in range(2 * curtail.MAX_CURTAILMENTS):
        curtailments = amend(curtailments, now, to="80%", for_s=3600)
    assert len(curtailments.curtailments) == 1


def test_a_planned_curtailment_waits_for_its_time_and_outlasts_one_for_now():
    curtailments = amend(amend(NONE, 0, to="600W", starts_at=100, for_s=50, ramp_s=20), 5, to="900W", for_s=200)
    assert budgets_w(curtailments, 99, 115, 149, 150, 205) == [900, 675, 600, 900, 1000]
    assert curtailments.lowest_budgets_w(CONFIG.tree.devices, 99) == {"a": 900}
    assert budgets_w(amend(curtailments, 6, to="800W", starts_at=100), 120) == [600]
    assert not amend(curtailments, 6, clear=True).curtailments


def test_one_for_now_stays_in_force_on_a_clock_that_is_behind():
    curtailments = amend(NONE, 5000, to="600W", ramp_s=20)
    assert (budgets_w(curtailments, 10), curtailments.lowest_budgets_w(CONFIG.tree.devices, 10)) == ([600], {"a": 600})
    assert budgets_w(amend(curtailments, 10, to="800W"), 10, 6000) == [600, 600]


def test_each_change_is_reported_once():
    planned = amend(NONE, 0, to="600W", starts_at=100, for_s=50)
    steps = [(NONE, 0), (planned, 0), (planned, 99), (planned, 100), (planned, 120), (NONE, 150)]
    told = [[e.kind for e in curtail.change_events(*steps[i], *steps[i + 1], CONFIG, "the clock")] for i in range(5)]
    assert told == [["curtail_planned"], [], ["curtail"], [], ["uncurtail"]]


def test_the_number_of_curtailments_has_a_limit():
    curtailments = NONE
    for hour in range(1, curtail.MAX_CURTAILMENTS + 1):
        curtailments = amend(curtailments, 0, to="90%", starts_at=3600 * hour)
    with pytest.raises(SlurmPowerError, match="100 curtailments, which is the most; clear some"):
        amend(curtailments, 0, to="90%")


def test_the_load_follows_a_ramp_down():
    hall = panel(6200)
    hall.start(1, "n1", "n2")
    hall.run(10)
    hall.curtail("a", "4000W", ramp_s=120)
    shares = hall.run(
        150, lambda: hall.draw_w("a") / curtail.budgets_w(hall.controller.curtailments, hall.config, hall.now_s)["a"]
    )
    assert 0.93 < min(shares) < max(shares) < 1


def test_private_data_keeps_the_list_from_those_who_may_not_see_nodes():
    access = SimpleNamespace(hides=lambda kind, uid: kind == "nodes" and uid != 0)
    dimmerd = SimpleNamespace(_controller=SimpleNamespace(config=CONFIG, curtailments=NONE), _access=access)
    dimmerd._saved = SavedCurtailments()
    assert Dimmerd._answer(dimmerd, Caller(0, "root"), CurtailRequest()) == {"curtailments": [], "lost": []}
    with pytest.raises(SlurmPowerError, match="PrivateData keeps the nodes' power from ann"):
        Dimmerd._answer(dimmerd, Caller(5, "ann"), CurtailRequest())


def test_a_curtailment_that_a_leap_of_the_clock_ended_comes_back_after_a_restart_and_a_new_curtailment(tmp_path):
    entered, path = amend(NONE, 100, to="600W", for_s=3600), tmp_path / "curtailments.json"
    StateFile(path, Curtailments, Curtailments).save(entered)  # as the first release wrote it
    file = StateFile(path, SavedCurtailments, SavedCurtailments)
    assert file.load().current == entered
    file.save(file.load().at(86_500))
    leapt = file.load()
    assert not leapt.curtailments
    assert leapt.at(110).current == entered
    assert budgets_w(leapt.with_current(amend(leapt.current, 86_501, to="900W")).at(110).current, 110, 4000) == [
        600,
        900,
    ]
    assert not leapt.with_current(NONE, CurtailRequest(clear=True)).at(110).curtailments


def test_a_ramp_starts_from_the_curtailment_that_it_follows_whichever_was_entered_first():
    first, ramp = {"to": "700W", "for_s": 20}, {"to": "500W", "starts_at": 20, "ramp_s": 40}
    for one, other in ((first, ramp), (ramp, first)):
        before = amend(NONE, 0, **one)
        after = amend(before, 0, **other)
        assert budgets_w(after, 19, 20, 40, 60) == [700, 700, 600, 500]
        assert len(list(curtail.change_events(before, 0, after, 0, CONFIG, "root"))) == 1


def entered_here(revisions, curtailments, now, **terms):
    amended = amend(curtailments, now, **terms)
    revisions.note_own(amended.revision, CurtailRequest(device="a", **terms))
    return amended


@pytest.mark.parametrize("learned_at", [201, 90_000])
def test_a_curtailment_at_a_dimmerd_that_has_missed_others_does_not_lift_them(learned_at):
    theirs, revisions = amend(NONE, 100, to="600W"), curtail.Revisions(0)
    ours = entered_here(revisions, NONE, 200, to="900W")
    assert revisions.learn(ours, ours, CONFIG, 200) == ours, "from an agent that had no copy"
    merged = revisions.learn(ours, theirs, CONFIG, learned_at)
    assert ([order.to_w for order in merged.curtailments], merged.revision > ours.revision) == ([600, 900], True)


def test_no_agents_copy_brings_back_what_was_cleared():
    theirs, revisions = amend(NONE, 100, to="600W"), curtail.Revisions(0)
    older = entered_here(revisions, NONE, 200, to="900W")
    cleared = entered_here(revisions, older, 300, clear=True)
    assert [revisions.learn(cleared, copy, CONFIG, 400) for copy in (theirs, older)] == [cleared, cleared]


def tree_of(*devices):
    """Each is a name, a budget and its nodes."""
    tables = (f'[[device]]\nname = "{name}"\nbudget = {budget}\nnodes = "{nodes}"\n' for name, budget, nodes in devices)
    return parse_config(hardware("n[1-3]") + "".join(tables)).tree


def edited(saved, *devices):
    tree = tree_of(*devices)
    placed = saved.matched_to(tree)
    kinds = [event.kind for event in curtail.reload_events(saved, placed, tree)]
    return placed, placed.current.lowest_budgets_w(tree.devices, 10), kinds


def test_a_curtailment_follows_its_device_through_edits_of_the_config():
    saved = SavedCurtailments().with_current(amend(NONE, 0, to="600W"))
    assert edited(saved, ("x", 1200, "n1"), ("b", 1000, "n2"))[1:] == ({"x": 600}, ["curtail"])
    assert edited(saved, ("a", 1000, "n2"), ("b", 1000, "n1"))[1:] == ({"a": 600, "b": 600}, ["curtail"])
    grown, *outcome = edited(saved, ("a", 1000, "n[1-2]"))
    assert outcome == [{"a": 600}, []]
    assert edited(grown, ("x", 1000, "n[1-2]"))[1] == {"x": 600}


def test_a_curtailment_with_no_device_left_pages_once_until_that_is_back():
    lost, *outcome = edited(SavedCurtailments().with_current(amend(NONE, 0, to="600W")), ("x", 1000, "n[1-2]"))
    assert (outcome, lost.lost) == ([{}, ["curtail_lost"]], ("a",))
    assert edited(lost.at(10), ("x", 1000, "n[1-2]"))[2] == []
    assert edited(lost, ("a", 1000, "n[1-2]"))[1:] == ({"a": 600}, ["curtail_lost_ended"])
    assert edited(lost.with_current(NONE), ("x", 1000, "n[1-2]"))[2] == ["curtail_lost_ended"]
