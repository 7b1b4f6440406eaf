import json
import re

import pytest

from slurm_power.slurm import parse_json, parse_text
from slurm_power.slurm.client import Slurm
from slurm_power.slurm.parse_text import gpu_count
from slurm_power.slurm.records import SlurmError


def recorded(samples, *patterns):
    files = sorted(file for pattern in patterns for file in (samples / "slurm").glob(pattern))
    assert files
    return files


def test_every_recorded_job_is_read(samples):
    for file in recorded(samples, "rivos/squeue_out.json", "slurm-web/*/slurm-jobs.json", "*/*/slurm-job-gpus-*"):
        raws, jobs = json.loads(file.read_text())["jobs"], parse_json.jobs(file.read_bytes())
        assert [job.id.raw for job in jobs] == [raw["job_id"] for raw in raws]
        for job, raw in zip(jobs, raws, strict=True):
            assert job.state in str(raw["job_state"])
            assert job.submitted_at > 1.5e9
            assert (job.gpus > 0) == ("gpu" in json.dumps([value for key, value in raw.items() if "res_" in key]))


def test_the_keys_that_are_skipped_change_nothing(samples):
    for file in recorded(samples, "rivos/squeue_out.json", "slurm-web/*/slurm-jobs.json", "*/*/slurm-job-gpus-*"):
        # Only the lenient reader, which keeps every key, takes a bare control character.
        odd = file.read_bytes().replace(b"{", b'{"\x01": 0, ', 1)
        assert parse_json.jobs(odd) == parse_json.jobs(file.read_bytes())


def test_a_jobs_gpus_are_read_by_node():
    details = ["gpu:h100:3(IDX:0,2-3)", "nic:1(IDX:5),gpu:a:1(IDX:1),gpu:b:1(IDX:7)", "gpu:(null):1(IDX:4)", ""]
    reply = json.dumps({"jobs": [{"job_id": 6}, {"job_id": 7, "nodes": "n[1-4]", "gres_detail": details}]}).encode()
    assert parse_json.gpu_positions(reply, 7) == {"n1": [0, 2, 3], "n2": [1, 7], "n3": [4], "n4": []}
    assert parse_json.gpu_positions(reply, 6) == parse_json.gpu_positions(reply, 8) == {}


@pytest.mark.parametrize(
    ("detail", "positions"),
    [
        ("shard:2(IDX:1)", [1]),
        ("mps:a100:50(IDX:3)", [3]),
        ("shard:a40:50(0/200,40/200,0/0,10/200)", [1, 3]),
        ("nic:2(1/4,1/4),mps:10(0/100,10/100)", [1]),
        ("shard(CNT:2)", []),
    ],
)
def test_a_share_of_a_gpu_is_read_as_that_gpu(detail, positions):
    reply = json.dumps({"jobs": [{"job_id": 7, "nodes": "n1", "gres_detail": [detail]}]}).encode()
    assert parse_json.gpu_positions(reply, 7) == {"n1": positions}


def test_a_version_is_read_with_its_bug_fix_release():
    assert [parse_text.version(text) for text in ("slurm-wlm 23.02.7\n", "slurm 26.05")] == [(23, 2, 7), (26, 5, 0)]


def test_a_recorded_request_counts_the_gpus_that_slurm_then_gave(samples):
    for file in recorded(samples, "*/*/slurm-job-gpus-*"):
        reply = json.loads(file.read_text())
        (given,) = parse_json.jobs(file.read_bytes())
        reply["jobs"][0]["gres_detail"] = []
        asked = parse_json.jobs(json.dumps(reply).encode())[0].gpus
        # Slurm may use fewer sockets than --sockets-per-node names.
        assert asked == given.gpus or ("per-socket" in file.name and asked == 2 * given.gpus), file


def test_every_recorded_node_is_read(samples):
    for file in recorded(samples, "rivos/sinfo_out.json", "*/*/slurm-nodes.json", "*/*/slurm-node-drain.json"):
        nodes = parse_json.nodes(file.read_bytes())
        assert [node.name for node in nodes] == [raw["name"] for raw in json.loads(file.read_text())["nodes"]]
        assert all(node.states for node in nodes)
        assert "drain" not in file.name or (nodes[0].is_drained and nodes[0].reason)


