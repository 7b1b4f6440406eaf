"""The recorder as a process, the `notify` command, its config and doctor's check."""

import contextlib
import json
import os
import subprocess
import sys

import pytest

from slurm_power.cli.main import main
from slurm_power.config.load import ConfigError, load_config, parse_config
from slurm_power.history.spool import Spool
from slurm_power.recorder.notify.backlog import backlog_file, backlog_folder
from slurm_power.setup.doctor.endpoints import inspect_targets
from slurm_power.wire.key import create_key
from slurm_power.wire.messages import encode
from tests.meters.servers import free_port, until
from tests.recorder.targets import SECRET, Hook, as_toml, event, target


def write_config(folder, *targets):
    create_key(folder / "key")
    paths = "".join(f'{name} = "{folder / name}"\n' for name in ("key", "state", "run"))
    ports = f"recorder_port = {free_port()}\nquery_port = {free_port()}\n"
    path = folder / "slurm-power.toml"
    path.write_text(f'[paths]\n{paths}[controller]\n{ports}[slurm]\nbin = "{folder}"\n' + as_toml(*targets))
    return path


@pytest.fixture
def notify(capsys, tmp_path):
    def run(*arguments):
        with pytest.raises(SystemExit) as ended:
            main(["notify", "--config", str(tmp_path / "slurm-power.toml"), *arguments])
        return ended.value.code, "".join(capsys.readouterr())

    return run


@contextlib.contextmanager
def python(log_path, *arguments, is_journal=True):
    with log_path.open("a") as log:
        status = os.fstat(log.fileno())
        environment = os.environ | {"JOURNAL_STREAM": f"{status.st_dev}:{status.st_ino if is_journal else 0}"}
        with subprocess.Popen([sys.executable, *arguments], stderr=log, env=environment) as process:
            try:
                yield process
            finally:
                process.kill()


def test_a_killed_recorder_delivers_what_was_pending_in_order(hook, tmp_path, notify):
    one, log = target(tmp_path, hook.url), tmp_path / "log"
    path = write_config(tmp_path, one)
    saved, spool = backlog_file(backlog_folder(load_config(path)), one), Spool(tmp_path / "state/recorder/spool")
    recorder = (log, "-m", "slurm_power", "recorder", "--config", path)
    for news in (event("drain", node="n1"), event("drain", node="n2"), event("undrain", node="n1")):
        spool.put(encode(news))
    hook.status, hook.headers = 503, {"Bad Header": "which urllib3 would log with the URL"}
    with python(*recorder):
        until("a failed delivery", lambda: saved.load().failures and saved.load().waiting() == 3)
    (state,) = json.loads(notify("--json")[1])["targets"]
    assert (state["waiting"], [alert["key"] for alert in state["open"]]) == (3, ["drain/n2"])
    assert "HTTP 503" in notify()[1]
    assert "HTTP 503" in list(inspect_targets(load_config(path)))[-1].message
    assert notify("--resolve", "drain/n9")[0] == 1
    assert notify("--resolve", "drain/n2")[0] == 0

    hook.status = 200
    with python(*recorder):
        until("the deliveries", lambda: len(hook.accepted) >= 4)
    expected = [(status, f"drain/{node}") for status in ("firing", "resolved") for node in ("n1", "n2")]
    assert [(body["status"], body["key"]) for body in hook.accepted] == expected
    assert "<3>ERROR notify ops: will try again: it answered HTTP 503" in log.read_text()
    assert SECRET not in log.read_text()


RECORD = """
import pathlib, sys
import slurm_power.agent.daemon, slurm_power.recorder.client, slurm_power.cli.notify
from slurm_power.history.records import Event
from slurm_power.service.daemon import Daemon
from slurm_power.service.daemon import start_logging
assert not {"aiohttp", "httpx", "requests"} & set(sys.modules)
start_logging()
daemon = Daemon("watchdog", pathlib.Path(sys.argv[1]))
for kind in ("brake", "drain", "restart"):
    daemon.record(Event(kind=kind, summary="a\\n<0>b"))
"""


