import csv

import numpy as np
import pytest

from slurm_power.curves.curve import Curve
from slurm_power.curves.measured import MEASURED, ZEUS
from slurm_power.curves.mix import load_mix
from slurm_power.curves.sheet import read_curve, read_curves
from slurm_power.errors import SlurmPowerError

BUMPY = Curve("bumpy", (100, 200, 300, 400), (0.2, 0.7, 0.75, 1), (100, 200, 300, 380))


def test_a_curve_is_straight_between_its_points_and_flat_above_them():
    assert BUMPY.throughput([50, 150, 400, 900]) == pytest.approx([0.1, 0.45, 1, 1])
    assert BUMPY.draw_w(350) == 340


def test_scaling_keeps_the_shape():
    assert BUMPY.scaled_to(800).throughput(400) == pytest.approx(0.7)
    assert BUMPY.scaled_to(800).draw_w(800) == 760


def test_the_frontier_leaves_out_a_point_that_a_mix_of_others_beats():
    draws_w, throughputs = BUMPY.frontier(150)
    assert (list(draws_w), list(throughputs)) == ([150, 200, 380], pytest.approx([0.45, 0.7, 1]))


@pytest.mark.parametrize("curve", MEASURED, ids=lambda curve: curve.name)
def test_no_cap_beats_the_frontier(curve):
    caps_w = np.linspace(120, 400, 57)
    assert (np.interp(curve.draw_w(caps_w), *curve.frontier(120)) >= curve.throughput(caps_w) - 1e-9).all()


def test_the_measured_curves_match_their_source(samples):
    with (samples / "power/throughput/emerald_dvfs_sweep.csv").open() as file:
        rows = {(row["Workload"], float(row["GPU power cap"])): row for row in csv.DictReader(file)}
    for curve in MEASURED:
        source = [rows[curve.name, cap_w] for cap_w in curve.caps_w]
        assert curve.throughputs == pytest.approx([float(row["normalized throughput"]) for row in source], abs=6e-4)
        assert curve.draws_w == pytest.approx([float(row["power per GPU"]) for row in source], abs=0.5)


@pytest.mark.parametrize(
    ("text", "draws_w"),
    [
        ("cap_w,throughput\n700,2000\n400,1500\n", (400, 700)),
        ("cap,throughput,draw\nW,-,kW\n700,2000,0.65\n400,1500,0.39\n", (390, 650)),
        ("Sweep\r\nPower limit (kW);Throughput;Draw\r\n0,4;7,5;390 W\r\n0,7;10;650 W\r\n", (390, 650)),
    ],
)
def test_a_sites_curve_is_sorted_and_made_relative(tmp_path, text, draws_w):
    (tmp_path / "llama.csv").write_text(text)
    assert read_curve(tmp_path / "llama.csv") == Curve("llama", (400, 700), (0.75, 1), draws_w)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("400,1", ":1: give 2 to 200 caps, not 1"),
        ("400,1\n400,2", ":3: the cap of 400 W is given twice"),
        ("400,0\n700,1", ':2: "0" is out of range; give a number above zero'),
        ("400,fast\n700,1", ':2: "fast" is not a number'),
        ("60%,1\n100%,2", ':2: "cap_w" is in "%"'),
        ("400,27\n700,9", "give a rate, not a time"),
        ("400,900\n700,1.2k", ':3: "1.2k" is in another unit'),
        ("400,1e-320\n700,1", ':2: "1e-320" is out of range'),
    ],
)
def test_a_bad_curve_gets_its_line_and_the_next_step(tmp_path, rows, message):
    (tmp_path / "c.csv").write_text(f"cap_w,throughput\n{rows}\n")
    with pytest.raises(SlurmPowerError, match=message):
        read_curve(tmp_path / "c.csv")


EMERALD = """Workload,GPU power cap,throughput,total GPU power,normalized throughput,power per GPU
tune,200,6,1520,0.75,190
tune,400,8,2800,1,350
pretrain,200,1,1584,0.5,198
pretrain,300,1.8,2360,0.9,295
pretrain,400,2,3120,1,390
"""
ZEUS_LAYOUT = """dataset,network,batch_size,optimizer,power_limit,time_per_epoch,average_power
pets,tiny,32,adam,100,20,95
pets,tiny,64,adam,100,16,97
pets,tiny,32,adam,200,10,180
pets,tiny,64,adam,200,4,190
"""
TUNE = Curve("tune", (200, 400), (0.75, 1), (190, 350))


@pytest.fixture
def saved(tmp_path):
    def saved(text, name="sweep.csv"):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return saved


