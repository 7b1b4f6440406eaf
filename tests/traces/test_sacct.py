import csv
import io
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slurm_power.inputs.jobs import sacct
from slurm_power.inputs.jobs.read import read_trace

JOB = {
    "JobID": "1",
    "JobName": "train",
    "User": "ana",
    "Partition": "gpu",
    "Submit": "2025-03-01T08:00:00",
    "Eligible": "2025-03-01T08:00:00",
    "Start": "2025-03-01T09:00:00",
    "End": "2025-03-02T09:00:05",
    "Elapsed": "1-00:00:05",
    "Timelimit": "2-00:00:00",
    "State": "COMPLETED",
    "AllocTRES": "billing=8,cpu=8,gres/gpu:a100=16,gres/gpu=16,gres/gpumem=80G,mem=1T,node=2",
}
WHOLE = "submit_s run_s limit_s gpus nodes"
READ = (0, 86_405, 172_800, 16, 2)


def export(*changes, fields=tuple(JOB), delimiter="|", end=""):
    rows = [fields, *([(JOB | change)[field] for field in fields] for change in changes)]
    return "".join(delimiter.join(row) + end + "\n" for row in rows)


@pytest.mark.parametrize("delimiter", ["|", "|#", ";", "\t", ",", "^^"])
@pytest.mark.parametrize("is_closed", [False, True])
@pytest.mark.parametrize("fields", [tuple(JOB), tuple(reversed(JOB))])
def test_any_delimiter_and_order_with_steps_ignored(read, jobs, delimiter, is_closed, fields):
    steps = [{"JobID": f"1.{step}", "User": ""} for step in ("batch", "extern", "0")]
    trace = read(export({}, *steps, fields=fields, delimiter=delimiter, end=delimiter * is_closed))
    assert (trace.layout, jobs(trace, WHOLE), trace.skipped, trace.notes) == ("sacct", [READ], [], [])


@pytest.mark.parametrize(
    ("text", "job"),
    [
        ("JobIDRaw|Submit|ElapsedRaw|TimelimitRaw|ReqTRES\n1|1740816000|60|5|gres/gpu:h100=4,node=1", (60, 300, 4, 1)),
        ("JobID|Submit|Start|End|AllocGRES\n1|1740816000|1740816010|1740816070|gpu:v100:2", (60, None, 2, 0)),
        ("JobID|Submit|Elapsed|AllocTRES|AllocGRES\n1|1740816000|00:01:00|cpu=1|gpu:2(IDX:0,3)", (60, None, 2, 0)),
        ("JobID|Submit|ElapsedRaw|NNodes|AllocTRES\n1|1740816000|1.897|1.50K|gres/gpu=12K", (1897, None, 12_288, 1536)),
        ("JobID|Submit|ElapsedRaw|AllocTRES\n1|1740816000|1.897E+03|gres/gpu=1", (1897, None, 1, 0)),
        ("Submit|ElapsedRaw|Timelimit|AllocTRES\n1740816000|0|UNLIMITED|gres/gpu=1", (0, None, 1, 0)),
        ("jobid|submit|elapsedraw|timelimitraw|alloctres\n1|1740816000|9|Partition_Limit|gres/gpu=1", (9, None, 1, 0)),
    ],
)
def test_any_fields_that_suffice(read, jobs, text, job):
    assert jobs(read(text), "run_s limit_s gpus nodes") == [job]


def test_jobs_that_held_no_gpu_to_an_end_are_counted(read, skips):
    unplaced = {"AllocTRES": "", "Elapsed": "00:00:00"}
    trace = read(
        export(
            {},
            unplaced | {"JobID": "2_[4-9%2]", "State": "PENDING", "Start": "Unknown", "End": "Unknown"},
            unplaced | {"JobID": "3", "State": "CANCELLED by 5", "Start": "None"},
            unplaced | {"JobID": "4", "State": "CANCELLED by 5", "Start": JOB["End"]},
            {"JobID": "5", "State": "RUNNING", "End": "Unknown"},
            {"JobID": "6", "AllocTRES": "cpu=1,gres/gpuutil=0,gres/shard=2"},
            {"JobID": "7", "AllocTRES": "cpu=1,gres/gpu=-2"},
        )
    )
    assert skips(trace) == {
        "never started": (3, "line 3"),
        "had not ended": (1, "line 6"),
        "used no GPU": (1, "line 7"),
        "have an unusable GPU count": (1, 'line 8: AllocTRES "cpu=1,gres/gpu=-2"'),
    }


def test_a_held_job_arrives_when_it_is_eligible(read):
    trace = read(export({"Eligible": "2025-03-01T08:30:00"}, {"JobID": "2", "Eligible": "Unknown", "User": "bo"}))
    assert trace.submit_s.tolist() == [0, 1800]
    assert "For 1 of the jobs, the arrival is the Eligible time" in trace.notes[0]


def test_tasks_of_an_array_share_a_number(read, jobs):
    trace = read(
        export({"JobID": "12_3"}, {"JobID": "13", "User": "bo"}, {"JobID": "12_4"}, {"JobID": "14_3", "JobName": ""})
    )
    assert jobs(trace, "array user name") == [(0, 0, 0), (-1, 1, 0), (0, 0, 0), (1, 0, -1)]


def test_the_parts_of_a_heterogeneous_job_are_joined_for_each_run(read, jobs, skips):
    parts = [{"JobID": "7+0", "AllocTRES": "cpu=1,node=1"}, {"JobID": "7+1"}, {"JobID": "7+2"}]
    again = [part | {"Submit": "2025-03-01T08:01:00"} for part in parts]
    trace = read(export(*parts, *again, *({"JobID": f"9+{n}", "AllocTRES": "cpu=1"} for n in (0, 1))))
    assert jobs(trace, WHOLE) == [(0, 86_405, 172_800, 32, 4), (60, 86_405, 172_800, 32, 4)]
    assert skips(trace) == {"used no GPU": (1, "line 8")}


