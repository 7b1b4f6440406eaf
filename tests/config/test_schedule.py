import json
import math
import tomllib

import pytest

from slurm_power.config.load import parse_config
from slurm_power.setup.files import asset

SAMPLE = asset("etc/panel-schedule.csv").read_text()


@pytest.fixture
def imported(config_command):
    def imported(text, *options):
        status, out, err = config_command("import", text, *options)
        assert status == 0, err
        return tomllib.loads(out), err

    return imported


def test_the_sample_becomes_a_config_that_passes_the_check(config_command):
    _, text, _ = config_command("import", SAMPLE)
    tree = parse_config(text).tree
    assert tree.feeds["gpu01"] == ("rpp1a", "msb1", "rpp1b")
    assert (tree.devices["rpp1a"].amps, tree.devices["msb1"].other_load) == (180, 12_500)
    assert tree.devices["rack9"].phases["L3"] == ("inf3", "inf6")
    assert (tree.hardware["gpu28"].gpu_max, tree.hardware["inf8"].gpu_max) == (700, 400)
    assert config_command("check", text)[0] == 0


@pytest.mark.parametrize(
    ("headings", "cells", "options", "budget_w"),
    [
        ("Budget", "2.5 MW", (), 2_500_000),
        ("Continuous (kW)", "500 W", (), 500),
        ("Budget (kVA),PF", "100,0.9", (), 90_000),
        ("Capacity (kW)", "100", ("--derating", "80%"), 80_000),
        ("Capacity (kW),Continuous %", "100,90", ("--derating", "80%"), 90_000),
        ("Capacity (kW),Budget (kW)", "100,95", (), 95_000),
        ("Capacity (kW),Budget (kW),Derating", "100,95,0.8", (), 80_000),
        ("Continuous amps,Volts,PF", "100,480Y/277,1", (), 100 * 480 * math.sqrt(3)),
        ("Breaker,Volts,PF,Derating", "600A,13.8kV,1,100%", (), 600 * 13_800 * math.sqrt(3)),
        ("Amps,Volts,Poles,PF", "30,208/120,2,1", ("--derating", "0.8"), 24 * 208),
        ("Budget (A),Volts,Poles,PF", "32,400/230,2,1", (), 32 * 230),
        ("Budget (A),Volts,Phase,PF", "32,230,1ph,1", (), 32 * 230),
    ],
)
def test_limits_in_any_unit(config_command, headings, cells, options, budget_w):
    _, out, _ = config_command("import", f"Name,{headings}\na,{cells}", *options)
    assert parse_config(out).device[0].budget == pytest.approx(budget_w, abs=1)


@pytest.mark.parametrize(
    ("headings", "cells", "message"),
    [
        ("Budget", "120", '"120" has no unit'),
        ("Budget (hp)", "120", 'is in "hp"'),
        ("Budget (kW)", "-5", "out of range"),
        ("Budget (kW)", "", "a has no limit"),
        ("Breaker (A),Derating", ",80%", "a has no limit"),
        ("Amps,Volts", "225,415", "a is rated 225 A, and a rating is not always a continuous limit"),
        ("Budget (kW),Breaker (A),Volts", "100,225,415", "--derating"),
        ("Budget (A),Breaker (A),Volts", "250,225,415", "above its rating of 225 A"),
        ("Rating (kW),Derating", "100,20%", "20% is out of range"),
        ("Budget (A)", "100", "no voltage"),
        ("Budget (A),Volts", "32,230", "usually one phase"),
        ("Budget (A),Volts,Poles", "32,415,1", "usually between two lines"),
        ("Budget,Nodes", "9kW,gpu01-gpu16", "not a hostlist"),
        ("Budget,Nodes", "9kW,16", "not a hostlist"),
        ("Budget,Nodes,Phase", "9kW,n1,3", "a line or a count"),
        ("Budget,Feed", "9kW,A+B", "several feeds"),
        ("Budget,Fed from A", "9kW,x", "give each feed a row"),
        ("Budget,Nodes,GPUs", "9kW,n1,8", "no gpu_max or overhead"),
        ("Budget,Nodes,GPUs,GPU max,GPU min,Overhead", "9kW,n1,8,200W,700W,0", "swap them"),
    ],
)
def test_what_is_doubtful_is_refused(config_command, headings, cells, message):
    status, out, err = config_command("import", f"Name,{headings}\na,{cells}")
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert message in err


