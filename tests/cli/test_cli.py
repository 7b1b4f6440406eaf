import json

import pytest

from slurm_power.cli.job import describe_queue_position
from slurm_power.cli.main import main
from slurm_power.cli.output import Table
from slurm_power.setup.files import asset

SAMPLE = str(asset("etc/slurm-power.toml"))


@pytest.fixture
def run(capsys):
    def run(*arguments):
        with pytest.raises(SystemExit) as ended:
            main(list(map(str, arguments)))
        return ended.value.code, *capsys.readouterr()

    return run


@pytest.mark.parametrize(
    "arguments",
    [("--config", SAMPLE, "config", "check"), ("config", "check", "--config", SAMPLE), ("config", "check", SAMPLE)],
)
def test_config_check_prints_the_safe_caps(run, arguments):
    status, out, _ = run(*arguments, "--json")
    assert (status, json.loads(out)["schema"]) == (0, 1)
    assert json.loads(out)["safe_caps"] == [{"nodes": "gpu[01-32]", "cap_w": int((230e3 * 0.97 - 84e3) / 256)}]


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (("config", "check", "/nonexistent"), 1, "cannot read /nonexistent: No such file"),
        (("job", "12;ls"), 2, '"12;ls" is not a job id'),
        (("job", "\udcff"), 2, "not UTF-8"),
        (("events", "-w", "n[1-"), 2, "unmatched bracket"),
        (("events", "-S", "noonish"), 2, "is not a time"),
        (("curtail", "a", "--to", "80%", "--for", "soon"), 2, "is not a duration"),
        (("curtail", "--clear", "--to", "80%"), 2, "--clear takes no"),
        (("pause", "caps"), 2, '"caps" cannot be paused; name one of watchdog, prioritizer, dimmer'),
        (("pause", "--for", "0"), 2, "make it above 0"),
        (("pause", "watchdog", "--list"), 2, "--list takes no"),
        (("agent", "--node", "../x"), 2, "is not a name"),
        (("lab", "up", "--nodes", "0"), 2, "1<=x<=32"),
        (("nonsense",), 2, "No such command"),
    ],
)
def test_bad_input_gets_a_message_on_stderr(run, arguments, status, message):
    ended, out, err = run(*arguments)
    assert (ended, out) == (status, "")
    assert message in err


def test_config_check_warns_of_a_standby_that_cannot_take_over(run, tmp_path):
    (tmp_path / "c.toml").write_text('[controller]\nhosts = "a,b"')
    status, out, _ = run("config", "check", tmp_path / "c.toml")
    assert (status, "on a act" in out, "set `[paths] shared`" in out) == (0, True, True)


def test_an_admin_makes_the_key(run, tmp_path):
    config = tmp_path / "c.toml"
    config.write_text(f'[paths]\nkey = "{tmp_path}/key"')
    assert "does not exist; run `slurm-power install`" in run("recorder", "--config", config)[2]
    assert run("config", "key", "--config", config)[0] == 0
    assert (tmp_path / "key").stat().st_mode & 0o777 == 0o600


def test_a_backup_into_a_missing_folder_makes_no_file_of_that_name(run, tmp_path):
    status, _, err = run("backup", f"{tmp_path}/backups/", "--config", SAMPLE)
    assert (status, f"there is no folder {tmp_path}/backups/; make it first" in err) == (1, True)


@pytest.mark.parametrize(("limit_s", "basis"), [(3600, "which is its time limit"), (None, "as it has no time limit")])
def test_a_pending_job_is_not_said_to_have_a_time_limit_that_it_lacks(limit_s, basis):
    numbers = "time place policy_place jobs gpus priority site_factor predicted_s waited_s backlog_s"
    queue = dict.fromkeys(numbers.split(), 1) | dict.fromkeys(("reason", "policy", "rule", "set_by", "partitions"), "")
    lines = describe_queue_position("7", queue | {"time_limit_s": limit_s, "predicted_from": "time limit"})
    assert f"Expected  to run 1.0 s, {basis}" in lines


def test_a_table_lines_up_wide_characters_and_combining_accents(capsys):
    Table(("NAME", "GPUS")).print([("训练任务", 8), ("e\u0301", 4)])
    assert capsys.readouterr().out == "NAME      GPUS\n训练任务  8\ne\u0301         4\n"
