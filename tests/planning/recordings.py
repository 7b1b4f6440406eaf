"""Power series with a known truth."""

import json

import numpy as np

from slurm_power.cli.main import main
from slurm_power.inputs.series.series import Recording, Series

START = 1_772_352_000  # 2026-03-01T08:00:00Z


def load_w(seconds=3600, seed=1, low=0.9):
    """One node's true draw in each second: jobs of a few minutes, with short dips."""
    rng = np.random.default_rng(seed)
    levels = np.repeat(rng.uniform(low, 1, seconds // 20), rng.integers(20, 300, seconds // 20))[:seconds]
    return 7000 * levels * np.where(np.repeat(rng.random(seconds // 4), 4) < 0.1, 0.8, 1)


def nodes_of(true_w, bias=0.06, periods_s=(1, 2, 2, 5)):
    seconds = np.arange(len(true_w))
    series = [
        Series(f"n{n}", "", START + seconds[::period] + 0.5, (true_w[::period] * (1 + bias)).astype(np.float32))
        for n, period in enumerate(periods_s, 1)
    ]
    return Recording("nodes.csv", series, [])


def meter_of(true_w, period_s=3, offset_s=0, noise=0.003, statistic=np.mean):
    """It stamps the middle of each interval."""
    watts = statistic(true_w[: len(true_w) // period_s * period_s].reshape(-1, period_s), axis=1)
    watts = watts * np.random.default_rng(2).normal(1, noise, len(watts))
    times_s = START + offset_s + (np.arange(len(watts)) + 0.5) * period_s
    return Recording("meter.csv", [Series("", "", times_s, watts.astype(np.float32))], [])


def saved(path, recording):
    rows = (f"{s.name or 'm'},{t},{w:.1f}\n" for s in recording.series for t, w in zip(s.times_s, s.watts, strict=True))
    path.write_text("node,time,watts\n" + "".join(rows))
    return path


def run(capsys, *arguments):
    """The status, the output (parsed after --json) and the errors."""
    try:
        main(list(map(str, arguments)))
    except SystemExit as end:
        out, err = capsys.readouterr()
        return end.code, json.loads(out) if "--json" in arguments and out else out, err