def test_every_mistake_is_reported_at_once_with_its_line(config_command):
    text = "Name,Parent,Budget (kW),Nodes\na,b,lots,\nb,a,1,n1\nc,x,1,n2\nc,x,2,n1\n"
    status, out, _ = config_command("import", text, "--json")
    assert status == 1
    assert [(found["line"], found["message"].split(";")[0]) for found in json.loads(out)["mistakes"]] == [
        (2, 'Budget (kW): "lots" is not a number'),
        (2, "a -> b -> a is a loop"),
        (4, '"x" is not a device'),
        (5, 'c has the budget "2" here and "1" on line 4'),
        (5, "n1 is listed twice, here and on b"),
    ]


def test_several_rows_make_one_device(imported):
    text = "Panel,Budget,Nodes,Phase,Other load\nRPP 1,9kW,n1,A,100W\n,,n2; n3,b-a,\nrpp 1,9000W,n4,ABC,50W\n"
    tables, _ = imported(text)
    phases = {"L1": "n1", "L1-L2": "n[2-3]"}
    assert tables["device"] == [
        {"name": "RPP-1", "budget": "9000W", "other_load": "150W", "nodes": "n[1-4]", "phases": phases}
    ]


def test_a_rack_on_two_feeds_becomes_two_devices(imported):
    rows = "".join(f"ups,Utility,{feed},90,\nrack,UPS,Feed {feed},9,n1\n" for feed in "AB")
    tables, _ = imported("Name,Fed from,Feed,Budget (kW),Nodes\n" + rows)
    parents = {table["name"]: table.get("parent") for table in tables["device"]}
    assert parents == {"ups-A": None, "rack-A": "ups-A", "ups-B": None, "rack-B": "ups-B"}


def test_a_node_needs_one_description_of_its_hardware(config_command):
    rows = "a,A,9kW,n1,8,700W,0\nb,B,9kW,n1,4,700W,0\nc,C,9kW,n[1-2]\n"
    _, _, err = config_command("import", "Name,Feed,Budget,Nodes,GPUs,GPU max,Overhead\n" + rows)
    assert "f:3: n1 has other GPUs or overhead on line 2" in err
    assert "f:4: n2 has no hardware" in err


def test_whatever_is_left_out_is_named(imported):
    tables, err = imported("Hall 2\nName,Budget,Room,Other lod,Phase A\na,9kW,x,1kW,7\nTotal,9kW\nChecked by Kim\n")
    assert tables == {"device": [{"name": "a", "budget": "9000W"}]}
    for words in (
        "f:1: what stands above",
        '"Room" is ignored',
        "did you mean other_load",
        '"Phase A"',
        "f:4: the row",
    ):
        assert words in err
    assert "(2 lines in all)" in err
    assert "write the [[hardware]] tables yourself" in err


def test_text_stays_text(imported):
    tables, _ = imported('Name,Budget,Notes\n"a""\nb = ""c",9kW,"x\n[[device]]\x1b\x7f\nname = ""evil"""\n')
    assert tables == {"device": [{"name": "a-b-c", "budget": "9000W"}]}


def test_json_has_units_in_its_keys(config_command):
    printed = json.loads(config_command("import", SAMPLE, "--json")[1])
    assert printed["devices"][0] == {"name": "msb1", "budget_w": 260_000, "other_load_w": 12_500}
    assert printed["hardware"][0]["gpu_max_w"] == 700


def test_a_misspelt_heading_shows_beside_the_mistakes_that_it_causes(config_command):
    _, _, err = config_command("import", "Name,Braker (kW)\na,9")
    assert 'f:1: column "Braker (kW)" is ignored; did you mean breaker?' in err
    assert "f:2: a has no limit" in err


def test_other_load_that_is_not_available_is_noted(imported):
    assert 'f:2: "n/a" counts as no other load' in imported("Name,Budget,Other load\na,9kW,n/a\n")[1]
