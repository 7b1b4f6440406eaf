import json
import sys
from datetime import datetime

import pytest

from tests.reports.records import DAY_S

HEADINGS = "JobID|User|Account|Start|End|State|AllocTRES|NodeList\n"
ROWS = """1|ada|ml|2026-03-01T00:00:00|2026-03-02T00:00:00|NODE_FAIL|gres/gpu=8|n[1-2]
1.batch||ml|2026-03-01T00:00:00|2026-03-02T00:00:00|NODE_FAIL|gres/gpu=4|n1
2|bob|ops|2026-03-01T12:00:00|2026-03-02T00:00:01|NODE_FAIL|gres/gpu=2|n[2-3]
1|ada|ml|2026-03-02T00:03:00|2026-03-03T00:03:00|COMPLETED|gres/gpu=8|n[1,3]
3|bob|ops|2026-03-01T00:00:00|2026-03-02T00:00:00|FAILED|gres/gpu=1|n4
4|bob|ops|2026-03-02T00:00:00|2026-03-03T00:00:00|OUT_OF_MEMORY|gres/gpu=1|n4
5|bob|ops|None|2026-03-02T00:00:00|CANCELLED by 7||None assigned
6|bob|ops|2026-03-01T00:00:00|2026-03-02T00:00:00|NODE_FAIL|cpu=4|c1
7|bob|ops|2026-03-02T00:03:00|Unknown|RUNNING|gres/gpu=1|n5
"""


@pytest.fixture
def sacct(cli, tmp_path):
    def run(text, *options, status=0):
        (tmp_path / "jobs").write_text(text)
        return cli("reliability", "--sacct", tmp_path / "jobs", *options, "--json", status=status)

    return run


def test_one_node_under_two_jobs_is_one_failure_and_users_own_are_none(sacct):
    report = sacct(HEADINGS + ROWS)
    assert (report["failures"], report["node_mtbf_days"]) == (1, pytest.approx(7.5, abs=1e-3))
    assert (report["mttf"]["runs"], report["mttf"]["censored_runs"], report["down_share"]) == (6, 4, None)
    assert (report["causes"][0]["nodes"], report["recovery"][0]["median_s"]) == (1, 180)
    assert {row["ending"]: row["runs"] for row in report["endings"]}["node_fault"] == 2
    assert [report["jobs"][0][key] for key in ("job_id", "attempts", "lost_s", "queued_s")] == ["1", 2, 1800, 180]


def test_exports_that_overlap_count_each_run_once(sacct):
    running = "1|ada|ml|2026-03-01T00:00:00|Unknown|RUNNING|gres/gpu=8|n[1-2]\n"
    assert sacct(HEADINGS + running + HEADINGS + ROWS + ROWS + running) == sacct(HEADINGS + ROWS)


def test_filters_and_times_are_local(sacct):
    assert [job["job_id"] for job in sacct(HEADINGS + ROWS, "-u", "ada")["jobs"]] == ["1"]
    assert sacct(HEADINGS + ROWS, "-A", "ML")["node_mtbf_days"] == 4
    assert sacct(HEADINGS + ROWS, "-E", "2026-03-01T23:59")["failures"] == 0
    assert sacct(HEADINGS + ROWS, "-S", "2026-03-01T23:59", "-E", "2026-03-02T00:01")["failures"] == 1
    assert sacct(HEADINGS + ROWS, "-S", "2026-03-02T00:01")["failures"] == 0


def test_a_requeued_job_that_fails_again_at_once_has_had_two_faults(sacct):
    again = "1|ada|ml|2026-03-02T00:01:00|2026-03-02T00:02:00|NODE_FAIL|gres/gpu=8|n[1-2]\n"
    assert sacct(HEADINGS + ROWS + again)["failures"] == 2


