"""The filter's modify hook under each Lua. tests/cluster has the same against Slurm itself."""

import subprocess

import pytest

from slurm_power.config.load import parse_config
from slurm_power.prioritizer.decide import notes_path, read_notes
from slurm_power.setup.hooks import render_filter
from slurm_power.slurm.client import IF_FACTOR
from slurm_power.slurm.records import BOOST, BOOST_SPREAD, boosted
from tests.prioritizer.jobs import job

pytestmark = pytest.mark.parametrize("lua", ["lua5.1", "lua5.2", "lua5.3", "lua5.4"])
NOT_NOW, NO_ACCESS, NICE_OFFSET, USER = 2020, 2052, 2**31, 54321
HARNESS = """
local NO_VAL = 4294967294.0
slurm = { SUCCESS = 0, log_user = function() end, log_info = error, jobs = { ["7"] = {} } }
function slurm_job_submit(job) job.site_factor = job.sites or job.site_factor return 0 end
function slurm_job_modify() return 0 end
dofile("%s")
local function with(fields, defaults)
    for key, value in pairs(fields) do defaults[key] = type(value) == "number" and value + 0.0 or value end
    return defaults
end
function update(uid, changes, fields)
    local job = with(changes, {
        nice = NO_VAL, time_limit = NO_VAL, site_factor = NO_VAL, num_tasks = NO_VAL, min_cpus = NO_VAL, begin_time = 0,
    })
    local record = with(fields or {}, {
        job_id = 7.0, user_id = 54321.0, array_job_id = 0, array_task_id = NO_VAL, het_job_id = 0, job_state = 0,
        nice = 2147483648, restart_cnt = 1, time_limit = 60, site_factor = 0, direct_set_prio = 0, priority = 1,
    })
    local verdict = slurm_job_modify(job, record, {}, uid)
    print(string.format("%%d %%.0f", verdict, job.nice == NO_VAL and -1 or job.nice - 2147483648))
end
%s
"""


def config_in(folder):
    return parse_config(f'mode = "off"\n[paths]\nstate = "{folder}"')


def run(folder, lua, *calls):
    """Each update's verdict, and the Nice that it now sets, or -1."""
    notes_path(config_in(folder).paths).parent.mkdir(exist_ok=True)
    (folder / "filter.lua").write_text(render_filter(config_in(folder)))
    (folder / "main.lua").write_text(HARNESS % (folder / "filter.lua", "\n".join(calls)))
    lines = subprocess.check_output([lua, folder / "main.lua"], text=True).splitlines()
    return [tuple(map(int, line.split())) for line in lines]


def replace(read, present, fields=""):
    changes = f"partition = '{IF_FACTOR}{read}'"
    return f"update(0, {{ {changes} }}, {{ site_factor = {present}, {fields} }})"


def test_no_nice_of_a_users_own_disguises_a_boost(tmp_path, lua):
    for own in (0, 100, 600_000_000, 2_147_483_645):
        record = f"{{ nice = {NICE_OFFSET + boosted(own)} }}"
        calls = (f"update({USER}, {{ {change} }}, {record})" for change in ("min_nodes = 4", "begin_time = 9", ""))
        assert run(tmp_path, lua, *calls) == [(NOT_NOW, -1), (0, min(own, BOOST_SPREAD)), (0, -1)]
    assert boosted(-2 * BOOST) == -2 * BOOST


def test_only_an_admin_puts_only_its_own_job_in_a_reservation(tmp_path, lua):
    entries = ((0, 7), (0, 8), (USER, 7))
    calls = (f"update({uid}, {{ reservation = 'slurm-power-job-{raw}' }})" for uid, raw in entries)
    assert [verdict for verdict, _ in run(tmp_path, lua, *calls)] == [0, NO_ACCESS, NO_ACCESS]


def test_no_favour_is_given_to_a_job_that_may_get_more_nodes_than_it_had(tmp_path, lua):
    changes = (f"nice = {NICE_OFFSET + boosted(0)}", "reservation = 'slurm-power-job-7'", f"nice = {NICE_OFFSET}")
    for most, verdicts in ((0, [0, 0, 0]), (2, [0, 0, 0]), (3, [NOT_NOW, NOT_NOW, 0])):
        calls = (f"update(0, {{ {change} }}, {{ total_nodes = 2, max_nodes = {most} }})" for change in changes)
        assert [verdict for verdict, _ in run(tmp_path, lua, *calls)] == verdicts


def test_the_tasks_that_our_updates_name_end_no_favour_and_show_an_implied_maximum_of_nodes(tmp_path, lua):
    boost = NICE_OFFSET + boosted(0)
    changes = ((0, "num_tasks = 8, begin_time = 9"), (0, "num_tasks = 8"), (USER, "num_tasks = 8, begin_time = 9"))
    calls = (f"update({uid}, {{ {change} }}, {{ nice = {boost} }})" for uid, change in changes)
    assert run(tmp_path, lua, *calls) == [(0, -1), (0, 0), (NOT_NOW, -1)]
    records = ("max_nodes = 8, sluid = 's1'", "max_nodes = 4, sluid = 's1'", "max_nodes = 8")
    calls = (f"update(0, {{ num_tasks = 8, nice = {boost} }}, {{ total_nodes = 2, {fields} }})" for fields in records)
    assert [verdict for verdict, _ in run(tmp_path, lua, *calls)] == [0, NOT_NOW, NOT_NOW]


