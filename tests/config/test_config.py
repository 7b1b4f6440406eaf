import codecs

import pytest

from slurm_power.config.load import ConfigError, LiveConfig, load_config, parse_config
from slurm_power.lab.cluster import wait_for
from slurm_power.setup.files import asset

SAMPLE = asset("etc/slurm-power.toml").read_text()
HARDWARE = '[[hardware]]\nnodes = "n[1-4]"\ngpus = 4\ngpu_max = 700\noverhead = 0\n'


def device(name, budget, more=""):
    return f'[[device]]\nname = "{name}"\nbudget = {budget}\n{more}\n'


@pytest.mark.parametrize(
    "data",
    [
        codecs.BOM_UTF8 + SAMPLE.encode(),
        SAMPLE.replace("\n", "\r\n").encode(),
        SAMPLE.replace("\n", "\r").encode(),
        SAMPLE.encode("utf-16"),
        f"# café\n{SAMPLE}".encode("cp1252"),
        SAMPLE.replace('"observe"', '"Observe"')
        .replace("120kW", "120 KW")
        .replace('["pretrain"]', '"pretrain"')
        .encode(),
    ],
)
def test_files_as_people_save_them_read_like_clean_ones(tmp_path, data):
    (tmp_path / "c.toml").write_bytes(data)
    assert load_config(tmp_path / "c.toml") == parse_config(SAMPLE)


def test_every_mistake_is_reported_at_once_with_its_line():
    text = 'mode = "on"\n\n[caps]\nmaxx = "700W"\n\n[[caps.rule]]\nqos = "a"\n[[caps.rule]]\nqos = "b"\nmin = "lots"\n'
    with pytest.raises(ConfigError) as caught:
        parse_config(text, "c.toml")
    assert str(caught.value).splitlines() == [
        "c.toml:1: mode: \"on\" is not allowed; it must be 'off', 'observe' or 'enforce'",
        "c.toml:4: caps.maxx: unknown key; did you mean max?",
        'c.toml:10: caps.rule[2].min: "lots" is not a power; write it like 450W, 190kW or 2.5MW',
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[caps]\nmax = 700W", r":2: not TOML .*powers in quotes"),
        ("mode = \u201cenforce\u201d", "curly quotes"),
        ("[caps]\n[caps]", "once"),
        ("version = 2", "reads version 1, not 2"),
        ("[Caps]", "did you mean caps"),
        ('[device]\nname = "a"', r"head each one \[\[device\]\]"),
        ("[[caps]]", r"head it \[caps\]"),
        ("[caps]\nmin = 500\nmax = 400", "swap them"),
        ('[caps]\nmin = 300\nmax = 400\ndefault = "50%"', "outside min and max"),
        ('[caps]\nmax = "80%"', "write watts here"),
        ("[caps]\nmax = 0", "above zero"),
        ("[[caps.rule]]\nmax = 400", "selects no jobs"),
        ("[[caps.rule]]\nqos = []", "names nothing"),
        ("[dimmer]\ninterval_s = 5", "at least 15"),
        ("[dimmer]\nlease_s = nan", "lease_s"),
        ("[watchdog]\nmax_drains = true", "true is not a number"),
        ("[prioritizer]\nstrength = 0", "strength: 0 is not allowed"),
        ('[paths]\nrun = "run"', "relative path"),
        ('[controller]\nhosts = "a[1-"', "unmatched bracket"),
        ("[controller]\nquery_port = 6831", "port 6831 is used twice"),
        (device("a", 1, 'parent = "b"') + device("b", 1, 'parent = "a"'), ":4: .*a -> b -> a is a loop"),
        (device("a", 1, 'parent = "c"'), '"c" is not a device'),
        (device("a", 1) + device("a", 1), '"a" is used twice'),
        (HARDWARE + device("a", 1, 'nodes = "n[1-2]"') + device("b", 1, 'nodes = "n[2-3]"'), "n2 is listed twice"),
        (HARDWARE + device("a", 1, 'nodes = "n[4-6]"'), r"n\[5-6\] is in no \[\[hardware\]\]"),
        (device("a", 1, 'meter = {type = "redfish", url = "pdu1"}'), "is not a URL"),
    ],
)
def test_a_mistake_names_its_cause(text, message):
    with pytest.raises(ConfigError, match=message):
        parse_config(text)


def test_a_password_in_a_url_is_refused_and_not_repeated():
    with pytest.raises(ConfigError, match="password_file") as caught:
        parse_config(device("a", 1, 'meter = {type = "redfish", url = "https://me:hunter2@pdu/x"}'))
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    ("data", "message"),
    [(b"\n# caf\x81", ":2: byte 0x81 is not UTF-8"), (b"#" * 9_000_000, "larger than 8 MB")],
    ids=["no text", "huge"],
)
def test_an_unreadable_file_names_its_cause(tmp_path, data, message):
    (tmp_path / "c.toml").write_bytes(data)
    with pytest.raises(ConfigError, match=message):
        load_config(tmp_path / "c.toml")


def test_modes():
    overrides = '[[override]]\nmode = "enforce"\npartitions = "a"\n'
    overrides += '[[override]]\nmode = "off"\nparts = "dimmer"\nnodes = "n[1-2]"\n'
    config = parse_config(overrides)
    assert config.mode_of("caps") == "observe"
    assert config.mode_of("caps", "n1", ["a"]) == config.mode_of("dimmer", "n3", ["a"]) == "enforce"
    assert config.mode_of("dimmer", "n1", ["a"]) == "off"
    assert parse_config('mode = "off"\n' + overrides).mode_of("caps", "n1", ["a"]) == "off"


TREE = (
    "[dimmer]\ntrigger_percent = 100\n"
    + HARDWARE
    + device("top", 8000)
    + device("a", 3200, 'parent = "top"\nnodes = "n[1-2]"')
    + device("b", 9000, 'parent = "top"\nnodes = "n[3-4]"')
)


def test_the_safe_cap_is_the_tightest_of_a_nodes_devices():
    config = parse_config('mode = "enforce"\n' + TREE)
    assert config.safe_caps_w() == {"n1": 400, "n2": 400, "n3": 500, "n4": 500}
    assert config.safe_caps_w({"b": 2400})["n3"] == 300


def test_nodes_that_are_not_enforced_count_at_their_maximum():
    config = parse_config('mode = "enforce"\n' + TREE + '[[override]]\nmode = "observe"\nnodes = "n4"')
    assert config.safe_caps_w()["n3"] == (8000 - 4 * 700) // 12


def test_a_bad_or_half_saved_edit_keeps_the_old_config(tmp_path):
    path = tmp_path / "c.toml"
    path.write_text('mode = "enforce"')
    live = LiveConfig(path)
    for text in ("mode = oops", ""):
        path.write_text(text)
        assert not live.refresh()
        with pytest.raises(ConfigError):
            wait_for("the edit to settle", live.refresh, 10)
        assert (live.refresh(), live.current.mode) == (False, "enforce")
    path.write_text('mode = "off"\n[paths]\nrun = "/elsewhere"')
    wait_for("the edit to settle", live.refresh, 10)
    assert (live.current.mode, str(live.current.paths.run)) == ("off", "/run/slurm-power")
