"""What `profile` makes of what it sees. tests/cluster/test_profile.py runs it on real Slurm."""

import click
import pytest

from slurm_power.cli.profile import check_arguments, parse_caps
from slurm_power.config.load import parse_config
from slurm_power.curves.sheet import read_curve
from slurm_power.errors import SlurmPowerError
from slurm_power.job import api
from slurm_power.job.folder import prepare_folder, read_steps
from slurm_power.planning.profiling.curve import MeasuredCurve, choose_caps_w
from slurm_power.planning.profiling.sweep import RunStore
from slurm_power.planning.profiling.trial import StepSample, Trial, TrialResult

START = 1000.0


def report(seconds, energy_j, *, other=None, has_ended=False, mode="enforce", **attempt):
    """Of two GPUs capped at 400 W. `other` is a limit's watts, source and seconds."""
    limits = [(400, "flag", seconds), *([other] if other else [])]
    attempt = {"attempt": 0, "cap_w": 400, "nodes": ["n1"], "gpus": 2, "cause": None} | attempt
    return {
        "mode": mode,
        "energy_j": energy_j,
        "energy_is_estimate": False,
        "limits": [dict(zip(("watts", "source", "seconds"), limit, strict=True)) for limit in limits],
        "attempts": [attempt | {"started_at": START, "seconds": seconds, "has_ended": has_ended, "energy_j": energy_j}],
    }


def watched(state="COMPLETED", dimmed=(0, 0), source="dimmer", *, has_steps=True):
    """Idle for 20 s, then 1 step/s for 10 s, then 2 steps/s at 390 W, with a save that takes 10 s."""
    trial = Trial(cap_w=400, number=1, job_id=7, state=state)
    for second in range(5, 135, 5):
        dimmed_s = max(0, min(second, dimmed[1]) - dimmed[0])
        energy_j = 2 * (70 * min(second, 20) + 390 * max(0, second - 20))
        other = (300, source, dimmed_s) if dimmed_s else None
        trial.add_report(report(second, energy_j, other=other, has_ended=second == 130))
        if has_steps and second > 20 and not 80 < second < 90:
            blocked_s = 10 * (second >= 90)
            steps = 1 + min(second - 20, 10) + 2 * max(0, second - 30 - blocked_s)
            trial.add_step(START + 20, StepSample(START + second, steps, blocked_s))
    return trial


def test_start_up_warm_up_and_saves_are_left_out():
    result = watched().judge(None)
    assert (result.steps_per_s, result.draw_w, result.is_draw_steady) == (2, pytest.approx(390), True)
    assert watched().judge(0).steps_per_s == pytest.approx(190 / 100)


def test_a_plain_command_is_timed_whole():
    result = watched(has_steps=False).judge(None)
    assert (result.steps_per_s, result.run_s) == (None, 130)
    assert result.draw_w == pytest.approx((70 * 20 + 390 * 110) / 130)


@pytest.mark.parametrize(
    ("trial", "outcome"),
    [
        ({"state": "TIMEOUT"}, "ok"),
        ({"state": "TIMEOUT", "has_steps": False}, "failed"),
        ({"state": "FAILED"}, "failed"),
        ({"state": "CANCELLED"}, "cancelled"),
        ({"state": "", "has_steps": False}, "unrecorded"),
        ({"dimmed": (0, 15)}, "ok"),
        ({"dimmed": (0, 15), "has_steps": False}, "dimmed"),
        ({"dimmed": (60, 65)}, "dimmed"),
        ({"dimmed": (60, 65), "source": "shared"}, "cap_not_applied"),
    ],
    ids=str,
)
def test_only_a_whole_run_at_its_cap_counts(trial, outcome):
    assert watched(**trial).judge(None).outcome == outcome


@pytest.mark.parametrize(
    ("seen", "why"),
    [
        (report(9, 7000, mode="observe"), "the site's mode is observe"),
        (report(9, 7000, cap_w=450), "it got 450 W"),
        (report(9, 7000, attempt=1, cause="xid79"), "requeued (xid79)"),
        (report(10, 14_000, has_ended=True), "its GPUs drew 700 W each"),
        (None, "ask for GPUs"),
    ],
)
def test_a_failed_run_says_why(seen, why):
    trial = Trial(cap_w=400, number=1, job_id=7, state="COMPLETED")
    if seen:
        trial.add_report(seen)
    assert why in trial.judge(None).why


