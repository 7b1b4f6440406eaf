import functools
from dataclasses import replace

import numpy as np
import pytest

from slurm_power.config.load import parse_config
from slurm_power.errors import SlurmPowerError
from slurm_power.inputs.series.read import SeriesOptions, read_recording
from slurm_power.inputs.series.series import Recording, Series
from slurm_power.planning.calibration.calibrate import calibrate
from slurm_power.planning.calibration.minutes import held_out
from slurm_power.planning.calibration.panel import CalibrationRequest, NodeDescription
from tests.planning.recordings import START, load_w, meter_of, nodes_of, run, saved

TRUE_W = load_w()
NODES, METER = nodes_of(TRUE_W), meter_of(4 * TRUE_W)
P70 = functools.partial(np.percentile, q=70)


def tree(overhead=2620, budget=30_600, more=""):
    """At 600 W a GPU, the overhead is what the biased samples show."""
    return (
        f'[[hardware]]\nnodes = "n[1-4]"\ngpus = 8\ngpu_max = 700\noverhead = {overhead}\n'
        f'[[device]]\nname = "rpp1"\nbudget = {budget}\nnodes = "n[1-4]"\n{more}'
    )


def report(nodes=NODES, meter=METER, config=None, **terms):
    terms.setdefault("devices", ("rpp1",) if config else ())
    terms.setdefault("overhead_from", "supplies")
    return calibrate(nodes, meter, CalibrationRequest(config=config and parse_config(config), **terms))


def without(recording, name, first_s, end_s):
    def cut(series):
        kept = (series.times_s < START + first_s) | (series.times_s >= START + end_s)
        return replace(series, times_s=series.times_s[kept], watts=series.watts[kept])

    return replace(recording, series=[cut(s) if s.name == name else s for s in recording.series])


@pytest.mark.parametrize(("period_s", "offset_s"), [(1, 0), (3, 17), (15, -140), (60, 40), (3, -7 * 3600 + 5)])
def test_a_bias_and_an_offset_are_recovered_at_any_rate(period_s, offset_s):
    found = report(meter=meter_of(4 * TRUE_W, period_s, offset_s))
    assert found["offset_s"] == pytest.approx(offset_s, abs=3)
    assert found["statistics"][0]["bias"] == pytest.approx(0.06, abs=0.004)
    assert 1 / 1.06 <= found["proposal"]["correction"] <= 1 / 1.06 + 0.02
    assert any("time zone is probably wrong" in note for note in found["notes"]) == (offset_s < -3600)


def test_a_meter_that_reads_twice_a_minute_is_set_against_the_same_seconds():
    true_w = load_w(low=0.5)
    found = report(nodes_of(true_w, periods_s=(1,)), meter_of(true_w[15:], 30, 15, noise=0), offset_s=0)
    assert (found["best"]["bias"], found["best"]["held_out_error"]) == pytest.approx((0.06, 0), abs=1e-3)


def test_the_percentile_that_the_meter_follows_wins():
    true_w = TRUE_W * np.random.default_rng(3).normal(1, 0.03, len(TRUE_W))
    found = report(nodes_of(true_w, periods_s=(1,)), meter_of(true_w, 60, noise=0, statistic=P70))
    assert (found["best"]["statistic"], found["best"]["bias"]) == ("P70", pytest.approx(0.06, abs=1e-4))


def test_a_slow_meter_that_does_not_average_is_set_against_instants():
    found = report(nodes_of(TRUE_W, periods_s=(1,)), meter_of(TRUE_W, 61, statistic=lambda rows, axis: rows[:, 30]))
    assert found["best"]["statistic"] == "instant"
    assert 1 / 1.06 <= found["proposal"]["correction"] <= 1 / 1.06 + 0.015


def test_held_out_minutes_choose_nothing_and_widen_the_margin():
    (series,) = meter_of(4 * TRUE_W, 60, noise=0).series
    moved = replace(series, watts=series.watts * np.where(held_out(60), 1.02, 1))
    plain, found = (report(meter=Recording("m", [s], []), offset_s=0) for s in (series, moved))
    assert [found["best"][key] for key in ("statistic", "scale")] == [plain["best"][k] for k in ("statistic", "scale")]
    assert found["best"]["held_out_bias"] == pytest.approx(-0.02, abs=0.003)
    assert found["proposal"]["correction"] == pytest.approx(plain["proposal"]["correction"] * 1.02, abs=0.002)


