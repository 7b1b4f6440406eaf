"""`plan`, as an admin uses it."""

import json
import shlex

import pytest

from slurm_power.cli.main import main

PAPER = "--budget 150MW --overhead-per-gpu 360W --curve paper.csv"
NODES = "--gpus-per-node 8 --host-power 2kW --curve h100.csv"
TREE = """
[[hardware]]
nodes = "n[01-12]"
gpus = 8
gpu_max = "700W"
gpu_min = "200W"
overhead = "2kW"

[[device]]
name = "msb"
budget = "80kW"
other_load = "5kW"

[[device]]
name = "rpp1"
parent = "msb"
budget = "50kW"
nodes = "n[01-08]"

[[device]]
name = "rpp2"
parent = "msb"
budget = "50kW"
nodes = "n[09-12]"
"""
MIXED = (
    TREE.replace('"n[01-12]"', '"n[01-08]"')
    + '[[hardware]]\nnodes = "n[09-12]"\ngpus = 4\ngpu_max = "400W"\noverhead = "1kW"\n'
)
FILES = {
    "paper.csv": "cap_w,throughput\n1000,0.95\n1200,1\n",
    "h100.csv": "cap_w,throughput,draw_w\n200,20,200\n400,70,390\n500,88,480\n600,95,540\n700,100,580\n",
    "steep.csv": "cap_w,throughput\n200,5\n700,100\n",
    "tree.toml": TREE,
    "mixed.toml": MIXED,
    "empty.toml": '[[device]]\nname = "a"\nbudget = "30kW"\n[[device]]\nname = "b"\nbudget = "13kW"\n',
}


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)

    def run(line):
        with pytest.raises(SystemExit) as ended:
            main(shlex.split(line))
        return ended.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def plan(run):
    def plan(options):
        status, out, err = run(f"plan {options} --json")
        assert status == 0, err
        return json.loads(out)

    return plan