def test_each_run_of_a_requeued_job_counts_but_overlapping_exports_do_not(read, jobs, skips):
    first = {"State": "REQUEUED", "Elapsed": "00:10:00"}
    trace = read(export(first, {"Submit": "2025-03-01T08:20:00"}) + export(first))
    assert (jobs(trace), skips(trace)) == ([(0, 600, 16), (1200, 86_405, 16)], {"repeat an earlier row": (1, "line 5")})


def test_a_partition_or_a_cluster_is_a_pool(read):
    text = export(
        {"Cluster": "a"}, {"Cluster": "b"}, {"Cluster": "b", "JobID": "2", "Partition": "big"}, fields=(*JOB, "Cluster")
    )
    assert [len(read(text, pools=pools)) for pools in ([], ["gpu"], ["big"], ["b"])] == [3, 2, 1, 2]


@settings(max_examples=100)
@given(st.lists(st.text('ab|\n", ', max_size=8), min_size=2, max_size=2), st.permutations(list(JOB)))
def test_no_name_changes_a_job_unreported(read, jobs, skips, names, fields):
    trace = read(export(*({"JobID": str(n), "JobName": name} for n, name in enumerate([*names, "x"])), fields=fields))
    assert jobs(trace, WHOLE + " user") == [(*READ, 0)] * 3 or "have fewer cells than headings" in skips(trace)


@pytest.mark.parametrize("name", ["a|b|c", "a\nb", "a\n\nb\n", "a|gres/gpu=99\nb", '"a'])
@pytest.mark.parametrize("position", [0, 1, 10, 11])
def test_a_row_is_rejoined_around_its_name(read, jobs, name, position):
    fields = [field for field in JOB if field != "JobName"]
    fields.insert(position, "JobName")
    trace = read(export({"JobName": name}, {"JobID": "2"}, fields=fields))
    assert jobs(trace, WHOLE + " user") == [(*READ, 0)] * 2


def test_a_row_that_divides_in_two_ways_or_is_cut_short_is_counted(read, skips):
    fields = ("JobID", "JobName", "User", "Comment", "Submit", "Elapsed", "AllocTRES")
    text = export({"Comment": ""}, {"JobName": "a|b", "Comment": "c"}, fields=fields)
    trace = read(text + "3|cut|ana\n" + export({"JobID": "4", "Comment": ""}, fields=fields))
    assert len(trace) == 2
    assert skips(trace)["have fewer cells than headings"] == (1, 'line 4: "3|cut|ana"')
    assert skips(trace)["have more cells than headings"][0] == 1


def test_a_job_that_gained_a_point_is_no_step(read):
    assert len(read(export({"JobID": "1.0"}, {"JobID": "1.0", "User": ""}, {"JobID": "2.0"}))) == 2


def test_steps_that_lost_their_point_are_known_throughout_a_long_file(read):
    rows = ({"JobID": str(n // 3), "User": "" if n % 3 else "ana", "Elapsed": f"00:00:0{n % 3}"} for n in range(1800))
    trace = read(export(*rows))
    assert (len(trace), trace.run_s.max(), trace.skipped) == (600, 0, [])


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_an_export_that_a_spreadsheet_saved(read, jobs, quoting):
    job = JOB | dict.fromkeys(("Submit", "Eligible", "Start", "End"), "3/13/2025 8:00") | {"Elapsed": "24:00:05"}
    step = job | {"User": "", "Partition": "", "Elapsed": "0:00:01"}
    csv.writer(text := io.StringIO(), quoting=quoting).writerows([["March"], JOB, job.values(), step.values()])
    trace = read(text.getvalue())
    assert (jobs(trace, WHOLE), trace.skipped) == ([READ], [])


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("JobID      State \n---------- ------ \n1          FAILED \n", "jobs:1: this is sacct's fixed-width output"),
        ("JobID|JobName|State\n1|a|FAILED\n", "jobs:1: no column is headed Submit or ElapsedRaw or AllocTRES"),
        (export({}).partition("\n")[2], "export without --noheader"),
    ],
)
def test_the_wrong_export_gets_the_right_command(refusal, text, complaint):
    assert complaint in refusal(text)
    assert refusal(text).endswith(sacct.EXPORT)


def test_a_site_that_does_not_account_for_gpus_gets_the_setting(refusal):
    assert "AccountingStorageTRES" in refusal(export({"AllocTRES": "cpu=8,node=1"}))


def test_the_manual_gives_the_commands_of_the_messages():
    page = (Path(__file__).parents[2] / "docs/reference/input-files.md").read_text().replace("\\\n    ", "")
    assert (sacct.EXPORT in page, sacct.JSON_EXPORT in page) == (True, True)


def test_production_exports(samples, read, jobs, skips):
    sonar = samples / "slurm/sonar"
    trace = read((sonar / "sacct_columns.txt").read_text() + (sonar / "sacct_2025.txt").read_text())
    counts = {reason: count for reason, (count, _) in skips(trace).items()}
    assert (len(trace), counts) == (47, {"never started": 35, "had not ended": 32, "used no GPU": 8})
    trace = read_trace(samples / "slurm/gcm/sample-sacct-multiple-multiline.txt")
    assert jobs(trace, "run_s limit_s gpus nodes") == [(79_396, 604_800, 1024, 128), (87_356, 259_200, 256, 32)]
