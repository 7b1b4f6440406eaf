"""The filter's first site factors, from the table that the prioritizer really writes."""

import subprocess
import time

import pytest

from slurm_power.config.load import parse_config
from slurm_power.prioritizer import first_factors
from slurm_power.prioritizer.decide import Scale, wanted_factors
from slurm_power.prioritizer.observe import Partition, Pool, rank
from slurm_power.prioritizer.policies import POLICIES, Predictor
from slurm_power.setup.hooks import render_filter
from tests.prioritizer.jobs import NOW, job

pytestmark = pytest.mark.parametrize("lua", ["lua5.1", "lua5.2", "lua5.3", "lua5.4"])
UNSET = 4294967294
HARNESS = """
slurm = { SUCCESS = 0, log_info = print }
function slurm_job_submit() return 0 end
function slurm_job_modify() return 0 end
dofile("%s")
local reads, open, now = 0, io.open, os.time()
io.open = function(path) reads = reads + (path:find("first%%-factors") and 1 or 0) return open(path) end
os.time = function() return now end
local partitions = {
    gpu = { flag_default = 1, default_time = 30, max_time = 600 },
    long = { flag_default = 0, default_time = 4294967294, max_time = 1440 },
}
local job
for _ = 1, 3 do
    job = { site_factor = 4294967294, time_limit = 4294967294, priority = 4294967294, min_nodes = 4294967294 }
    job.num_tasks, job.ntasks_per_node, job.begin_time, job.user_id = 4294967294, 65534, 0, 1000
    for key, value in pairs({ %s }) do job[key] = value end
    assert(slurm_job_submit(job, partitions, 1000) == 0)
end
print(string.format("%%.0f %%d", job.site_factor, reads))
"""


def first_factor(folder, lua, fields, policy="balanced", valid_s=600, damage=lambda text: text):
    config = parse_config(f'mode = "enforce"\n[paths]\nrun = "{folder}"')
    table = first_factors.table(POLICIES[policy], Scale(10_000), ["gpu", "long"], time.time() + valid_s)
    first_factors.offer(config.paths, damage(table))
    (folder / "filter.lua").write_text(render_filter(config))
    (folder / "main.lua").write_text(HARNESS % (folder / "filter.lua", fields))
    factor, reads = subprocess.check_output([lua, folder / "main.lua"], text=True).splitlines()[-1].split()
    assert int(reads) <= 1
    return int(factor)


def prioritizers_factor(policy, minutes, gpus):
    pools = {"p": Partition(Pool(("p",), 4096))}
    return wanted_factors(rank([job(1, minutes, gpus)], {1}, pools, POLICIES[policy], Predictor(), NOW), 10_000)[1]


def test_it_is_what_the_prioritizer_would_give_a_new_job(tmp_path, lua):
    for policy in POLICIES:
        factor = first_factor(tmp_path, lua, "time_limit = 120, tres_per_node = 'gres:gpu:4'", policy)
        assert factor == prioritizers_factor(policy, 120, 4)


def test_requests_are_read_in_every_spelling(tmp_path, lua):
    for fields, minutes, gpus in [
        ("tres_per_node = 'gres/gpu:h100:8', min_nodes = 4, time_limit = 55", 60, 32),
        ("tres_per_node = 'gres:nic:4,gres:gpu'", 30, 1),
        ("tres_per_node = 'gres:gpu:+4'", 30, 4),
        ("tres_per_job = 'gres:gpu:1K'", 30, 1024),
        ("tres_per_job = 'gres/gpu=3', partition = 'long'", 1440, 4),
        ("tres_per_task = 'cpu=4,gres/gpu:a100=2', ntasks_per_node = 4, min_nodes = 2", 30, 16),
        ("num_tasks = 16, ntasks_per_tres = 1", 30, 16),
        ("min_nodes = 4, max_nodes = 4, ntasks_per_tres = 2", 30, 4),
        ("tres_per_node = 'gres:gpu:4', min_nodes = 1, max_nodes = 8", 30, 32),
        ("tres_per_node = 'gres:gpu:4', num_tasks = 16, ntasks_per_node = 4", 30, 16),
        ("tres_per_node = 'gres:gpu:4', num_tasks = 4", 30, 16),
        ("tres_per_node = 'gres:gpu:a:2,gres:gpu:3090:2', tres_per_job = 'gres:gpu:b:4'", 30, 8),
        ("tres_per_node = 'gres:gpu:4', tres_per_job = 'gres:gpu:8'", 30, 8),
        ("tres_per_node = 'gres:shard:4'", 30, 4),
        ("tres_per_node = 'gres:mps:50', min_nodes = 2", 30, 2),
        ("tres_per_node = 'gres:gpu', partition = 'gpu,long'", 1440, 1),
        ("tres_per_node = 'gres:gpumem:64', time_limit = 4294967295", None, 0),
    ]:
        assert first_factor(tmp_path, lua, fields) == prioritizers_factor("balanced", minutes, gpus), fields


def test_some_jobs_get_none(tmp_path, lua):
    for fields in ("priority = 0", "dependency = 'afterok:1'", "begin_time = 9", "partition = 'gpu,other'"):
        assert first_factor(tmp_path, lua, fields) == UNSET, fields
    assert first_factor(tmp_path, lua, "site_factor = 500") == 500


def test_a_request_whose_size_cannot_be_told_gets_none(tmp_path, lua):
    padded = "tres_per_node = string.rep('gres:nic:1,', 30) .. 'gres:gpu:8'"
    for fields in ("shared = 0", "het_job_offset = 0", "req_nodes = 'n[1-9]'", padded):
        assert first_factor(tmp_path, lua, fields) == UNSET, fields


def test_an_old_or_damaged_table_gives_none_and_costs_no_job(tmp_path, lua):
    assert first_factor(tmp_path, lua, "", valid_s=-5) == UNSET
    for damage in (lambda text: "", lambda text: "2" + text[1:], lambda text: text[: text.index("long") + 5]):
        assert first_factor(tmp_path, lua, "", damage=damage) == UNSET