def test_failed_node_finds_a_lemon_and_spares_its_neighbour(sacct):
    rows = [f"{n}|2026-03-{n:02}T00:00:00|86400|NODE_FAIL|n[1-2]|n2\n" for n in range(1, 7)]
    text = "JobID|Start|ElapsedRaw|State|NodeList|FailedNode\n9|2026-03-01T00:00:00|600000|TIMEOUT|m[1-50]|\n"
    assert [node["node"] for node in sacct(text + "".join(rows))["lemons"]] == ["n2"]
    unnamed = sacct(text + "".join(rows).replace("|n2\n", "|\n"))
    assert (unnamed["failures"], unnamed["lemons"]) == (6, [])


def test_json(sacct):
    def job(start, end, state, **more):
        times = {"submission": start, "start": start, "end": end, "elapsed": end - start}
        tres = {"allocated": [{"type": "gres", "name": "gpu", "count": 8}]}
        array = {"job_id": 5, "task_id": {"set": True, "number": 0}}
        return {"job_id": 7, "array": array, "time": times, "tres": tres, "state": {"current": state}} | more

    start = datetime(2026, 3, 1).timestamp()
    first = job(start, start + DAY_S, ["NODE_FAIL"], nodes="n[1-2]", failed_node="n2", account="ml")
    second = job(start + DAY_S + 60, start + 2 * DAY_S, ["COMPLETED"], nodes="n[1,3]", account="ml")
    report = sacct(json.dumps({"jobs": [first, second]}))
    assert (report["since"], report["nodes"][0]["node"], report["recovery"][0]["median_s"]) == (start, "n2", 60)
    assert [(job["job_id"], job["account"], job["attempts"]) for job in report["jobs"]] == [("5_0", "ml", 2)]


def test_recorded_output(cli, sacct, samples):
    replies = (samples / "slurm/sarc").glob("*.json")
    assert [len(cli("reliability", "--sacct", path, "--json")["jobs"]) for path in replies] == [1, 1, 1]
    headings = (samples / "slurm/sonar/sacct_columns.txt").read_text().strip() + "\n"
    reports = [sacct(headings + path.read_text()) for path in (samples / "slurm/sonar").glob("sacct_[0-9]*")]
    assert [(report["failures"], len(report["jobs"]) > 10) for report in reports] == [(0, True)] * 2


def test_a_bad_row_is_named(sacct):
    notes = sacct(HEADINGS + ROWS + "8|a|b|soon|Unknown|RUNNING|cpu=1|n1\n")["notes"]
    assert 'have unusable times, the first at line 11: Start "soon"' in notes[0]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (HEADINGS, "lists no job that ran"),
        (ROWS, "has no row of sacct's headings"),
        ("JobID|Start|End|State\n1|a|b|c\n", "no column is headed NodeList"),
        ("JobID   State\n------- -----\n1       FAILED\n", "fixed-width"),
        (HEADINGS + ROWS.replace("n[", "n[[") * 9, "have an unusable NodeList"),
    ],
    ids=["empty", "noheader", "column", "fixed", "nodes"],
)
def test_bad_files(sacct, text, said):
    assert said in sacct(text, status=1)


@pytest.mark.parametrize(("version", "has_failed_node"), [("22.05.8", False), ("24.11.5", True)])
def test_it_runs_sacct_a_week_at_a_time(cli, tmp_path, version, has_failed_node):
    script = tmp_path / "sacct"
    script.write_text(
        f"#!{sys.executable} -S\nimport sys\nprint(*sys.argv[1:], file=open({str(tmp_path / 'calls')!r}, 'a'))\n"
        f"print('slurm {version}' if '-V' in sys.argv else {HEADINGS + ROWS!r})\n"
    )
    script.chmod(0o755)
    (config := tmp_path / "site.toml").write_text(f'[slurm]\nconf = "{script}"\nbin = "{tmp_path}"\n')
    report = cli("reliability", "--sacct", "-S", "2026-03-01", "--days", 10, "-A", "ml", "--config", config, "--json")
    _, first, second = (tmp_path / "calls").read_text().splitlines()
    assert ("--duplicates" in first, "FailedNode" in first, report["failures"]) == (True, has_failed_node, 1)
    assert first.endswith("--accounts=ml --starttime=2026-03-01T00:00:00 --endtime=2026-03-08T00:00:00")
    assert "--starttime=2026-03-08T00:00:00" in second