def test_a_recorded_error_is_reported(samples):
    for file in recorded(samples, "*/*/slurm-job-unfound.json"):
        with pytest.raises(SlurmError, match="Slurm answered"):
            parse_json.jobs(file.read_bytes())


def test_every_recorded_gres_string_is_read(samples):
    for file in recorded(samples, "ood_core/sinfo_gres.txt", "gtop/sinfo_shards.txt"):
        for word in re.findall(r"[^\s|]*gpu:[^\s|]+", file.read_text()):
            plain = re.sub(r"\(.*?\)", "", word).split(",")
            assert gpu_count(word) == sum(int(item.split(":")[-1]) for item in plain if item.startswith("gpu:")), word


@pytest.mark.parametrize("limit", [None, 4294967295, {"set": False, "infinite": True, "number": 0}])
def test_no_time_limit_and_a_name_that_is_not_utf8(limit):
    job = {
        "job_id": 7,
        "job_state": ["PENDING"],
        "name": "NAME",
        "time_limit": limit,
        "tres_per_node": "gres:gpu:2",
        "node_count": 3,
    }
    (found,) = parse_json.jobs(json.dumps({"jobs": [job]}).encode().replace(b"NAME", b"\xff"))
    assert (found.time_limit_s, found.gpus, found.name) == (None, 6, "\ufffd")


def test_statuses_name_jobs_as_their_users_do():
    task = parse_text.job("9|9|3|N/A|N/A|RUNNING|1|0|1|1|90|100|110|200|N/A|n[1-2]|(null)|")
    part = parse_text.job("5|5|N/A|4|1|PENDING|0|7|0|0|90|N/A|300|400|N/A||high|")
    assert [(job.started_at, job.ends_at) for job in (task, part)] == [(110, 200), (None, None)]
    assert (str(task.id), task.nodes, task.can_requeue, task.qos) == ("9_3", ("n1", "n2"), True, "")
    assert (str(part.id), part.nodes, part.can_requeue, part.qos) == ("4+1", (), False, "high")


@pytest.mark.parametrize(
    ("script", "message"),
    [("exec sleep 60", "no answer in 0.2 s"), ("echo no >&2; exit 1", "failed: no"), ("echo hello", "not JSON")],
)
def test_a_command_that_hangs_fails_or_babbles(tmp_path, script, message):
    for name, text in (("squeue", script), ("sinfo", "echo slurm 24.11.5")):
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    with pytest.raises(SlurmError, match=message):
        Slurm(tmp_path / "squeue", tmp_path, timeout_s=0.2 if "sleep" in script else 30).job_requests()


def test_a_drain_that_did_not_take_is_an_error(tmp_path):
    reply = '{"nodes": [{"name": "n1", "state": ["IDLE"]}]}'
    for name, script in (("sinfo", "echo slurm 25.11.1"), ("scontrol", f"echo '{reply}'")):
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    with pytest.raises(SlurmError, match="n1 is IDLE after State=DRAIN"):
        Slurm(tmp_path / "sinfo", tmp_path).drain("n1", "pwr:test")


class Recorded(Slurm):
    def __init__(self, release, *jobs):
        super().__init__()
        self.release, self.updates = release, []
        self.records = [{"job_state": ["PENDING"], "tasks": 8} | job for job in jobs]

    def run(self, command, *arguments, stdin="", check=True):
        if command == "scontrol":
            self.updates += stdin.splitlines() or [" ".join(arguments)]
        if "JobID:|,Exclusive:|" in arguments:
            return b"1|NODE|\n2|USER|\n"
        return f"slurm {self.release}".encode() if command == "sinfo" else json.dumps({"jobs": self.records}).encode()


