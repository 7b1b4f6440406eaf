import json

import pytest

from slurm_power.config.load import parse_config

HARDWARE = '[[hardware]]\nnodes = "n[1-2]"\ngpus = 4\ngpu_max = 700\noverhead = 500\n'


def curve(**keys):
    keys = {"name": '"llama"', "cap_w": "[350, 700]", "throughput": "[7, 10]"} | keys
    return "[[dimmer.curve]]\n" + "".join(f"{key} = {value}\n" for key, value in keys.items())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (curve(throughput="[7, 8, 10]"), "f:1: dimmer.curve[1]: cap_w has 2 figures and throughput 3"),
        (curve(throughput="[10, 7]"), "give a rate, not a time"),
        (curve(throughput="[0, 7]"), "f:4: dimmer.curve[1].throughput[1]: 0 is not allowed"),
        (curve(throughput="[nan, 7]"), "f:4: dimmer.curve[1].throughput[1]: nan is not allowed"),
        (curve(cap_w="[700]"), "f:1: dimmer.curve[1]: give 2 to 200 figures in cap_w, not 1"),
        (curve(cap_w='"llama.csv"'), "it must be a list, in [brackets]"),
        (curve(cap_w='[700, "0.7kW"]'), "cap_w has 700 twice"),
        (curve(gpu_max="400"), "cap_w has 700, above gpu_max (400W)"),
        (curve(draw_w="[2800, 5600]"), "give the watts of one GPU"),
        (curve() + curve(), "2 curves are named llama"),
    ],
)
def test_check_names_a_bad_curve(config_command, text, message):
    status, _, err = config_command("check", text)
    assert (status, message in err) == (1, True), err


@pytest.mark.parametrize(
    ("keys", "is_unused"),
    [
        ({}, False),
        ({"cap_w": "[350, 600]"}, True),
        ({"cap_w": "[350, 600]", "gpu_max": '"700W"'}, False),
        ({"nodes": '"n[2-3]"'}, False),
        ({"nodes": '"n3"'}, True),
    ],
)
def test_check_warns_of_a_curve_that_suits_no_gpu(config_command, keys, is_unused):
    status, out, _ = config_command("check", HARDWARE + curve(**keys), "--json")
    assert status == 0
    assert [(p["code"], p["curve"]) for p in json.loads(out)["problems"]] == [("curve_unused", "llama")] * is_unused


def test_a_csv_file_becomes_config_lines(config_command):
    sheet = "\ufeffCap_W;Throughput;draw_w\r\n600;2000;580\r\n350;1500;340\r\n"
    status, out, err = config_command("curve", sheet, "-A", "nlp,speech", "-w", "n[1-4]", "--gpu-max=700W")
    (read,) = parse_config(out).dimmer.curve
    assert (status, err, read.name, read.account, len(read.nodes), read.max_w) == (
        0,
        "",
        "f",
        ("nlp", "speech"),
        4,
        700,
    )
    assert read.points == [(350, 0.75, 340), (600, 1, 580)]


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ("350,1\n700,x\n", (), "f:3:"),
        ("350,1\n700,2\n", ("--gpu-max=400",), "f: cap_w has 700, above gpu_max"),
        ("350,1\n700,2\n", ("--name=my job",), "f: name: "),
    ],
)
def test_a_bad_csv_file_or_option_prints_no_lines(config_command, rows, options, message):
    status, out, err = config_command("curve", f"cap_w,throughput\n{rows}", *options)
    assert (status, out, message in err) == (1, "", True), err
