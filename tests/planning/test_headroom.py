import numpy as np
import pytest

from slurm_power.config.load import parse_config
from slurm_power.config.review import TreeReview
from slurm_power.errors import SlurmPowerError
from slurm_power.inputs.series.series import Recording, Series
from slurm_power.planning.headroom.from_series import draws_of
from slurm_power.planning.headroom.report import headroom_report
from tests.planning.recordings import START, run

DAY, NIGHT = np.repeat([5000, 2000], 10), np.repeat([2000, 5000], 10)


def device(name, budget, parent=None, nodes=None, more=""):
    keys = {"name": name, "parent": parent, "nodes": nodes}
    return f"[[device]]\nbudget = {budget}\n{more}\n" + "".join(f'{k} = "{v}"\n' for k, v in keys.items() if v)


def rack(number, parent, more=""):
    return device(f"r{number}", 9000, parent, f"n{number}", more)


def config_text(*devices):
    return '[[hardware]]\nnodes = "n[1-12]"\ngpus = 8\ngpu_max = 700\noverhead = 400\n' + "".join(devices)


def report(devices, watts, moves=5):
    """`watts` has, by name, a figure for each minute or one for all twenty."""
    config, series = parse_config(config_text(*devices)), []
    for name, figures in watts.items():
        figures = np.broadcast_to(figures, 20).astype(np.float32)
        series.append(Series(name, "", (START + 30 + 60.0 * np.arange(20))[figures > 0], figures[figures > 0]))
    found = headroom_report(config, draws_of(Recording("p.csv", series, []), config.tree, None, None), moves)
    return found | {room["device"]: room for room in found["devices"]}


def moved(found):
    return [(*move["racks"], *move["to_devices"]) for move in found["moves"]]


def test_the_fullest_device_binds_and_strands_the_rest():
    devices = device("msb", 30_000), device("a", 10_000, "msb", "n[1-2]"), device("b", 20_000, "msb", "n[3-4]")
    found = report(devices, {"a": np.repeat([8000, 6000, 4000], [1, 9, 10]), "b": 4000})
    assert [found["a"][key] for key in ("p70_w", "peak_w", "headroom_w", "stranded_w")] == [6000, 8000, 2000, 0]
    assert [found["msb"][key] for key in ("peak_w", "stranded_w", "binds")] == [12_000, 15_000, "a"]
    assert [found["b"][key] for key in ("stranded_w", "binds", "estimated_minutes")] == [10_000, "msb", 0]
    assert (found["site"]["binds"], found["site"]["growth"], found["site"]["stranded_w"]) == ("a", 0.25, 15_000)


def test_nodes_add_up_with_other_load_and_their_correction_and_unknown_is_no_headroom():
    known = device("a", 20_000, "msb", "n[1-2]", "other_load = 500\ncorrection = 0.9")
    found = report([device("msb", 40_000), known, device("b", 9000, "msb", "n3")], {"n1": DAY, "N2.example.org": NIGHT})
    assert (found["a"]["peak_w"], found["a"]["estimated_minutes"]) == (6800, 20)
    assert (found["b"]["headroom_w"], found["msb"]["headroom_w"]) == (None, None)
    assert "Too little is known of b,msb" in " ".join(found["notes"])


PHASES = "amps = 20\nvolts = 415\npower_factor = 1\n"


def test_a_phase_can_bind_before_the_watts_do():
    found = report([device("a", 14_000, None, "n[1-2]", PHASES + 'phases = { L2 = "n1" }')], {"n1": 3000, "n2": 3000})
    assert (found["a"]["binds"], found["a"]["load"]) == ("a L2", pytest.approx(4000 / 4792, abs=1e-3))


def test_two_feeds_each_count_all_the_load_and_the_site_counts_it_once():
    found = report([device(feed, 10_000, None, "n[1-2]", f'feed = "{feed}"') for feed in "AB"], {"A": 4000, "B": 4000})
    assert (found["A"]["peak_w"], found["A"]["binds"]) == (8000, "A without feed B")
    assert (found["site"]["budget_w"], found["site"]["peak_w"]) == (10_000, 8000)


def test_a_lost_feed_brings_what_that_side_carried():
    """As with supplies that keep one side as a spare."""
    sides = [device(feed, 14_000, None, "n[1-2]", f'{PHASES}feed = "{feed}"') for feed in "AB"]
    found = report(sides, {"A": 1000, "B": 8000})
    assert (found["A"]["peak_w"], found["B"]["peak_w"]) == (9000, 9000)
    found = report(sides, {"A": 4000, "B": 4000, "A L1": 2000, "B L1": 2500})
    assert (found["A"]["binds"], found["A"]["load"]) == ("A L1 without feed B", pytest.approx(4500 / 4792, abs=1e-3))


def three_panels(c="", c_w=10_000, c_parent=None):
    panels = device("a", 10_000), device("b", 10_000), device("c", c_w, c_parent, more=c)
    return [*panels, rack(1, "a"), rack(2, "a"), rack(3, "b"), rack(4, "c")]


LOADS = {"r1": DAY, "r2": DAY, "r3": DAY - 200, "r4": NIGHT}


def test_a_rack_goes_where_the_peaks_do_not_coincide():
    """By peaks alone, b has more room than c."""
    found = report(three_panels(), LOADS)
    assert moved(found)[0] == ("r1", "c")
    assert [found["moves"][0][key] for key in ("freed_w", "load_after", "target_load")] == [5000, 0.5, 0.7]
    assert found["moves"][0]["growth"] == pytest.approx(1 / 0.7 - 1, abs=1e-3)


