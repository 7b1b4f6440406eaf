from slurm_power.prioritizer.observe import Partition, Pool, first_backlogs, partitions_of, rank, with_all_gpus
from slurm_power.prioritizer.policies import POLICIES, Predictor
from slurm_power.slurm.records import Node
from tests.prioritizer.jobs import NOW, job

PARTITIONS = {**dict.fromkeys("pq", Partition(Pool(("p", "q"), 8), 4)), "idle": Partition(Pool(("idle",), 8))}


def rankings(*jobs, name="balanced", first_s=None):
    return rank(jobs, {job.id.raw for job in jobs}, PARTITIONS, POLICIES[name], Predictor(), NOW, first_s)


def backlogs_s(*jobs, first_s=None):
    found = ((r.jobs, r.queue.backlog_s) for r in rankings(*jobs, first_s=first_s))
    return {job.id.raw: backlog_s for pair in found for job, backlog_s in zip(*pair, strict=True)}


def test_partitions_that_share_a_node_are_one_pool_of_the_gpus_in_service():
    def node(partitions, state="IDLE", gpus=8):
        return Node(name="n", states=frozenset({state}), reason="", partitions=tuple(partitions), gpus=gpus)

    found = partitions_of([node("a"), node("b", gpus=4), node("c"), node("ab"), node("a", "DRAIN"), node("")], {})
    shared, alone = Partition(Pool(("a", "b"), 20), 8), Partition(Pool(("c",), 8), 8)
    assert found == {"a": shared, "b": shared, "c": alone}


def test_the_backlog_is_the_work_that_waits_for_the_same_gpus():
    found = backlogs_s(
        job(1, gpus=8, state="RUNNING", started_at=NOW - 3000, partitions=("q",)),
        job(2, gpus=2, waiting_tasks=(range(100),), max_tasks=4),
        job(3, gpus=8, reason="QOSMaxGRESPerUser"),
        job(4, gpus=0, minutes=1),
        job(5, gpus=8, state="COMPLETED"),
    )
    assert found == {2: 600 + 3600, 3: 600 + 3600, 4: 60}


def test_a_flood_of_work_does_not_stop_other_jobs_aging():
    old, flood = job(1, gpus=8, eligible_at=NOW - 9), {"gpus": 8, "waiting_tasks": (range(1000),)}
    assert backlogs_s(old, job(2, **flood), first_s=first_backlogs(rankings(old)))[1] == 2 * 3600
    for scavenger in ({"partitions": ("q",)}, {"qos": "scavenge"}):
        assert backlogs_s(old, job(2, eligible_at=1, **flood, **scavenger))[1] == 3600


def test_naming_an_idle_partition_too_gains_nothing():
    found = backlogs_s(job(1, gpus=8), job(2, partitions=("idle", "p")), job(3, partitions=("p", "idle")))
    assert found[1] == found[2] == found[3]


def test_an_exclusive_job_counts_all_the_gpus_of_its_nodes():
    (ranking,) = rankings(job(1, gpus=2, whole_nodes=2), job(2, gpus=0, whole_nodes=1))
    assert ranking.queue.gpus.tolist() == [8, 4]


def test_a_size_that_depends_on_the_nodes_counts_the_most_that_the_partition_could_give():
    partitions = {"p": Partition(Pool(("p",), 16), node_gpus=4, gpus_per_shard=0.5)}
    for fields, gpus in [
        ({"gpus": 5, "whole_nodes": 1}, 8),
        ({"gpus": 4, "most_gpus": 4000}, 16),
        ({"gpus": 0, "shards": 5}, 3),
    ]:
        assert with_all_gpus(job(1, **fields), partitions).gpus == gpus, fields


def test_a_job_waits_from_when_it_became_eligible():
    (ranking,) = rankings(job(1, submitted_at=NOW - 900, eligible_at=NOW - 5), job(2, eligible_at=NOW + 3))
    assert ranking.queue.waited_s.tolist() == [5, 0]


def test_sbs_knows_a_family_by_its_array_or_by_user_name_and_shape():
    sweep = [job(raw, name=f"sweep-{raw}") for raw in (1, 2, 3)]
    others = [job(4, name="sweep-4", uid=7), job(5, name="other"), job(6, name="sweep-6", gpus=2)]
    (ranking,) = rankings(*sweep, *others, job(7, ids={"array_id": 7}, waiting_tasks=(range(3),)), name="sbs")
    assert [job.id.raw for job, score in zip(ranking.jobs, ranking.scores, strict=True) if score > 0.5] == [1, 2, 3, 7]
