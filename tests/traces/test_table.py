import numpy as np
import pytest

from slurm_power.inputs.jobs.read import read_trace

HEAD = "submit,duration,gpus\n"


def test_itp_keeps_the_order_of_ties_and_jobs_of_no_duration(read, jobs):
    rows = "".join(f"j{n},{70 if n % 2 else 50},{n},2\n" for n in range(40))
    trace = read("job_id,submission_time,duration,num_gpu\n" + rows)
    assert jobs(trace) == [(0, n, 2) for n in range(0, 40, 2)] + [(20, n, 2) for n in range(1, 40, 2)]
    assert (trace.layout, trace.notes) == ("itp", [])
    assert set(jobs(trace, "limit_s nodes user name array")) == {(None, 0, -1, -1, -1)}


PHILLY = """timestamp,duration,num_gpus,gpu_time,cluster
2017-10-09 07:01:55,66.0,1,66.0,aa
2017-10-09 07:00:00,30.0,8,240.0,bb
2017-10-09 07:03:00,10.0,2,20.0,aa

"""


def test_philly_is_sorted_and_its_pools_are_named(read, jobs):
    trace = read(PHILLY)
    assert (trace.layout, jobs(trace)) == ("philly", [(0, 30, 8), (115, 66, 1), (180, 10, 2)])
    assert trace.notes == ["The jobs of 2 pools are taken together: aa (2), bb (1)."]


def test_pools_are_chosen_by_name(read, refusal, jobs):
    trace = read(PHILLY, pools=["aa"])
    assert (jobs(trace), trace.notes, trace.skipped) == ([(0, 66, 1), (65, 10, 2)], [], [])
    assert refusal(PHILLY, pools=["aa", "cc"]) == 'jobs has no pool "cc"; choose from aa, bb'
    assert "it names none" in refusal(HEAD + "0,1,1\n", pools=["aa"])


def test_the_helios_conversion_has_microseconds_and_no_real_limits(read, jobs):
    trace = read(
        '# a slice, with "a quote\n'
        "job_id,user,tenant,class,submit_time,num_chips,chip_type,num_nodes,duration_s,walltime_limit_s,final_status\n"
        "1,u1,vcA,finetune,5000000,16,,2,24.0,24.0,CANCELED\n2,u2,vcA,finetune,7500000,1,,1,9.0,9.0,COMPLETED\n"
    )
    assert jobs(trace, "submit_s run_s limit_s gpus nodes user") == [(0, 24, None, 16, 2, 0), (2.5, 9, None, 1, 1, 1)]
    assert "only copy the durations" in trace.notes[0]


def test_helios_as_published(read, jobs, skips):
    trace = read(
        "job_id,user,vc,gpu_num,cpu_num,node_num,state,submit_time,start_time,end_time,duration,queue\n"
        "1,u,v,8,4,1,FAILED,2020-03-18 04:01:39,2020-03-18 04:01:49,2020-03-18 04:02:49,60,10\n"
        "2,u,v,0,4,1,COMPLETED,2020-03-18 04:01:40,2020-03-18 04:01:49,2020-03-18 04:02:49,60,9\n"
        "3,u,v,1,4,1,CANCELLED,2020-03-18 04:01:41,,2020-03-18 04:02:49,0,0\n"
        "4,u,v,1,4,1,RUNNING,2020-03-18 04:01:42,2020-03-18 04:01:49,2020-03-18 04:02:49,60,7\n"
    )
    assert (trace.layout, jobs(trace)) == ("helios", [(0, 60, 8)])
    assert skips(trace) == {
        "used no GPU": (1, "line 3"),
        "never started": (1, "line 4"),
        "had not ended": (1, "line 5"),
    }


@pytest.mark.parametrize(("more", "cells"), [("", ""), (",mem_per_pod_GB,fail_time,stop_time", ",1000,,")])
def test_acme_lasts_from_start_to_end(read, jobs, skips, more, cells):
    begun = "2023-05-17 11:00:58+08:00,2023-05-17 11:01:08+08:00"
    trace = read(
        f"job_id,user,node_num,gpu_num,cpu_num,type,state,submit_time,start_time,end_time,duration,queue,gpu_time{more}\n"
        f"a,u,1,8,4,Eval,FAILED,{begun},2023-05-17 03:01:16Z,18,10,1{cells}\n"
        f"b,u,1,8,4,Eval,FAILED,{begun},2023-05-17 03:01:00Z,18,10,1{cells}\n"
    )
    assert (trace.layout, jobs(trace), list(skips(trace))) == ("acme", [(0, 8, 8)], ["end before they start"])