@pytest.mark.parametrize(
    "text", [EMERALD, EMERALD.replace("tune,400", ",400"), EMERALD.replace("tune,400", "Tune,400")]
)
def test_a_sweep_has_a_curve_for_each_workload(saved, text):
    assert [curve.name for curve in read_curves(saved(text))] == ["tune", "pretrain"]
    assert read_curves(saved(text), "TU*") == [TUNE]


def test_a_time_becomes_a_rate(saved):
    assert read_curves(saved(ZEUS_LAYOUT), "*/64/*") == [Curve("pets/tiny/64/adam", (100, 200), (0.25, 1), (97, 190))]
    assert read_curve(saved("cap,step time\n100,2 s\n200,500 ms\n")).throughputs == (0.25, 1)


def test_a_batch_size_names_one_workload_however_it_is_written(saved):
    text = ZEUS_LAYOUT.replace(",64,", ',"1,024",', 1).replace(",64,", ",1024.0,")
    assert read_curves(saved(text))[1].name == "pets/tiny/1024/adam"


def test_a_column_that_names_each_run_does_not_split_the_curve(saved):
    assert read_curve(saved("name,cap_w,throughput\nlow,100,1\nhigh,200,2\n")).caps_w == (100, 200)


def test_noise_may_tilt_a_flat_curve(saved):
    assert read_curve(saved("cap_w,throughput\n400,100\n700,99\n")).throughputs == (1, 0.99)


def test_only_a_chosen_workload_must_be_sound(saved):
    path = saved(EMERALD + "lonely,200,1,1,1,190\n")
    assert read_curves(path, "tune") == [TUNE]
    with pytest.raises(SlurmPowerError, match=':7: "lonely": give 2 to 200 caps, not 1'):
        read_curves(path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (EMERALD, r"it holds 2 workloads \(tune, pretrain\)"),
        ("cap_w,pace\n1,2\n", "no column is headed throughput or time_per_epoch"),
        ("cap_w,throughput,draw\n400,1,3100\n700,2,5400\n", ":2: a draw of 3100 W .* give that of one GPU"),
        ("cap_w,time_per_epoch\n400,10\n700,20\n", "the time rises from 10 to 20"),
    ],
)
def test_a_file_that_is_not_one_curve_is_refused(saved, text, message):
    with pytest.raises(SlurmPowerError, match=message):
        read_curve(saved(text))


def test_the_published_sweeps_are_read_whole(samples):
    found = {path.stem.split("_")[-1]: read_curves(path) for path in (samples / "power/throughput").glob("*.csv")}
    assert {key: len(curves) for key, curves in found.items()} == {
        "sweep": 8,
        "a40": 53,
        "p100": 45,
        "rtx6000": 52,
        "v100": 68,
    }
    workloads = {"resnet50": "imagenet/resnet50/256/adadelta", "bert": "squad/bert_base_uncased/32/adamw"}
    for curve in ZEUS:
        gpu, workload = curve.name.split("_")
        source = next(other for other in found[gpu] if other.name == workloads[workload])
        assert curve.caps_w == source.caps_w
        assert curve.throughputs == pytest.approx(source.throughputs, abs=6e-4)
        assert curve.draws_w == pytest.approx(source.draws_w, abs=0.5)


def test_a_mix_weighs_its_workloads_and_never_leaves_their_common_range(saved):
    short = saved("cap_w,throughput\n100,1\n300,2\n", "a:b=5%.csv")
    mix, notes = load_mix([f"{saved(EMERALD)}:pretrain=75%", str(short)])
    assert (mix.lowest_w, mix.highest_w, mix.shares) == (200, 300, (0.75, 0.25))
    assert mix.throughput(200) == pytest.approx(0.75 * 0.5 / 0.9 + 0.25 * 0.75)
    assert notes == ["only 200 to 300 W is within every curve, so no other cap is tried"]
    for cap_w in (199, 301):
        with pytest.raises(ValueError, match="cover only 200 to 300 W"):
            mix.throughput(cap_w)


def test_a_built_in_curve_comes_with_its_credit():
    assert "Emerald AI" in load_mix(["pt_mpt_7b_fast"])[1][0]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["v100_bert=60%", "a40_bert=60%"], "add up to 120%; make them"),
        (["v100_bert=100%", "a40_bert"], "leave some for the curves that have none"),
        (["v100_bert=0%"], "has no share"),
        (["v100_bert=0.6"], "write a share like =60%"),
        (["nosuch.csv"], "neither a file nor a built-in curve"),
        (["{}:nosuch"], 'no workload is named "nosuch"; it has tune, pretrain'),
        (["{}:tune", "{}.high"], "no whole cap is within every curve"),
    ],
)
def test_a_bad_mix_is_refused(saved, names, message):
    saved("cap_w,throughput\n500,1\n700,2\n", "sweep.csv.high")
    with pytest.raises(SlurmPowerError, match=message):
        load_mix([name.format(saved(EMERALD)) for name in names])
