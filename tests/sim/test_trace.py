import numpy as np
import pytest

from slurm_power.errors import SlurmPowerError
from slurm_power.sim.power.trace import LoadTrace, read_load_trace
from tests.planning.recordings import run


def read(tmp_path, text):
    (tmp_path / "t.csv").write_text(text)
    return read_load_trace(tmp_path / "t.csv").power


@pytest.mark.parametrize(
    "text",
    [
        "time,watts\n0,1000\n4,500\n10,700",
        "t_ms,watts\n10000,700\n0,1000\n2000,\n3000,NaN\n4000,500",
        "Timestamp;Power (kW)\n1746394800000;1,0\n1746394804000;0,5\n1746394810000;700 W",
        "timestamp,total\n2025-05-04 14:40:00-07:00,8\n2025-05-04T21:40:04Z,4\n2025/05/04 21:40:10,5",
        "node,t_s,watts\na,0,600\nb,-3,400\na,4,100\na,10,1\nb,25,400",
        "t_s,watts\n0,1500\n0.5,500\n1,1000\n4,500\n10,0",
    ],
)
def test_a_trace_becomes_one_share_of_its_peak_for_each_second(tmp_path, text):
    assert read(tmp_path, text) == pytest.approx([1] * 4 + [0.5] * 6)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("when,watts\n0,1", ":1: no column is headed time"),
        ("time,watts\n0,1\n5,1", "the trace covers 5 s; give 10 to"),
        ("time,watts\n0,1\n9000000,1", "the trace covers 9,000,000 s.*as in t_ms"),
        ("node,time,watts\na,0,1\na,20,1\nb,30,1\nb,50,1", 'series "b" and "a" share 0 s'),
        ("time,watts\n0,1\n20,-4", "1 samples are zero or less"),
        ("time,watts\n0,1\n20,high", 'line 3: watts "high"'),
        ("time,watts\n0,1\n0,2\n20,1", "times with two different readings"),
        ("time,watts\n01/02/2025 10:00,1", ':2: "01/02/2025 10:00" could have the day or the month first'),
        ("time,power (A)\n0,1", '"A" in "power .A." is not a unit of real power'),
        ("time,watts\n0,0\n20,0", "the power is 0 throughout"),
        ("time,watts\n0,\n20,", "has no readings of power under watts"),
    ],
)
def test_a_bad_trace_gets_its_line_and_the_next_step(tmp_path, text, message):
    with pytest.raises(SlurmPowerError, match=message):
        read(tmp_path, text)


def test_a_job_goes_round_the_trace_and_idles_where_it_falls_to_the_idle_level():
    load = LoadTrace(np.array([1, 0.7, 0.3])).load(np.random.default_rng(1), 6, 0.4)
    assert sorted(load) == pytest.approx([0, 0, 0.5, 0.5, 1, 1])


@pytest.mark.parametrize(
    ("name", "seconds", "lowest"),
    [
        ("mlperf_gpt3_64node_h100_ac", 3409, 303 / 459),
        ("mlperf_llama2_lora_8node_h100_ac", 317, 0.41),
        ("mlperf_llama2_lora_1node_b200", 657, 0.32),
        ("emerald_srp_total_power_1min", 399 * 60, 46.6 / 94.7),
    ],
)
def test_real_traces_keep_their_length_and_their_dips(samples, name, seconds, lowest):
    power = read_load_trace(samples / f"power/timeseries/{name}.csv").power
    assert len(power) == pytest.approx(seconds, abs=6)
    assert power.min() == pytest.approx(lowest, abs=0.06)


@pytest.mark.parametrize(
    "text",
    [
        "time,power_mw\n0,4\n4,2\n10,3",
        "time,power\n0,4 kVA\n4,2000 VA\n10,3 kVA",
        "time,n1,n2\n0,600,400\n4,100,400\n10,1,1",
        "time,L1 (kVA),L2 (kVA),L3 (kVA),Total (kVA)\n0,1,1,2,4\n4,1,1,0,2\n10,1,1,1,3",
        "t,gpu,watts\n0,0,600\n0,1,400\n4,0,100\n4,1,400\n10,0,1\n10,1,1",
    ],
)
def test_columns_and_parts_are_added_up(tmp_path, text):
    assert read(tmp_path, text) == pytest.approx([1] * 4 + [0.5] * 6)


def test_the_command_takes_a_wide_trace_and_a_built_in_curve(tmp_path, capsys):
    (tmp_path / "t.csv").write_text("time,n1,n2\n0,600,400\n30,100,400\n60,600,400\n")
    options = "--trace", tmp_path / "t.csv", "--curve", "v100_bert", "--duration", "1m", "--json"
    status, summary, errors = run(capsys, "simulate", "power", *options)
    assert (status, summary["duration_s"]) == (0, 60), errors
