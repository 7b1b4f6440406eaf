"""Jobs as squeue shows them after a hold or an update, with a count of one node whatever they need."""

import json

import pytest

from slurm_power.prioritizer.observe import Partition, Pool, with_all_gpus
from slurm_power.slurm import parse_json
from slurm_power.slurm.node_summaries import parse_node_kinds

LARGE, SMALL = "p|64|UNLIMITED|2|16|250000|gpu:4(S:0-1)|\n", "p|16|UNLIMITED|1|16|64000|gpu:4|\n"
GRES, EXCLUSIVE = {"tres_per_node": "gres:gpu:4"}, {"shared": "none"}


def counted(fields, lines=LARGE, selection="CR_CORE_MEMORY"):
    shown = {"job_id": 1, "job_state": "PENDING", "partition": "p", "node_count": 1, "tasks": 4, "cpus": 4}
    (job,) = parse_json.jobs(json.dumps({"jobs": [shown | fields]}).encode())
    kinds = parse_node_kinds(lines, selection)["p"]
    return with_all_gpus(job, {"p": Partition(Pool(("p",), 400), 4, 0.5, kinds)}).gpus


@pytest.mark.parametrize(
    ("fields", "gpus"),
    [
        (GRES, 4),
        ({"cpus": 65}, 0),
        (GRES | {"tasks": 1, "cpus": 65}, 8),
        (GRES | {"tasks": 3, "cpus": 99}, 12),
        (GRES | {"tasks": 200, "cpus": 1}, 4),
        (GRES | {"memory_per_cpu": 200_000}, 16),
        (GRES | {"memory_per_cpu": {"set": True, "number": 100_000}}, 8),
        (GRES | {"tasks_per_socket": 1}, 8),
        (GRES | {"tasks": 64, "cpus": 64, "tasks_per_core": 1}, 8),
        (GRES | {"tasks": 64, "cpus": 64, "threads_per_core": 1}, 8),
        (GRES | {"tasks": 64, "cpus": 64, "thread_spec": 16}, 8),
        (GRES | {"tasks": 64, "cpus": 64, "core_spec": 0, "thread_spec": 32766}, 4),
        ({"tres_per_socket": "gres:gpu:2", "sockets_per_node": 2, "memory_per_cpu": 200_000}, 16),
        ({"tres_per_node": "gres:shard:4", "memory_per_cpu": 200_000}, 8),
        (EXCLUSIVE | {"tres_per_task": "gres:gpu:3"}, 16),
        (EXCLUSIVE | {"tres_per_job": "gres:gpu:4", "memory_per_tres": "gres:gpu:200000"}, 16),
        (EXCLUSIVE | {"tres_per_job": "gres:gpu:4", "cpus_per_tres": "gres:gpu:32"}, 8),
    ],
)
def test_a_job_counts_the_nodes_that_its_whole_request_needs(fields, gpus):
    assert counted(fields) == gpus


def test_the_sites_settings_count():
    assert counted(GRES | {"memory_per_cpu": 200_000}, selection="CR_CORE") == 4
    assert counted(GRES | {"tasks": 64, "cpus": 64}, selection="CR_CORE,CR_ONE_TASK_PER_CORE") == 8
    assert counted(GRES | {"tasks": 64, "cpus": 64}, LARGE.replace("UNLIMITED", "16")) == 16


def test_a_maximum_of_nodes_that_the_job_cannot_fit_in_is_one_that_slurm_made_up():
    assert counted(GRES | {"tasks": 64, "cpus": 64, "max_nodes": 1}, SMALL) == 16


def test_smaller_nodes_count_if_the_job_could_run_on_them():
    wide = GRES | {"tasks": 64, "cpus": 64}
    assert counted(wide, LARGE + SMALL) == 16
    assert counted(wide | {"max_nodes": 1}, LARGE + SMALL) == 4
    assert counted(wide | {"tasks": 1, "minimum_cpus_per_node": 64}, LARGE + SMALL) == 4
    assert counted(wide | {"nodes": "n1", "job_state": "RUNNING"}, LARGE + SMALL) == 4