def test_a_long_run_keeps_few_samples_and_covers_itself_evenly():
    trial = Trial(cap_w=400, number=1, job_id=7)
    for second in range(1, 900):
        trial.add_step(START, StepSample(START + second, second + 1, 0))
    assert len(trial.steps) == 400
    start, end = trial.window(None)
    assert end.at - start.at == pytest.approx(0.8 * 899, abs=5)


def test_the_progress_reader_reads_what_the_api_writes(tmp_path):
    session = api.Session(tmp_path / prepare_folder(tmp_path)[api.FOLDER_VARIABLE])
    assert read_steps(tmp_path) == []
    for step in (51, 52, 53):
        session.step(step)
    session.note_save(9)
    assert read_steps(tmp_path) == []  # until a step ends the span that holds the save
    session.step(54)
    session.report()
    assert [found[2:] for found in read_steps(tmp_path)] == [(4, 9)]


def done(cap_w, **result):
    return Trial(cap_w=cap_w, number=1, job_id=1, result=TrialResult(outcome="ok", draw_w=cap_w - 5, **result))


def test_repeats_give_their_median_and_one_measure_serves_all():
    runs = [done(400, steps_per_s=rate, run_s=90) for rate in (2, 9, 3)]
    assert MeasuredCurve([*runs, done(700, steps_per_s=4)]).points[0].throughput == 3
    assert [point.throughput for point in MeasuredCurve([*runs, done(700, run_s=60)]).points] == [40, 60]


def test_a_run_that_resumed_from_a_checkpoint_is_noticed():
    profile = MeasuredCurve([done(700, run_s=600), done(400, run_s=5)])
    assert (profile.falls, "did it resume" in list(profile.notes())[-1]) == (True, True)


def test_a_flat_curve_with_noise_suits_plan_and_dimmerd(tmp_path):
    store = RunStore(tmp_path / "my job.csv")
    with store.opened(["job.sh"]):
        store.trials.extend([done(400, steps_per_s=1.234), done(600, steps_per_s=1.21)])
        assert store.save()
    assert read_curve(store.path).throughputs == pytest.approx((1, 1.21 / 1.234))
    curve = parse_config(MeasuredCurve(store.trials).config_lines("my job", 700)).dimmer.curve[0]
    assert (curve.name, curve.gpu_max, curve.draw_w) == ("my-job", 700, (395, 595))


def test_no_file_and_no_measurement_is_overwritten(tmp_path):
    def reopen(name, script):
        with (again := RunStore(tmp_path / name)).opened([script]):
            return again.trials

    (tmp_path / "mine.csv").write_text("precious")
    with pytest.raises(SlurmPowerError, match="exists already"):
        reopen("mine.csv", "a.sh")
    with (store := RunStore(tmp_path / "c.csv")).opened(["a.sh"]):
        store.trials.append(done(400, run_s=60))
        store.save()
        with pytest.raises(SlurmPowerError, match="another profile is writing"):
            reopen("c.csv", "a.sh")
    with pytest.raises(SlurmPowerError, match="has runs of another job"):
        reopen("c.csv", "b.sh")
    assert reopen("c.csv", "a.sh") == store.trials


def test_the_usual_caps_keep_within_the_sites_bounds():
    config = parse_config('[caps]\nmin = "300W"\nmax = "700W"')
    assert choose_caps_w(None, config) == (300, 400, 500, 600, 700)
    assert choose_caps_w(parse_caps("100%,0.4kW,400"), config) == (400, 700)
    with pytest.raises(SlurmPowerError, match="give --caps in watts"):
        choose_caps_w(None, parse_config('mode = "enforce"'))


def test_arguments_that_would_undo_a_profile_are_refused():
    check_arguments(["-N2", __file__, "--wait"])
    for arguments, why in (
        (["--gpu-power=1W", __file__], "--caps"),
        (["--wait"], "leave it out"),
        (["srun"], "--wrap"),
    ):
        with pytest.raises(click.UsageError, match=why):
            check_arguments(arguments)