@pytest.mark.parametrize("is_journal", [True, False])
def test_events_reach_the_journal_with_their_priority(tmp_path, is_journal):
    with python(tmp_path / "log", "-c", RECORD, write_config(tmp_path), is_journal=is_journal) as process:
        assert process.wait(60) == 0
    starts = [line.split()[0] for line in (tmp_path / "log").read_text().splitlines()]
    if is_journal:
        assert starts == ["<2>CRITICAL", "<4>WARNING", "<6>INFO"]
    else:
        assert [start[0].isdigit() for start in starts] == [True] * 3


def test_the_test_says_what_each_target_did(hook, tmp_path, notify):
    with Hook() as broken:
        broken.status = 403
        pager, chat = target(tmp_path, hook.url, "pagerduty", "pager"), target(tmp_path, broken.url, "slack", "chat")
        write_config(tmp_path, chat, pager)
        status, output = notify("--test")
    assert (status, SECRET in output) == (1, False)
    assert [" ".join(line.split()[:6]) for line in output.splitlines()[1:]] == [
        "chat slack it answered HTTP 403",
        "pager pagerduty accepted",
    ]
    assert [body["event_action"] for body in hook.accepted] == ["trigger", "resolve"]
    status, output = notify("--test", "pager", "--json")
    assert (status, json.loads(output)["targets"]) == (0, [{"name": "pager", "type": "pagerduty", "error": None}])
    assert notify("--test", "pagr") == (1, 'slurm-power: no target is named "pagr"; use chat, pager\n')
    assert "on the host where the recorder runs" in notify()[1]


def test_doctor_finds_bad_secrets_and_kinds(tmp_path, port):
    url = f"https://127.0.0.1:{port}"
    names = ("good", "open", "gone", "text", "short")
    targets = {name: target(tmp_path, url, "pagerduty", name) for name in names}
    targets["open"].url_file.chmod(0o644)
    targets["gone"].url_file.unlink()
    targets["text"].url_file.write_text(SECRET)
    targets["short"].routing_key_file.write_text(SECRET[:20])
    plain = target(tmp_path, url.replace("https", "http"), name="plain")
    kinds = target(tmp_path, url, name="kinds", kinds="drain, undrain, drian, dim")
    found = list(inspect_targets(load_config(write_config(tmp_path, *targets.values(), plain, kinds))))
    expected = [
        ("fault", "open", "run chmod 600"),
        ("fault", "gone", "correct url_file"),
        ("fault", "text", "write it like https://"),
        ("fault", "short", "put the key of an Events API v2 integration"),
        ("warning", "plain", "use an https:// URL"),
        ("fault", "kinds", "did you mean drain?"),
        ("fault", "kinds", 'set min_severity = "info"'),
    ]
    for finding, (level, name, fix) in zip(found, expected, strict=True):
        assert (finding.level, finding.message.split(":")[0], finding.fix[: len(fix)]) == (level, name, fix)
    assert SECRET[:20] not in repr(found)


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        (f'type = "Slack"\nurl = "127.0.0.1/{SECRET}"', "name that in url_file"),
        (f'type = "json"\nurl = "http://127.0.0.1/?token={SECRET}"', "name that in url_file"),
        (f'type = "json"\nurl_file = "https://127.0.0.1/{SECRET}"', "put the secret in a root-only file"),
        (f'type = "pagerduty"\nrouting_key = "{SECRET}"', "name that in routing_key_file"),
        ('type = "pagerduty"', "pagerduty needs routing_key_file"),
        ('type = "slack"', "slack needs url_file"),
        ('type = "json"\nurl_file = "/a"\nresend_s = 5', "resend_s is for alertmanager"),
        ('type = "json"\nurl_file = "/a"\nmin_severity = "page"', 'min_severity: "page" is not allowed'),
        ('type = "json"\nurl_file = "/a"\n[[notify]]\nname = "a"\ntype = "slack"\nurl_file = "/b"', 'are named "a"'),
    ],
)
def test_mistakes_in_the_config_show_no_secret(keys, said):
    with pytest.raises(ConfigError, match=r"^config:\d+: notify") as caught:
        parse_config(f'[[notify]]\nname = "a"\n{keys}\n')
    assert said in str(caught.value)
    assert SECRET[:10] not in str(caught.value)