@pytest.mark.parametrize(
    ("devices", "watts"),
    [
        (three_panels(c_w=7100), {}),
        (three_panels(c='feed = "B"'), {}),
        (three_panels(c="volts = 208\namps = 99"), {}),
        (three_panels(), {"r4": np.where(NIGHT > 2000, 0, NIGHT)}),
        ([*three_panels(), '[dimmer]\nfloor = "600W"\n'], {}),
    ],
    ids=["budget", "feed", "voltage", "unknown", "floor"],
)
def test_no_move_breaks_a_limit(devices, watts):
    assert moved(report(devices, LOADS | watts)) == []


def test_no_move_breaks_a_parent_or_a_phase():
    def panels(top_w, wiring):
        tops = device("t1", 50_000), device("t2", top_w)
        feeders = device("a", 8000, "t1", more=PHASES), device("c", 14_000, "t2", more=PHASES)
        wired = [rack(n, parent, f'phases = {{ {line} = "n{n}" }}') for n, parent, line in wiring]
        return [*tops, *feeders, *wired]

    watts = {"r1": 3900, "r2": 3900, "r3": 3000}
    wiring = [(1, "a", "L1"), (2, "a", "L2"), (3, "c", "L1")]
    assert moved(report(panels(50_000, wiring), watts)) == [("r2", "c")]
    assert moved(report(panels(7000, wiring), watts)) == []


def test_both_sides_of_a_rack_move_together_and_a_spare_panel_is_a_place():
    panels = [device(f"{name}{feed}", 10_000, more=f'feed = "{feed}"') for name in "ab" for feed in "AB"]
    racks = [device(f"r{n}{f}", 9000, f"{p}{f}", f"n{n}") for n, p in enumerate("aaab", 1) for f in "AB"]
    (move,) = report(panels + racks, {f"n{n}": 3000 for n in range(1, 5)})["moves"]
    assert (move["racks"], move["to_devices"], move["target_load"]) == (("r1A", "r1B"), ("bA", "bB"), 0.6)
    spare = [device("a", 10_000), device("b", 10_000), rack(1, "a"), rack(2, "a")]
    assert moved(report(spare, {"r1": DAY, "r2": DAY})) == [("r1", "b")]


@pytest.mark.parametrize("seed", range(8))
def test_moves_on_random_trees_hold_when_made_and_the_first_is_the_best(seed):
    rng = np.random.default_rng(seed)
    above = [device(f"m{n}", int(rng.integers(30_000, 45_000))) for n in range(2)]
    above += [device(f"p{n}", int(rng.integers(16_000, 26_000)), f"m{n % 2}") for n in range(4)]
    parents = {n: f"p{n % 4 if n <= 4 else rng.integers(3)}" for n in range(1, 13)}
    watts = {f"n{n}": rng.uniform(2000, 5500, 20) for n in parents}

    def after(places, moves=0):
        return report([*above, *(rack(n, parent) for n, parent in places.items())], watts, moves)

    def worst(before, now, name):
        return max(r["load"] for r in now["devices"] if r["device"] == name or r["load"] > before[r["device"]]["load"])

    first = before = after(parents, 5)
    assert first["moves"]
    tight = first["moves"][0]["relieves"]
    options = [
        parents | {n: f"p{to}"}
        for n in parents
        for to in range(4)
        if tight in (parents[n], f"m{int(parents[n][1]) % 2}")
    ]
    best = min(worst(first, after(option), tight) for option in options)
    assert max(first["moves"][0]["load_after"], first["moves"][0]["target_load"]) == pytest.approx(best, abs=2e-4)
    for move in first["moves"]:
        parents[int(move["racks"][0][1:])] = move["to_devices"][0]
        now = after(parents)
        assert now[move["relieves"]]["load"] == pytest.approx(move["load_after"], abs=2e-4)
        assert now["site"]["growth"] == pytest.approx(move["growth"], abs=2e-4)
        assert all(r["load"] <= max(0.97, before[r["device"]]["load"]) for r in now["devices"] if r["minutes"])
        before = now
    config = parse_config(config_text(*above, *(rack(n, parent) for n, parent in parents.items())))
    assert not [
        p
        for p in TreeReview(config).problems()
        if p.facts.get("device") in {m["to_devices"][0] for m in first["moves"]}
    ]


def test_kilowatts_taken_for_watts_and_strange_names_are_refused():
    with pytest.raises(SlurmPowerError, match=r"write \(kW\) in the heading"):
        report(three_panels(), {"r1": 5, "r2": 4.5})
    with pytest.raises(SlurmPowerError, match="names no device or node"):
        report(three_panels(), {"gpu7": 5000})


def test_the_command_reads_a_file_with_a_config_or_a_budget(tmp_path, capsys):
    rows = (f"{START + 60 * m},{','.join(str(w[m]) for w in LOADS.values())}\n" for m in range(20))
    (tmp_path / "p.csv").write_text("time,r1,r2,r3,r4\n" + "".join(rows))
    (tmp_path / "site.toml").write_text(config_text(*three_panels()))
    given = "headroom", "--csv", tmp_path / "p.csv", "--config", tmp_path / "site.toml"
    status, out, _ = run(capsys, *given, "--moves", 1)
    assert (status, out.splitlines()[-1].split()[:4]) == (0, ["r1", "a", "c", "5.0kW"])
    assert run(capsys, *given, "c", "-hP", "-E", "2026-03-01T08:09Z")[1].splitlines() == [
        "c|10.0kW|2.0kW|2.0kW|20%|8.0kW|1.0kW|estimate|r4",
        "r4|9.0kW|2.0kW|2.0kW|22%|7.0kW|0.0kW|meter|r4",
    ]
    assert "did you mean r1" in run(capsys, *given, "r11")[2]
    assert run(capsys, *given[:3], "--budget", "6kW", "--json")[1]["devices"][2]["headroom_w"] == 1200
