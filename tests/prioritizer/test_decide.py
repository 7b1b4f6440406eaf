import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from slurm_power.config.load import parse_config
from slurm_power.prioritizer.decide import FilterNotes, QueueSnapshot, Scale, decide, take_back, wanted_factors
from slurm_power.prioritizer.observe import Partition, Pool, rank
from slurm_power.prioritizer.policies import POLICIES, Predictor
from tests.prioritizer.jobs import NOW, job

CONFIG = parse_config('mode = "enforce"\n[prioritizer]\nmax_updates = 2')
ARRAY = [
    job(1, ids={"array_id": 1}, waiting_tasks=(range(1, 4), range(5, 10, 2))),
    job(2, ids={"array_id": 1, "array_task": 0}),
]


def plan(jobs, factors, owned=None, offered=(), config=CONFIG, notes=None):
    rankings = rank(jobs, factors, {"p": Partition(Pool(("p",), 64))}, POLICIES["balanced"], Predictor(), NOW)
    snapshot = QueueSnapshot(jobs, factors, owned or {}, offered, notes=FilterNotes(notes or {}))
    return decide(snapshot, wanted_factors(rankings, 10_000), config, config.prioritizer.max_updates)


@given(st.integers(1, 10**9), st.floats(0, 1), st.floats(0, 1))
def test_factors_keep_the_order_and_the_range(strength, one, other):
    scale = Scale(strength)
    low, high = scale.factors(np.array(sorted((one, other))))
    assert 1 <= low <= high <= strength
    assert (low in scale.marked_factors()) == (strength >= 1000)
    assert all(factor % 10 == 7 for factor in scale.marked_factors())


@pytest.mark.parametrize("name", ["balanced", "hps", "pbs", "sbs", "sjf", "shortest", "shortest-gpu"])
def test_large_jobs_do_not_tie(name):
    jobs = [job(1, 96 * 60, 1024), job(2, 24 * 60, 256)]
    wanted = wanted_factors(
        rank(jobs, {1, 2}, {"p": Partition(Pool(("p",), 2048))}, POLICIES[name], Predictor(), NOW), 10_000
    )
    assert wanted[1] < wanted[2]


def test_only_changes_are_sent_the_most_urgent_first():
    jobs, factors = [job(1, None), job(2, 5), job(3, 60)], {1: 0, 2: 0, 3: 0}
    first = plan(jobs, factors)
    assert list(first.updates) == ["2", "3"]
    factors |= {int(unit): factor for unit, factor in first.updates.items()}
    assert list(plan(jobs, factors, first.owned).updates) == ["1"]


def test_a_fall_of_one_step_is_not_worth_an_update():
    right = plan([job(1)], {1: 0}).updates["1"]
    for steps, updates in ((-1, {"1": right}), (0, {}), (1, {}), (2, {"1": right})):
        present = right + steps * Scale(10_000).step
        assert plan([job(1)], {1: present}, {"1": [present]}).updates == updates


def test_each_record_of_an_array_is_updated_alone():
    assert set(plan(ARRAY, {1: 0, 2: 0}).updates) == {"1_[1-3,5,7,9]", "1_0"}
    assert list(plan(ARRAY, {1: 0, 2: 99}).updates) == ["1_[1-3,5,7,9]"], "an admin has set task 0's"
    assert list(plan(ARRAY, {2: 0}).updates) == ["1_0"], "the others still depend on something"


def test_tasks_that_are_too_many_to_list_get_the_whole_arrays_update_unless_that_reaches_others():
    scattered = job(1, ids={"array_id": 1}, waiting_tasks=(range(1, 10**6, 2),))
    assert list(plan([scattered], {1: 0}).updates) == ["1"]
    assert (plan([scattered, ARRAY[1]], {1: 0}).updates, plan([scattered, ARRAY[1]], {1: 0}).not_ours) == ({}, {1})


def test_a_requeued_task_comes_back_with_an_old_factor_that_is_still_ours():
    owned = plan(ARRAY[:1], {1: 87}, {"1": [47, 87]}).owned
    assert plan(ARRAY, {1: 87, 2: 47}, owned).not_ours == set()


def test_the_parts_of_a_heterogeneous_job_rank_by_their_sum():
    parts = [job(1 + part, gpus=gpus, ids={"het_id": 1, "het_offset": part}) for part, gpus in enumerate((1, 7))]
    whole = plan([job(1, gpus=8)], {1: 0}).updates["1"]
    assert plan(parts, {1: 0, 2: 0}).updates == {"1+0": whole, "1+1": whole}


def test_ownership_lasts_as_long_as_slurm_remembers_the_job():
    assert plan([job(1, state="RUNNING")], {}, {"1": [5], "2": [6]}).owned == {"1": [5]}


def test_a_first_factor_is_ours_but_only_on_a_job_that_is_new_to_us():
    assert list(plan([job(1)], {1: 47}, offered=[10_000]).updates) == ["1"]
    assert plan([job(1)], {1: 47}).not_ours == {1}, "the filter has given none"
    assert plan([job(1)], {1: 50}, offered=[10_000]).not_ours == {1}
    assert plan([job(1)], {1: 47}, {"1": [87]}, offered=[10_000]).not_ours == {1}


def test_a_factor_that_the_filter_saw_another_give_is_not_ours_whatever_its_value():
    for notes in ({"1": 0}, {"1": 87}, {"user:0:47": 47}):
        for owned in ({}, {"1": [47]}):
            result = plan([job(1)], {1: 47}, owned, [10_000], notes=notes)
            assert (result.not_ours, result.updates) == ({1}, {})
            assert plan([job(1)], {1: 47}, result.owned, [10_000]).not_ours == {1}, "nor a standby's"
    assert plan([job(1)], {1: 47}, offered=[10_000], notes={"1": 47}).not_ours == set()
    assert plan(ARRAY, {1: 87, 2: 47}, offered=[10_000], notes={"2": 87}).not_ours == {2}
    assert plan(ARRAY, {1: 47, 2: 47}, offered=[10_000], notes={"1": 87}).not_ours == {1, 2}, "split off since"


def test_we_never_give_a_job_a_factor_that_would_pass_for_anothers():
    right = plan([job(1)], {1: 0}).updates["1"]
    assert plan([job(1)], {1: 0}, notes={f"user:0:{right}": right}).updates == {"1": right - 1}
    right = plan(ARRAY, {1: 0, 2: 0}).updates["1_0"]
    assert plan(ARRAY, {1: right, 2: 0}).updates == {"1_0": right - 1}


def test_a_factor_that_an_admins_priority_hides_stays_ours():
    assert 47 in plan([job(1)], {1: 0}, {"1": [47]}).owned["1"]


def test_all_of_ours_are_taken_back_and_only_those():
    jobs = [job(raw) for raw in range(1, 6)]
    snapshot = QueueSnapshot(jobs, {1: 7, 2: 2007, 3: 5000, 4: 0, 5: 3}, {"3": [87], "5": [3]}, [10_000])
    assert take_back(snapshot) == {"1": 0, "2": 0, "5": 0}


def test_each_partition_has_its_own_mode():
    config = parse_config('mode = "enforce"\n[[override]]\npartitions = ["q"]\nmode = "observe"')
    result = plan([job(1), job(2, partitions=("q",))], {1: 0, 2: 7}, {"2": [7]}, config=config)
    assert (result.updates["1"] > 0, result.updates["2"], list(result.would_update)) == (True, 0, ["2"])