def test_other_load_is_told_from_bias_and_counts_once():
    true_w = load_w(low=0.5)
    nodes, meter = nodes_of(true_w), meter_of(4 * true_w + 2000)
    undeclared, declared = (report(nodes, meter, tree(more=more), cap_w=600) for more in ("", "other_load = 2000"))
    assert declared["best"]["other_load_w"] == pytest.approx(2000, abs=300)
    assert declared["proposal"]["correction"] == pytest.approx(1 / 1.06, abs=0.02)
    (device,) = parse_config(undeclared["proposal"]["config"]).device
    assert (device.other_load, device.correction) == pytest.approx((2000, 1 / 1.06), rel=0.1)
    assert undeclared["proposal"]["cap_w"] == pytest.approx(declared["proposal"]["cap_w"], abs=10)


@pytest.mark.parametrize("gpu_w", [450, 520, 550, 580, 600])
def test_by_default_a_true_overhead_is_not_corrected_again_however_far_the_gpus_stay_below_their_cap(gpu_w):
    true_w = TRUE_W * (8 * gpu_w + 2200) / 7000
    request = CalibrationRequest(config=parse_config(tree(2200, 28_870)), devices=("rpp1",), cap_w=600)
    proposal = calibrate(nodes_of(true_w), meter_of(4 * true_w), request)["proposal"]
    assert proposal["correction"] >= 1
    assert 4 * (8 * proposal["cap_w"] + 2200) <= 0.97 * 28_870


@pytest.mark.parametrize("drift", [-0.01, 0.0005, 0.003])
def test_a_clock_that_drifts_earns_no_more_than_the_true_bias(drift):
    (series,) = METER.series
    drifting = replace(series, times_s=START + (series.times_s - START) * (1 + drift))
    found = report(meter=Recording("m", [drifting], []), config=tree(), cap_w=600)
    assert found["refusal"] or found["proposal"]["correction"] >= 1 / 1.06


def test_minutes_with_a_node_missing_are_left_out():
    found = report(without(NODES, "n2", 600, 1200), without(METER, "", 2400, 2700))
    assert found["minutes"] in range(43, 46)
    assert found["statistics"][0]["bias"] == pytest.approx(0.06, abs=0.003)
    assert any("n2 dropped out" in note for note in found["notes"])