@pytest.mark.parametrize(
    "text",
    [
        "submit,duration,gpus,limit\n0,5400,8,7200\n90,30,1,\n",
        "Arrival (min),Run time [h],# GPUs,Time limit in hours\n0,1.5,8,2\n1.5,30 s,1,UNLIMITED\n",
        "submit_ms,runtime_min,NumGPUs,walltime_h,gpu_hours\n1000,90,8,2,12\n91000,0.5,1,0,0\n",
        "submit,duration,gpus,limit\ns,min,,h\n0,90,8,2\n90,0.5,1,-1\n",
        "submit;duration (h);gpus;limit (h)\n0;1,500;8;2\n90,0;30s;1;n/a\n",
        "submit\twalltime\tgpus\ttime_limit\n08:00:00\t1h 30m\t8\t0-2\n08:01:30\t0 days 00:00:30\t1.0\n",
        "submit  duration  gpus  limit\n     0   1:30:00     8     2h\n    90       30s     1\n",
        "sep=;\nMy jobs\n\nSUBMIT;DURATION;GPUS;LIMIT\n0;5 400;8;7200\n;;;\nsubmit;duration;gpus;limit\n90;30;1;\n",
        "|submit|duration|gpus|limit|\n|---|---|---|---|\n| 0 | 5400 | 8 | 7200 |\n| 90 | 30 | 1 | |\n",
        "submit,start,end,walltime,gpus_per_node,nodes\n0,10,5410,7200,4,2\n# a comment\n90,90,120,,1,1\n",
    ],
)
def test_a_table_written_by_hand(read, jobs, text):
    trace = read(text)
    assert (jobs(trace, "submit_s run_s gpus limit_s"), trace.skipped) == ([(0, 5400, 8, 7200), (90, 30, 1, None)], [])


def test_what_a_table_leaves_open_is_noted(read):
    assert read("submit,duration,gpus,tmie limit\n0,1,1,5\n").notes == [
        "Numbers with no unit under duration are taken as seconds.",
        "These columns are ignored: tmie limit.",
    ]
    assert "no seconds" in read(HEAD + "3/13/2024 8:05,1,1\n").notes[-1]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("2024-03-12T23:00:00", "2024-03-13 13:00:05"),
        ("2024-03-13T00:00:00+01:00", "2024-03-13 08:00:05 -0500"),
        ("2024-03-12 23:00:00 UTC", "2024-03-13T13:00:05.000Z"),
        ("12/03/2024 23:00", "13/03/2024 13:00:05"),
        ("3/12/24 11:00 PM", "3/13/24 1:00:05 PM"),
        ("12.03.2024 23:00:00", "13.03.2024 13:00:05"),
        ("12-Mar-2024 23:00", '"March 13, 2024 13:00:05"'),
        ("2024/3/12 23:00", "2024/03/13 13:00:05"),
        ("1710284400000", "1710334805000"),
    ],
)
def test_dates_in_any_clear_form(read, first, second):
    assert read(f"{HEAD}{first},1,1\n{second},1,1\n").submit_s.tolist() == [0, 50_405]


def test_a_far_later_row_settles_day_and_month(read):
    trace = read(HEAD + "01/02/2024,1,1\n" + "02/02/2024,2,1\n" * 5000 + "13/02/2024,3,1\n")
    assert (len(trace), trace.submit_s[[1, -1]].tolist()) == (5002, [86_400, 12 * 86_400])


