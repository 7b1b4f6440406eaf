import json

import pytest

import slurm_power.inputs.source as source
from slurm_power.inputs.jobs import sacct
from slurm_power.inputs.jobs.read import read_trace

T = 1_740_816_000
WHOLE = "submit_s run_s limit_s gpus nodes"


def wrapped(number, *, is_set=True, is_infinite=False):
    return {"set": is_set, "infinite": is_infinite, "number": number}


def job(number=1, gres=(("gpu", 4), ("gpu:a100", 4), ("gpumem", 9)), time=None, **more):
    return {
        "job_id": number,
        "name": "train",
        "user": "ana",
        "partition": "gpu",
        "allocation_nodes": 2,
        "array": {"job_id": 0},
        "het": {"job_id": 0},
        "state": {"current": "COMPLETED"},
        "steps": [{"time": {"elapsed": 1}, "tres": {"allocated": []}}],
        "time": {"submission": T, "eligible": T, "start": T + 9, "end": T + 69, "elapsed": 60, "limit": 5}
        | (time or {}),
        "tres": {"allocated": [{"type": "gres", "name": name, "count": count} for name, count in gres]},
    } | more


def reply(*jobs, **more):
    return json.dumps(
        {"meta": {"Slurm": {"release": "x"}}, "errors": [], "jobs": jobs, "warnings": [{"a": 1}]} | more, indent=1
    )


@pytest.mark.parametrize(
    ("record", "limit_s"),
    [
        pytest.param(job(time={"start": T, "eligible": None}), 300, id="21.08 gives the eligible time as the start"),
        (job(time={"limit": None}), None),
        (job(time={"limit": 0xFFFF_FFFF}), None),
        (job(time={"limit": wrapped(5), "start": wrapped(T + 9)}, state={"current": ["TIMEOUT"]}), 300),
        (job(time={"limit": wrapped(7, is_set=False, is_infinite=True)}), None),
        (job(state={"current": ["PENDING", "REQUEUED"]}), 300),
        (job(gres=[("gpu:a100", 3), ("gpu:h100", 1)]), 300),
    ],
)
def test_every_release(read, jobs, record, limit_s):
    trace = read(reply(record))
    assert (trace.layout, jobs(trace, WHOLE), trace.skipped) == ("sacct-json", [(0, 60, limit_s, 4, 2)], [])


def test_jobs_are_skipped_joined_and_grouped_as_in_delimited_output(read, jobs, skips):
    trace = read(
        reply(
            *(job(number, het={"job_id": 1}) for number in (1, 2)),
            job(3, array={"job_id": 3}, time={"eligible": T + 5}),
            job(4, state={"current": ["RUNNING"]}, time={"end": 0}),
            job(5, gres=[], time={"start": 0xFFFF_FFFE, "elapsed": 0}, state={"current": ["CANCELLED"]}),
            job(6, gres=[("shard", 1)]),
            job(7, time={"elapsed": -3}),
            job(8, time={"elapsed": "soon"}),
        )
    )
    assert jobs(trace, "submit_s gpus nodes array") == [(0, 8, 4, -1), (5, 4, 2, 0)]
    assert {reason: first[:8] for reason, (_, first) in skips(trace).items()} == {
        "had not ended": "record 4",
        "never started": "record 5",
        "used no GPU": "record 6",
        "have an unusable duration": "record 7",
        "are not jobs as sacct writes them": "record 8",
    }


@pytest.mark.parametrize("block_bytes", [101, 997, 2**19])
def test_no_name_and_no_cut_between_blocks_loses_a_job(read, monkeypatch, block_bytes):
    monkeypatch.setattr(source, "_BLOCK_BYTES", block_bytes)
    names = ['"}],"jobs":[{', "\\", '\\"', "BYTES", "CONTROL", "é"] * 5
    data = reply(*(job(number, name=name) for number, name in enumerate(names, 1))).encode()
    trace = read(data.replace(b"BYTES", b"\xff\xc3").replace(b"CONTROL", b"\x01\n"))
    assert (trace.name.tolist(), trace.skipped) == ([0, 1, 2, 3, 4, 5] * 5, [])


@pytest.mark.parametrize(
    "text",
    [
        reply(job(1)) + "\n" + reply() + reply(job(2)),
        "sacct: warning: something\n" + reply(job(1), job(2)),
        json.dumps([job(1), job(2)]),
        json.dumps(job(1)) + "\n" + json.dumps(job(2)) + "\n",
    ],
    ids=["joined", "warned", "list", "lines"],
)
def test_replies_as_shells_and_jq_leave_them(read, jobs, text):
    assert jobs(read(text)) == [(0, 60, 4)] * 2


def test_a_reply_that_is_cut_anywhere_is_refused(refusal):
    text = reply(job(1), job(2))
    ends = {*range(1, len(text), 29), text.index('],\n "warnings"'), len(text) - 1}
    assert {refusal(text[:end])[:17] for end in ends} == {"jobs is cut short"}


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (reply(job(), errors=[{"description": "Query failed"}]), 'holds Slurm\'s error "Query failed"'),
        (reply(), "jobs lists no jobs; check the period"),
        ('{"meta": {}, "nodes": [{"name": "n1"}]}', "is JSON with no list of jobs"),
        (reply({"job_id": 1, "submit_time": T}), "jobs: record 1: it has no 'time'"),
        ('{"jobs":' + "[" * 5000 + "]" * 5000 + "}", "is not JSON as sacct writes it"),
    ],
    ids=lambda value: value[:20],
)
def test_other_json_is_refused(refusal, text, complaint):
    assert complaint in refusal(text)


def test_a_job_with_no_end_does_not_fill_the_memory(refusal, monkeypatch):
    monkeypatch.setattr(sacct, "MAX_JOB_BYTES", 2**20)
    assert "has a job of more than 1 MB" in refusal('{"jobs": [{"name": "' + "x" * 2**21)


def test_recorded_replies(samples, jobs, refusal):
    trace = read_trace(samples / "slurm/sarc/sacct_json_22_5_9.json")
    assert jobs(trace, WHOLE + " array") == [(0, 124_403, 172_800, 16, 4, 0)]
    running = [refusal(path.read_bytes()) for path in samples.glob("slurm/sarc/sacct_json_23*")]
    assert ["1 had not ended" in message for message in running] == [True] * 2
    unaccounted = [refusal(path.read_bytes()) for path in samples.glob("slurm/slurm-web/*/slurmdb-job-gpus*")]
    assert ["1 used no GPU" in message for message in unaccounted] == [True] * 4