def test_a_factor_is_replaced_only_if_it_is_the_one_that_was_read_and_nobody_elses(tmp_path, lua):
    calls = (
        replace(47, 47),
        replace(47, 500),
        replace(0, 0, "direct_set_prio = 1"),
        "update(0, {}, { site_factor = 47 })",
    )
    assert [verdict for verdict, _ in run(tmp_path, lua, *calls)] == [0, NOT_NOW, NOT_NOW, 0]
    assert run(tmp_path, lua, replace(47, 47), replace(47, 47, "job_id = 8")) == [(NOT_NOW, -1), (0, -1)]


def test_a_factor_is_anothers_if_an_update_has_changed_it(tmp_path, lua):
    """An operator looks like any user."""
    updates = (f"update({USER}, {{}}, {{ site_factor = {present} }})" for present in (47, 87, 1007))
    calls = next(updates), replace(47, 47), *updates, replace(1007, 1007), replace(0, 0), replace(1007, 1007)
    assert [verdict for verdict, _ in run(tmp_path, lua, *calls)] == [0, 0, 0, 0, NOT_NOW, 0, 0]


def on_array(uid, changes, present, job_id=7):
    return f"update({uid}, {{ {changes} }}, {{ site_factor = {present}, array_job_id = 7, job_id = {job_id} }})"


def ours(present, job_id=7):
    return replace(present, present, f"array_job_id = 7, job_id = {job_id}")


# What happens to array 7 and its task 8, which then has 1007; and whether that is another's.
SPLITS = {
    "set on a held array": ([on_array(0, "", 0)], True),
    "and the task is released": ([on_array(0, "", 0), on_array(USER, "priority = 1", 1007, 8)], True),
    "set by an operator": ([on_array(USER, "", 47), on_array(USER, "priority = 1", 1007, 8)], True),
    "set to one that we gave earlier": ([ours(1007), on_array(0, "", 47)], True),
    "the rest is handed back": ([on_array(0, "", 47), on_array(0, "", 1007), ours(0), ours(1007)], True),
    "the task is handed back": ([on_array(0, "", 47), on_array(0, "", 1007, 8), ours(0, 8)], False),
    "a user updates the array": ([on_array(USER, "comment = 'x'", 1007)], False),
    "a user updates the rest later": ([ours(1007), on_array(USER, "priority = 0", 47)], False),
    "we wrote it before the rest was set": ([ours(47, 8), on_array(0, "", 47)], False),
}


@pytest.mark.parametrize("story", SPLITS)
def test_a_task_leaves_its_array_with_the_factor_and_whose_it_is(tmp_path, lua, story):
    calls, is_anothers = SPLITS[story]
    assert run(tmp_path, lua, *calls) == [(0, -1)] * len(calls)
    task = job(8, ids={"array_id": 7, "array_task": 1})
    assert read_notes(config_in(tmp_path).paths).is_anothers(task, 1007) == is_anothers
    assert run(tmp_path, lua, ours(1007, 8)) == [(NOT_NOW if is_anothers else 0, -1)]


def test_a_factor_from_the_sites_own_filter_stays(tmp_path, lua):
    submit = f"slurm_job_submit({{ sites = 47, user_id = {USER} }}, {{}}, {USER})"
    assert run(tmp_path, lua, submit, replace(47, 47), replace(47, 47, "user_id = 1")) == [(NOT_NOW, -1), (0, -1)]


def test_notes_last_as_long_as_their_jobs(tmp_path, lua):
    paths = config_in(tmp_path).paths
    notes_path(paths).parent.mkdir()
    notes_path(paths).write_text("".join(f"{raw} 1 47\n" for raw in range(1, 1200)) + "damaged")
    run(tmp_path, lua, "update(0, {}, { job_id = 5000 })")
    assert read_notes(paths).values == {"7": 47, "5000": 0}


def test_a_controller_that_is_back_in_control_goes_by_what_the_other_has_noted(tmp_path, lua):
    """The other is a second load of the filter, as its own process would be."""
    other = f'local first = slurm_job_modify slurm_job_modify = function() return 0 end dofile("{tmp_path}/filter.lua")'
    back = "slurm_job_modify = first local time = os.time os.time = function() return time() + 60 end"
    calls = (
        *(f"update({USER}, {{}}, {{ site_factor = 47 }})", other),
        *(replace(47, 47), "update(0, {}, { site_factor = 47, job_id = 8 })", back),
        *(replace(87, 87), replace(47, 47, "job_id = 8")),
    )
    assert [verdict for verdict, _ in run(tmp_path, lua, *calls)] == [0, 0, 0, 0, NOT_NOW]


def test_a_note_that_a_full_disk_has_refused_still_counts(tmp_path, lua):
    notes = notes_path(config_in(tmp_path).paths)
    notes.parent.mkdir()
    notes.touch()
    full = "local open = io.open io.open = function(path, how) return open(how and '/dev/full' or path, how or 'r') end"
    later = "local time = os.time os.time = function() return time() + 60 end"
    calls = full, "update(0, {}, { site_factor = 47 })", later, replace(47, 47)
    assert run(tmp_path, lua, *calls) == [(0, -1), (NOT_NOW, -1)]