SQUARE_W = np.where(np.arange(3600) % 200 < 100, 7000.0, 5000.0)
WANDERING_W = 4 * TRUE_W * (1 + 0.15 * (np.arange(3600) // 400 % 3 == 2))


@pytest.mark.parametrize(
    ("code", "words", "nodes", "meter", "terms"),
    [
        ("too_short", "covers 10.0 min", nodes_of(TRUE_W[:600]), METER, {}),
        ("too_short", "only 20 minutes in common", NODES, meter_of(4 * TRUE_W, offset_s=2400), {"offset_s": 0}),
        ("no_overlap", "export the same period", NODES, meter_of(4 * TRUE_W, offset_s=9e5), {}),
        ("no_overlap", "--timezone", NODES, meter_of(4 * load_w(seed=9), offset_s=9000), {}),
        ("gaps", "n3 dropped out", without(NODES, "n3", 300, 3600), METER, {}),
        ("flat_load", "varies by only", nodes_of(np.full(3600, 7e3)), meter_of(np.full(3600, 28e3)), {}),
        ("flat_meter", "frozen", NODES, meter_of(np.full(3600, 28e3), noise=0), {}),
        ("offset_unknown", "give --offset", nodes_of(SQUARE_W), meter_of(4 * SQUARE_W), {}),
        ("poor_fit", "at any clock offset", NODES, meter_of(4 * load_w(seed=9)), {}),
        ("poor_fit", "at that offset", NODES, METER, {"offset_s": 500}),
        ("poor_fit", "on held-out minutes", NODES, meter_of(WANDERING_W), {"offset_s": 0}),
        ("implausible", "check the units", NODES, meter_of(4 * TRUE_W / 1000), {}),
        ("light_load", "record under full load", NODES, METER, {"config": tree(overhead=9000), "cap_w": 600}),
    ],
)
def test_nothing_is_proposed_that_the_data_cannot_support(code, words, nodes, meter, terms):
    found = report(nodes, meter, **terms)
    assert (found["refusal"]["code"], found["proposal"]) == (code, None)
    assert words in found["refusal"]["message"]


def test_the_proposed_cap_keeps_the_true_draw_within_the_trigger():
    proposal = report(config=tree(), cap_w=600)["proposal"]
    true_w = 4 * (8 * proposal["cap_w"] + 2620) / 1.06
    assert (proposal["cap_before_w"], proposal["bound_by"]) == (600, "rpp1")
    assert 0.955 * 30_600 < true_w <= 0.97 * 30_600
    lines = parse_config(proposal["config"])
    assert (lines.device[0].correction, lines.caps.max) == (proposal["correction"], proposal["cap_w"])


def test_a_bias_that_the_overhead_never_had_earns_nothing():
    """It was measured with a true meter."""
    proposal = report(config=tree(overhead=2200, budget=28_870), cap_w=600)["proposal"]
    assert proposal["correction"] == pytest.approx(1, abs=0.01)
    assert proposal["cap_w"] <= 605


def test_frequent_dips_do_not_hide_that_the_overhead_never_had_the_bias():
    true_w = TRUE_W * np.where(np.arange(3600) % 5, 1, 0.7)
    found = report(nodes_of(true_w, periods_s=(1,) * 4), meter_of(4 * true_w), tree(2200, 28_870), cap_w=600)
    assert found["proposal"]["cap_w"] <= 605


def test_nodes_that_read_low_get_a_lower_cap_and_a_warning():
    found = report(nodes_of(TRUE_W, bias=-0.05), config=tree(overhead=1850, budget=27_430), cap_w=600)
    assert found["proposal"]["cap_w"] < 565
    assert any("Safe caps ignore corrections" in note for note in found["notes"])


def test_a_parent_binds_and_a_neighbour_keeps_the_cap_from_the_cluster():
    more = (
        'parent = "msb"\n[[device]]\nname = "msb"\nbudget = 38800\n'
        '[[device]]\nname = "b"\nparent = "msb"\nbudget = 7000\nnodes = "x"\n'
        '[[hardware]]\nnodes = "x"\ngpus = 8\ngpu_max = 700\noverhead = 2620\n'
    )
    proposal = report(config=tree(more=more), cap_w=600)["proposal"]
    assert (proposal["bound_by"], proposal["cap_w"]) == ("msb", 613)
    assert parse_config(proposal["config"]).caps.max is None


def test_uneven_sharing_between_two_feeds_is_not_taken_for_a_bias():
    config = tree(more='feed = "A"\n[[device]]\nname = "b"\nfeed = "B"\nbudget = 40000\nnodes = "n[1-4]"\n')
    (whole,) = METER.series
    sides = [replace(whole, name=name, watts=whole.watts * share) for name, share in (("rpp1", 0.45), ("b", 0.55))]
    meters = Recording("m", sides, [])
    assert report(meter=meters, config=config, cap_w=600)["refusal"]["code"] == "one_feed"
    proposal = report(meter=meters, config=config, cap_w=600, devices=("rpp1", "b"))["proposal"]
    assert 0.955 * 30_600 < 4 * (8 * proposal["cap_w"] + 2620) / 1.06 <= 0.97 * 30_600
    assert [device.correction for device in parse_config(proposal["config"]).device] == [proposal["correction"]] * 2
    assert calibrate(NODES, meters, CalibrationRequest(meter="rpp1,b"))["best"]["bias"] == pytest.approx(
        0.06, abs=0.003
    )


def test_a_meter_or_a_node_is_never_counted_twice():
    config = tree(more='parent = "msb"\n[[device]]\nname = "msb"\nbudget = 40000\n')
    with pytest.raises(SlurmPowerError, match="rpp1 is below msb"):
        report(config=config, devices=("msb", "rpp1"))
    again = replace(NODES, series=[*NODES.series, replace(NODES.series[0], name="n1.example.org")])
    with pytest.raises(SlurmPowerError, match="one node or device under several names"):
        report(again, config=config)


@pytest.mark.parametrize(("cap_w", "busy_w"), [(600, 5600), (400, 5820)])
def test_an_error_of_so_many_watts_is_not_stretched_to_a_higher_load(cap_w, busy_w):
    true_w = TRUE_W * (busy_w - 400) / 7000
    proposal = report(nodes_of(true_w + 400, 0), meter_of(4 * true_w), tree(), cap_w=cap_w)["proposal"]
    assert 0.955 * 30_600 < 4 * (8 * proposal["cap_w"] + 2620 - 400) <= 0.973 * 30_600


def test_a_recording_at_a_low_cap_is_a_light_load():
    true_w = TRUE_W * (8 * 200 + 2620) / 7420
    assert report(nodes_of(true_w), meter_of(4 * true_w), tree(), cap_w=200)["refusal"]["code"] == "light_load"


def test_other_load_that_was_not_there_is_not_taken_for_a_bias():
    true_w = load_w(low=0.5)
    found = report(nodes_of(true_w), meter_of(4 * true_w + 1000), tree(more="other_load = 4000"), other_w=4000)
    assert found["best"]["other_load_w"] == pytest.approx(1000, abs=300)
    assert found["proposal"]["correction"] >= 1 / 1.06
    assert any("less than --other-load" in note for note in found["notes"])


def test_with_no_config_a_budget_holds_for_a_hungrier_job_and_other_load():
    """The GPUs drew about 500 W of their 700 W."""
    true_w = load_w(low=0.5) * 6000 / 7420
    found = report(nodes_of(true_w), meter_of(4 * true_w + 3000), gpus=NodeDescription(8, 700, 31_000, 2000), cap_w=700)
    assert 0.94 * 31_000 < 4 * (8 * found["proposal"]["cap_w"] + 2000) / 1.06 + 3000 <= 0.97 * 31_000
    assert parse_config(found["proposal"]["config"]).device[0].other_load == pytest.approx(3000, abs=300)


def test_with_no_config_the_cap_rises_by_the_bias_up_to_the_maximum():
    caps_w = [report(gpus=NodeDescription(8, max_w), cap_w=600)["proposal"]["cap_w"] for max_w in (700, 620)]
    assert (caps_w[0] in range(645, 656), caps_w[1]) == (True, 620)


def test_a_meters_phases_add_up_and_several_meters_need_a_choice():
    (whole,) = METER.series
    phases = Recording("m", [replace(whole, part=f"L{n}", watts=whole.watts / 3) for n in (1, 2, 3)], [])
    assert report(meter=phases)["statistics"][0]["bias"] == pytest.approx(0.06, abs=0.003)
    two = Recording("m", [replace(whole, name="rpp0", watts=whole.watts / 2), replace(whole, name="RPP1")], [])
    assert report(meter=two, config=tree())["refusal"] is None
    with pytest.raises(SlurmPowerError, match="choose with --meter"):
        report(meter=two)


def test_the_command_prints_lines_that_config_check_accepts(tmp_path, capsys):
    files = saved(tmp_path / "n.csv", NODES), saved(tmp_path / "m.csv", meter_of(4 * TRUE_W, offset_s=-20))
    (tmp_path / "site.toml").write_text(tree())
    status, out, _ = run(capsys, "calibrate", *files, "--config", tmp_path / "site.toml")
    assert (status, "s behind" in out, "against 600 W uncorrected" in out) == (0, True, True)
    for options in ((), ("--config", tmp_path / "site.toml"), ("--cap", 600, "--gpus-per-node", 8, "--gpu-max", 700)):
        (tmp_path / "lines.toml").write_text(run(capsys, "calibrate", *files, "--toml", *options)[1])
        assert run(capsys, "config", "check", tmp_path / "lines.toml")[0] == 0
    status, data, err = run(capsys, "calibrate", *files, "--offset", "-3h", "--json")
    assert (status, data["refusal"]["code"], "nothing is proposed" in err) == (1, "no_overlap", True)
    described = ("--cap", 600, "--gpus-per-node", 8, "--gpu-max", 700, "--budget", "30kW")
    assert "--budget needs --host-power" in run(capsys, "calibrate", *files, *described)[2]
    assert "give it a unit" in run(capsys, "calibrate", *files, "--offset", "30")[2]
    assert "has no samples of n9" in run(capsys, "calibrate", *files, "-x", "n9")[2]


@pytest.fixture(scope="module")
def mlperf(samples):
    """Real samples of 64 nodes, and their sum in each second."""
    nodes = read_recording(samples / "power/timeseries/mlperf_gpt3_64node_h100_ac.csv", SeriesOptions())
    seconds = np.arange(3360) + 0.5
    return nodes, sum(np.interp(seconds, series.times_s, series.watts) for series in nodes.series)


@pytest.mark.parametrize(("bias", "period_s", "offset_s"), [(0.06, 3, 17), (-0.04, 1, -95), (0.1, 60, 0)])
def test_a_bias_planted_on_real_training_is_recovered(mlperf, bias, period_s, offset_s):
    nodes, total_w = mlperf
    (meter,) = meter_of(total_w / (1 + bias), period_s, offset_s, noise=0.002).series
    found = report(nodes, Recording("m", [Series("", "", meter.times_s - START, meter.watts)], []))
    assert found["offset_s"] == pytest.approx(offset_s, abs=2)
    assert found["best"]["bias"] == pytest.approx(bias, abs=0.003)


def test_five_real_minutes_are_too_few(samples):
    nodes = read_recording(samples / "power/timeseries/mlperf_llama2_lora_8node_h100_ac.csv", SeriesOptions())
    assert report(nodes)["refusal"]["code"] == "too_short"
