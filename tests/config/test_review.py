import json
import random
from types import SimpleNamespace

import pytest

from slurm_power.config.load import parse_config
from slurm_power.config.review import TreeReview
from slurm_power.setup.doctor.cluster import check_tree
from tests.config.test_tree import random_config

HARDWARE = '[[hardware]]\nnodes = "n[1-2]"\ngpus = 4\ngpu_max = 700\ngpu_min = 100\noverhead = 500\n'
CANARY = '[[override]]\nmode = "enforce"\nnodes = "n1"\n'


def tree(limit, dimmer="", nodes="n[1-2]"):
    return f'[dimmer]\ntrigger_percent = 100\n{dimmer}\n{HARDWARE}[[device]]\nname = "a"\nnodes = "{nodes}"\n{limit}\n'


@pytest.mark.parametrize(
    ("text", "level", "code", "excess_w"),
    [
        (tree("budget = 900"), "fault", "overhead", 100),
        (tree("budget = 1700"), "fault", "gpu_min", 100),
        (tree("budget = 2599"), "fault", "floor", 1),
        (tree("budget = 2599", "below_floors = true"), "warning", "floor", 1),
        (tree("budget = 3000", 'normal_floor = "50%"'), "warning", "normal_floor", 800),
        (tree("budget = 4000", 'normal_floor = "50%"\ncritical_floor = 500'), "warning", "critical_floor", 1000),
        (tree("budget = 4000") + CANARY, "fault", "partly_enforced", 600),
        (tree("budget = 4000", nodes="n1"), "fault", "on_no_device", None),
    ],
)
def test_check_names_what_caps_cannot_keep(config_command, text, level, code, excess_w):
    status, out, _ = config_command("check", text, "--json")
    assert status == (level == "fault")
    assert [(p["level"], p["code"], p.get("excess_w")) for p in json.loads(out)["problems"]] == [
        (level, code, excess_w)
    ]


def test_a_budget_that_the_floor_just_meets_is_fine(config_command):
    status, out, _ = config_command("check", tree("budget = 2600"))
    assert (status, out.splitlines()[2:]) == (0, ["safe cap of n[1-2]: 200 W per GPU, bound by a"])


def test_a_phase_is_short_of_amps(config_command):
    text = tree('amps = 10\nvolts = 200\npower_factor = 1\nphases = {L2-L3 = "n[1-2]"}')
    assert "fault: a L2 carries 13.0 A with every GPU at the floor, 3.0 A more than" in config_command("check", text)[1]
    printed = json.loads(config_command("check", text, "--json")[1])
    assert printed["bindings"] == [{"nodes": "n[1-2]", "cap_w": 125, "device": "a", "rating": "a L2"}]


@pytest.mark.parametrize(("text", "lines"), [("", [None]), ("a b", [1]), ('mode = "on"\nverison = 1', [1, 2])])
def test_a_bad_file_gives_one_json_object(config_command, text, lines):
    status, out, _ = config_command("check", text, "--json")
    assert (status, [mistake["line"] for mistake in json.loads(out)["mistakes"]]) == (1, lines)


def test_the_review_agrees_with_the_safe_caps_that_agents_apply():
    for seed in range(200):
        config = random_config(random.Random(seed))
        review, caps_w = TreeReview(config), config.safe_caps_w()
        assert {node: cap.cap_w for cap, nodes in review.safe_caps().items() for node in nodes} == caps_w, seed
        if not review.problems():
            assert all(caps_w[node] >= kind.gpu_min for node, kind in config.tree.hardware.items()), seed


def test_doctor_adds_what_slurm_knows():
    site = SimpleNamespace(nodes={name: SimpleNamespace(gpus=4) for name in ("n2", "n3")})
    patient = SimpleNamespace(config=parse_config(tree("budget = 1000", nodes="n1")), site=site)
    assert [(finding.level, finding.message.split(",")[0]) for finding in check_tree(patient)] == [
        ("fault", "n3 is in no [[device]]"),
        ("warning", "Slurm has no n1"),
        ("fault", "n2 is in no [[device]]"),
        ("fault", "a carries 1300 W with every GPU at the floor"),
    ]