@pytest.mark.parametrize(
    ("release", "shared"), [("23.02.8", ["none"]), ("26.05.3", []), ("26.11.0", []), ("27.11.0", None)]
)
def test_exclusive_jobs_are_known_although_newer_json_does_not_tell(release, shared):
    slurm = Recorded(release, {"job_id": 1, "shared": shared}, {"job_id": 2})
    assert [job.whole_nodes for job in slurm.job_requests()] == [1, 0]


@pytest.mark.parametrize(("release", "kept"), [("22.05.8", ""), ("24.11.5", " NumTasks=8"), ("26.05.3", "")])
def test_an_update_names_the_tasks_that_slurm_would_recount(release, kept):
    array, part = {"job_id": 2, "array_job_id": 2}, {"het_job_id": 4, "job_id": 4, "het_job_offset": 0}
    slurm = Recorded(release, {"job_id": 1}, array | {"tasks_per_tres": 1}, part | {"tasks_per_node": 3})
    jobs = {"1": "", "2_[1-3]": kept, "2_7": kept, "4+0": kept, "4": "", "9": ""}
    slurm.set_site_factors(dict.fromkeys(jobs, 5))
    for job in jobs:
        slurm.update_job(job, "SiteFactor=5")
    assert slurm.updates == [f"update JobId={job}{tasks} SiteFactor=5" for job, tasks in jobs.items()] * 2


def test_a_maximum_of_nodes_that_is_only_implied_is_no_range():
    job = {"job_id": 1, "node_count": 2, "max_nodes": 8, "tres_per_node": "gres/gpu:4"}
    slurm = Recorded("26.05.3", job | {"job_id": 3}, job | {"job_id": 4, "flags": ["JOB_IMPLICIT_MAX_NODES"]})
    assert [(job.gpus, job.most_gpus) for job in slurm.job_requests()] == [(8, 32), (8, 0)]


def test_a_reason_that_stands_in_for_none_is_left_out():
    shown = ("none", "none : Not responding", "nonesuch", "fan : none")
    assert list(map(parse_text.node_reason, shown)) == ["", "Not responding", "nonesuch", "fan : none"]


def test_23_02_without_slurmdbd_is_explained():
    error = {"description": "function 0x7fea5f87a717 returned NULL list", "source": "slurmdb_qos_get"}
    with pytest.raises(SlurmError, match="needs slurmdbd"):
        parse_json.jobs(json.dumps({"errors": [error], "jobs": [{"job_id": 1, "qos": None}]}).encode())


def wrapped(number):
    return {"set": True, "infinite": False, "number": number}


@pytest.mark.parametrize(
    ("fields", "sizes"),
    [
        ({"tasks": wrapped(16), "tasks_per_tres": wrapped(2)}, (8, 0, 0)),
        ({"tasks": wrapped(16), "tasks_per_tres": wrapped(0)}, (0, 0, 0)),
        ({"tres_per_job": "gres/gpu:a:4", "tres_per_node": "gres/gpu:b:1,gres/gpu:3090:2"}, (10, 0, 0)),
        ({"tres_per_job": "gres/gpu:8", "tres_per_node": "gres/gpu:4"}, (8, 0, 0)),
        ({"tres_per_node": "gres/gpu:4", "max_nodes": wrapped(5)}, (8, 20, 0)),
        ({"tres_per_node": "gres/gpu:4", "max_nodes": wrapped(5), "flags": ["PREFER_MINIMUM_NODE_COUNT"]}, (8, 0, 0)),
        ({"tres_per_node": "gres/gpu:4", "tres_req_str": "cpu=3,node=3"}, (12, 0, 0)),
        ({"tres_per_node": "gres/shard:3"}, (0, 0, 6)),
        ({"tres_per_node": "gres/mps:50"}, (2, 0, 0)),
    ],
)
def test_requests_in_the_json_of_later_releases(fields, sizes):
    record = {"job_id": 1, "job_state": ["PENDING"], "node_count": wrapped(2), **fields}
    (job,) = parse_json.jobs(json.dumps({"jobs": [record]}).encode())
    assert (job.gpus, job.most_gpus, job.shards) == sizes