def test_a_spreadsheets_count_of_days_is_read_where_dates_belong(read):
    trace = read("timestamp,duration,num_gpus,gpu_time\n43017.25,1,1,1\n43017.5000115741,1,1,1\n")
    assert trace.submit_s.tolist() == [0, 21_601]


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (HEAD + "01/02/2024,1,1\n", 'jobs:2: "01/02/2024" could have the day or the month first'),
        (HEAD + "13/02/2024,1,1\n02/14/2024,1,1\n", 'jobs:3: "02/14/2024" has the month first, unlike earlier'),
        (
            HEAD + "2024-03-01 08:00:00Z,1,1\n2024-03-01 09:00:00,1,1\n",
            'jobs:3: "2024-03-01 09:00:00" is a date with no',
        ),
        (HEAD + "2024-03-01 08:00:00,1,1\n5,1,1\n", 'jobs:3: "5" is a number, but'),
        (HEAD + "45000.25,1,1\n45001.5,1,1\n", "jobs:2: submit 45000.25 could be seconds or a spreadsheet's date"),
        (
            HEAD + "1710284400,1,1\n0,1,1\n",
            "jobs:2: this job was submitted 54 years after the one before it, at line 3",
        ),
        ("submit;duration;gpus\n0;1.234;1\n", 'jobs:2: "1.234" could be 1.234 or 1234'),
        (HEAD + "0,1:30,1\n", 'jobs:2: duration "1:30": 1 of 1 rows have an unusable duration; write it like'),
        ("submit,duration,gpus,limit\n0,3000,1,60\n", "jobs:2: limit 60 is far below the duration, 3000 s"),
        ("submit,duration (weeks),gpus\n0,1,1\n", '"weeks" in "duration (weeks)" is not a unit of time'),
        ("submit,duration,gpu_hours\n0,1,1\n", "jobs:1: no column is headed gpus"),
        ("submit,duration,gpus_per_node\n0,1,1\n", "no column is headed nodes"),
        ("submit,duration,runtime,gpus\n0,1,2,1\n", '"duration" and "runtime" both head the column duration'),
        (HEAD + "0,1,1\ngpus,submit,duration\n1,2,3\n", "jobs:3: these headings differ from those on line 1"),
        (HEAD + '0,1,1\n"5,1,1\n6,1,1\n', "jobs:3: a cell runs on into the rows below it"),
        ('name,submit,duration,gpus\n"a,0,1,1\nb",5,1,1\n', "jobs:2: a cell runs on"),
        (HEAD + "0,1,1\n" * 30 + "0,x,1\n" * 10, 'jobs:32: duration "x": 10 of 40 rows have an unusable duration'),
        (HEAD + "0,1,0\n", "jobs has no finished GPU job: of its rows, 1 used no GPU (line 2)"),
    ],
    ids=lambda value: "" if "\n" in value else value,
)
def test_an_ambiguous_table_is_refused(refusal, text, complaint):
    assert complaint in refusal(text)


@pytest.mark.parametrize(
    ("row", "reason", "shown"),
    [
        *[(f"0,{bad},1", "have an unusable duration", f': duration "{bad}"') for bad in ("-5", "inf", "1e99", "1_0")],
        *[(f"0,1,{bad}", "have an unusable GPU count", f': gpus "{bad}"') for bad in ("-1", "0.5", "1e9", "many")],
        *[(f"{bad},1,1", "have an unusable submit time", f': submit "{bad}"') for bad in ("-1", "2024-02-30", "1e30")],
        ("0,\x1b[2J,1", "have an unusable duration", ': duration "\\x1b[2J"'),
        ("0,NaN,1", "have no duration", ': duration "NaN"'),
        ("0,1", "have no GPU count", ': gpus ""'),
        ("0,1,5,1", "have more cells than headings", ': "0,1,5,1"'),
        ("Total,60,1", "are totals", ""),
    ],
)
def test_a_bad_row_is_counted_with_its_line_and_value(read, skips, row, reason, shown):
    trace = read(f"{HEAD}0,60,1\n{row}\n{row}\n")
    assert (len(trace), skips(trace)) == (1, {reason: (2, f"line 3{shown}")})


def test_the_real_philly_has_every_job(samples):
    trace = read_trace(samples / "jobs/philly_pollux.csv.gz")
    assert (trace.layout, len(trace), trace.skipped) == ("philly", 82_247, [])


@pytest.mark.parametrize(("cluster", "gpus", "wait_s"), [("02", 104, 319_509.7), ("06", 104, 218_085.4)])
def test_itp_gives_the_known_wait_in_strict_order(samples, jobs, cluster, gpus, wait_s):
    free_at_s, start_s, waits_s = np.zeros(gpus), 0, []
    for submit_s, run_s, needed in jobs(read_trace(samples / f"jobs/itp_cluster{cluster}.csv.gz")):
        free_at_s.sort()
        start_s = max(start_s, submit_s, free_at_s[needed - 1])
        free_at_s[:needed] = start_s + run_s
        waits_s.append(start_s - submit_s)
    assert round(np.mean(waits_s), 1) == wait_s


def test_a_real_helios_pool(samples):
    trace = read_trace(samples / "jobs/helios_venus_2vc_sept_fleetsim.csv", pools=["vcvlY"])
    assert (len(trace), np.isnan(trace.limit_s).all()) == (415, True)
    assert 20 < trace.submit_s[-1] / 86_400 < 26
