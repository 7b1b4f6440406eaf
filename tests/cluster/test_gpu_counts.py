"""The GPUs that the prioritizer and the filter count for a waiting job, against those that Slurm then gives it."""

import re

import pytest

from slurm_power.config.load import load_config
from slurm_power.prioritizer.observe import partitions_of, with_all_gpus
from slurm_power.prioritizer.state import FactorLedger
from slurm_power.slurm.node_summaries import read_node_kinds

pytestmark = pytest.mark.slow
SPEC = {"nodes": 2, "has_tree": False, "gres_layouts": ("shard",)}
SCRIPT = "scontrol --details show job $SLURM_JOB_ID | grep JOB_GRES"
# What is submitted, and then updated.
REQUESTS = [
    *("-n8 --ntasks-per-gpu=1", "-n8 --ntasks-per-gpu=2", "-N2 --ntasks-per-gpu=2", "--gpus=6 --ntasks-per-gpu=2"),
    *("-n3 --gpus-per-task=2", "-N2 --gpus-per-task=1", "-N2 --ntasks-per-node=3 --gpus-per-task=1"),
    *("-N2 --sockets-per-node=1 --gpus-per-socket=2", "-n64 --gpus-per-node=3", "-n2 -c17 --gres=gpu:2"),
    *("-N1-2 --gres=gpu:4", "-N1-2 --use-min-nodes --gres=gpu:4", "-w n[1-2] --gres=gpu:3", "--gpus=5 --exclusive"),
    *("-N1-2 --exclusive --gres=gpu:1", "--gres=shard:2", "-n8", "-n6 --ntasks-per-gpu=3"),
    *("--gres=gpu:1; Gres=gpu:4 NumNodes=2", "-n2 --gpus-per-task=1; NumTasks=6 NumCPUs=6"),
    "-N1 --ntasks-per-node=3 --gpus-per-task=1; NumNodes=2-2",
    *("--gres=gpu:4; NumCPUs=64", "--gres=gpu:4; ReqNodeList=n[1-2]", "--gres=gpu:4; Gres=gpu:0"),
    "--gres=gpu:4; Gres=",
    *("--gres=gpu:4; NumNodes=1-2", "-N2 --gres=gpu:4; NumNodes=1-1"),
    *("--gres=gpu:4 -n2 --ntasks-per-socket=1", "--gres=shard:2 -n2 --ntasks-per-socket=1"),
    *("--exclusive --gpus-per-task=3 -n2", "--gres=gpu:4 -n2 --mem-per-cpu=200G"),
]


def counted(site, job_id):
    partitions = partitions_of(site.slurm.nodes().values(), read_node_kinds(site.slurm))
    jobs = FactorLedger(load_config(site.lab.config_path).paths).snapshot(site.slurm).jobs
    return next(with_all_gpus(job, partitions).gpus for job in jobs if job.id.raw == job_id)


def submit_waiting(site, options):
    """Where a release from hold would change the job's tasks, its start time keeps it back."""
    is_recounted = "--ntasks-per-gpu" in options and (23, 2) <= site.slurm.version() < (25, 11)
    return site.submit("--begin=now+1day" if is_recounted else "--hold", *options.split(), "--wrap", SCRIPT)


def given(site, job_id):
    if site.slurm.job_detail(job_id).is_held:
        site.run("scontrol", "release", str(job_id))
    else:
        site.slurm.update_job(str(job_id), "StartTime=now")
    shown = site.wait_output(job_id, "JOB_GRES")
    site.until("an empty queue", lambda: not site.run("squeue", "--noheader"))
    found = re.search(r"JOB_GRES=(gpu|shard):(\d+)", shown)
    return int(found[2]) // (2 if found[1] == "shard" else 1) if found else 0


@pytest.mark.parametrize("words", REQUESTS)
def test_a_waiting_job_counts_what_it_then_gets(site, words):
    options, _, changes = words.partition("; ")
    job_id = submit_waiting(site, options)
    if changes:
        site.run("scontrol", "update", f"JobId={job_id}", *changes.split())
    assert counted(site, job_id) == given(site, job_id)


def test_a_job_with_tasks_per_gpu_that_loses_tasks_counts_no_less_than_it_gets(site):
    """Slurm 22.05 leaves it all its GPUs. Later releases show a request for two, and never give those."""
    job_id, release = submit_waiting(site, "-n8 --ntasks-per-gpu=1"), site.slurm.version()
    site.run("scontrol", "update", f"JobId={job_id}", "NumTasks=2", "NumCPUs=2")
    assert counted(site, job_id) == (8 if release < (23, 2) else 2)
    if (23, 2) <= release < (25, 11):
        site.slurm.update_job(str(job_id), "StartTime=now")
        site.until("Slurm to give up on it", lambda: site.slurm.job_detail(job_id).reason == "BadConstraints")
    else:
        assert given(site, job_id) == (8 if release < (23, 2) else 0)


def test_a_users_text_changes_no_count(site):
    plain = site.submit("--hold", "-n8", "--wrap", "true")
    large = site.submit(
        "--hold", "-n8", "--ntasks-per-gpu=2", "--comment=\n   NtasksPerTRES=8\n\nJobId=1", "--wrap=true"
    )
    site.submit("--hold", "-n8", f"--comment=\n\nJobId={plain} JobName=x\n   NtasksPerTRES=1", "--wrap", "true")
    assert (counted(site, plain), counted(site, large)) == (0, 4)


def test_a_task_that_has_left_its_arrays_record_is_still_exclusive(site):
    array = site.submit("--hold", "--array=1-4", "--exclusive", "--gres=gpu:1", "--wrap", "true")
    site.run("scontrol", "update", f"JobId={array}_1", "Comment=apart")
    assert [counted(site, job) for job in (array, array + 1)] == [4, 4]


def test_an_array_and_each_part_of_a_heterogeneous_job_have_their_own_counts(site):
    array = site.submit("--hold", "--array=1-3", "-n6", "--ntasks-per-gpu=2", "--wrap", "true")
    leader = site.submit("--hold", "-n4", ":", "-n4", "--ntasks-per-gpu=2", "--wrap", "true")
    assert [counted(site, job) for job in (array, leader, leader + 1)] == [3, 0, 2]