def test_the_papers_figure(plan):
    found = plan(PAPER)
    assert (found["best"]["cap_w"], found["best"]["gpus"]) == (1000, 150_000_000 // 1360)
    assert round(found["best"]["gain"], 2) == 0.09
    assert (found["baseline"]["cap_w"], found["baseline"]["gpus"]) == (1200, 150_000_000 // 1560)
    assert (found["best"]["edge"], "lower edge (1000 W)" in found["notes"][0]) == ("lowest", True)


def test_the_table_states_the_baseline_and_ends_with_the_config(run):
    status, out, err = run(f"plan {PAPER}")
    assert status == 0
    assert out.splitlines()[1].split()[:6] == ["1000W", "110294", "110294", "0.950", "104779.3", "+9.0%"]
    assert "over 96,153 GPUs at 1200 W (the curve's highest cap)" in out
    assert 'max = "1000W"' in out
    assert "its safe cap will be 959 W; --reserve 3% plans for that" in err


def test_every_watt_of_the_budget_is_accounted_for(plan):
    racks = "--network-power 400W --nodes-per-rack 4 --rack-overhead 1kW --cooling 10% --other-load 50kW"
    best = plan(f"--budget 1MW {NODES} {racks} --min-cap 500W --max-cap 500W")["best"]
    # A rack is 4 x (8 x 500 + 2,400) + 1,000 = 26.6 kW, and 29.26 kW with its cooling.
    assert (best["racks"], best["nodes"], best["gpus"], best["edge"]) == (32, 128, 1024, None)
    assert best["power_w"] == {
        "gpus": 512_000,
        "hosts": 256_000,
        "network": 51_200,
        "racks": 32_000,
        "idle_nodes": 0,
        "cooling": 85_120,
        "other": 50_000,
    }


def test_a_rack_that_cannot_carry_the_highest_cap_lowers_the_baseline(plan):
    baseline = plan(f"--budget 1MW {NODES} --nodes-per-rack 4 --rack-budget 28kW")["baseline"]
    assert (baseline["cap_w"], baseline["why"]) == (625, "the highest cap at which any fit")


def test_a_best_cap_at_the_top_is_an_edge_unless_the_gpu_ends_there(plan):
    options = "--budget 7MW --overhead-per-gpu 700W --curve steep.csv"
    assert plan(options)["best"]["edge"] == "highest"
    assert plan(f"{options} --max-cap 700W")["best"]["edge"] is None


def test_the_gpus_that_a_site_has_all_run_unless_some_may_idle(plan):
    options = f"--budget 44kW --gpus 80 {NODES}"
    all_run = plan(options)
    assert (all_run["best"]["cap_w"], all_run["best"]["gpus"]) == (300, 80)
    assert any("add --idle-power" in note for note in all_run["notes"])
    best = plan(f"{options} --idle-power 600W")["best"]
    assert (best["cap_w"], best["nodes"], best["idle_nodes"]) == (503, 7, 3)


def test_a_tree_binds_at_the_level_that_is_full(plan):
    installed = plan("--tree tree.toml --installed --curve h100.csv")
    assert (installed["best"]["cap_w"], installed["best"]["bound_by"]) == (506, "msb")
    assert plan("--tree tree.toml --installed --curve h100.csv --budget 70kW")["best"]["bound_by"] == "the budget"
    panels = plan(f"--tree empty.toml {NODES} --reserve 0 --min-cap 500W --max-cap 500W")["devices"]
    assert {device["name"]: device["nodes"] for device in panels} == {"a": 5, "b": 2}


def test_a_question_about_installed_nodes_reads_the_sites_config(plan, monkeypatch):
    monkeypatch.setenv("SLURM_POWER_CONF", "tree.toml")
    assert plan("--installed --curve h100.csv")["best"]["cap_w"] == 506
    assert plan(PAPER)["best"]["gpus"] == 150_000_000 // 1360


def test_new_nodes_are_spread_over_the_panels(plan):
    devices = plan("--tree tree.toml --curve h100.csv")["devices"]
    assert {device["name"]: device["nodes"] for device in devices} == {"msb": 12, "rpp1": 6, "rpp2": 6}


def test_counting_by_draw_fits_more_and_says_what_it_relies_on(plan):
    options = f"--budget 1MW {NODES} --min-cap 700W"
    by_draw = plan(f"{options} --by-draw")
    assert (plan(options)["best"]["nodes"], by_draw["best"]["nodes"]) == (10**6 // 7600, 10**6 // 6640)
    assert any("only dimmerd keeps" in note for note in by_draw["notes"])


def test_generations_are_compared_each_at_its_own_best(plan):
    new = "'new speed=2.5 curve=paper.csv gpus-per-node=4 host-power=1440W'"
    found = plan(f"--budget 10MW {NODES} --generation 'old speed=1' --generation {new}")
    old, new = found["generations"]
    assert old["best"] == plan(f"--budget 10MW {NODES}")["best"]
    assert (found["generation"], found["best"]["cap_w"], new["best"]["gpus"]) == ("new", 1000, 4 * (10**7 // 5440))
    assert new["against_first"] == pytest.approx(new["best"]["gpus"] * 0.95 * 2.5 / old["best"]["throughput"], abs=1e-3)


@pytest.mark.parametrize(
    "options",
    [
        f"--budget 1MW {NODES} --reserve 3% --nodes-per-rack 4 --rack-overhead 1kW --cooling 10% --other-load 9kW",
        f"--budget 1MW {NODES} --rack-budget 30kW --by-draw",
        f"--budget 44kW --gpus 80 {NODES} --idle-power 600W",
        f"--budget 70kW --gpus 80 {NODES} --nodes-per-rack 4 --rack-budget 20kW --rack-overhead 1kW --idle-power 500W",
        "--budget 100kW --overhead-per-gpu 60W --curve v100_bert",
        "--tree tree.toml --curve h100.csv --budget 70kW --cooling 5%",
        f"--tree empty.toml {NODES} --nodes-per-rack 2",
        "--tree mixed.toml --curve h100.csv -w n[01-08] --gpus-per-node 4 --host-power 1kW --budget 75kW --cooling 2%",
    ],
)
def test_config_check_accepts_the_lines_and_agrees_on_the_safe_cap(run, plan, tmp_path, options):
    found = plan(options)
    assert run(f"plan {options} --toml")[1] == found["config"]
    enforced = '[[override]]\nmode = "observe"\nnodes = "n[09-12]"\n' * ("mixed" in options)
    (tmp_path / "new.toml").write_text(f'mode = "enforce"\n{found["config"]}{enforced}')
    status, out, _ = run("config check new.toml --json")
    assert (status, json.loads(out)["problems"]) == (0, [])
    assert min(cap["cap_w"] for cap in json.loads(out)["safe_caps"] if "gpu" in cap["nodes"]) == found["safe_cap_w"]
    if "--reserve 3%" in options or "--tree" in options:
        assert found["safe_cap_w"] >= found["best"]["cap_w"]


def test_the_lines_for_installed_nodes_go_beside_their_tree(run, plan, tmp_path):
    found = plan("--tree tree.toml --installed --curve h100.csv")
    (tmp_path / "new.toml").write_text(found["config"] + TREE)
    status, out, _ = run("config check new.toml --json")
    assert (status, json.loads(out)["safe_caps"]) == (0, [{"nodes": "n[01-12]", "cap_w": found["best"]["cap_w"]}])


@pytest.mark.parametrize(
    ("more", "words"),
    [
        ("correction = 1.08", "rpp2 has a correction above 1"),
        ('[[caps.rule]]\nqos = "high"\nmax = "700W"', "lets some jobs ask for 700 W"),
        ('[[override]]\nmode = "enforce"\nnodes = "n[01-10]"', "not always enforced on n[11-12]"),
    ],
)
def test_what_would_let_the_nodes_pass_the_plan_is_named(plan, tmp_path, more, words):
    (tmp_path / "more.toml").write_text(TREE + more)
    notes = [" ".join(plan(f"--tree {name}.toml --installed --curve h100.csv")["notes"]) for name in ("tree", "more")]
    assert [words in text for text in notes] == [False, True]


def test_a_figure_in_the_wrong_unit_and_a_curve_that_dips_are_warned_of(plan, tmp_path):
    (tmp_path / "dip.csv").write_text("cap_w,throughput\n300,6\n400,12\n500,9\n700,13\n")
    notes = " ".join(plan("--budget 1MW --gpus-per-node 8 --host-power 1.5 --curve dip.csv")["notes"])
    assert ("only 1.5 W apart" in notes, "25% slower at 500 W" in notes) == (True, True)


def test_the_lines_alone_say_what_they_rely_on(plan):
    assert "Only with dimmerd" in plan(f"--budget 100kW --gpus 128 {NODES} --by-draw")["config"]
    assert "Keep jobs off the other" in plan(f"--budget 60kW --gpus 128 {NODES} --idle-power 0W")["config"]


def test_the_plot_names_each_generation(run, tmp_path):
    generations = r"--generation 'a$\x$ speed=1' --generation 'b speed=2 curve=paper.csv'"
    assert run(f"plan --budget 100kW {NODES} {generations} --plot p.svg")[0] == 0
    assert "b: best at 10" in (tmp_path / "p.svg").read_text()


@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        ("--budget 1MW --curve paper.csv", 2, "give what a node draws apart from its GPUs"),
        ("--overhead-per-gpu 1W --curve paper.csv", 2, "give a --budget"),
        ("--budget 1MW --host-power 2kW --curve paper.csv", 2, "add --gpus-per-node"),
        (f"{PAPER} --cooling 3", 2, "write it like 3%"),
        (f"{PAPER} --idle-power 0W", 2, "add --gpus or --installed"),
        (f"{PAPER} --generation 'x curve=h100.csv'", 2, "has no speed"),
        (f"{PAPER} --generation 'x speed=1 hots=1W'", 2, '"hots" is not a key'),
        (f"{PAPER} --generation 'x speed=1 host-power=lots'", 2, '"lots" is not a power'),
        (f"{PAPER} --baseline 1400W", 1, "give 1000W to 1200W"),
        (f"{PAPER} --max-cap 900W", 1, "the curves cover 1000 to 1200 W"),
        (f"{PAPER} --budget 150", 1, "no rack or node of 1360 W fits within the budget"),
        (f"{PAPER} --other-load 200MW", 1, "before any planned GPU works"),
        (f"{PAPER} --rack-budget 1kW", 1, "--rack-budget is too small"),
        (f"{PAPER} --gpus 200000", 1, "let some nodes idle with --idle-power"),
        (f"--budget 1MW {NODES} --gpus 81", 1, "no whole number of nodes"),
        (f"--budget 1MW {NODES} --gpus 80 --idle-power 9kW", 1, "no less than a node at work"),
        ("--tree mixed.toml --installed --curve h100.csv", 1, "a curve is of one GPU model"),
        ("--tree mixed.toml --curve h100.csv", 1, "several kinds of node"),
        ("--tree tree.toml --installed --curve h100.csv -w n99", 1, "n99, which has no GPUs on the tree"),
        ("--tree empty.toml --curve h100.csv", 1, "the tree has no nodes"),
    ],
)
def test_bad_options_get_the_next_step(run, options, status, message):
    found, out, err = run(f"plan {options}")
    assert (found, out) == (status, "")
    assert message in err
