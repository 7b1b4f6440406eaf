import asyncio
import contextlib
import logging
import subprocess
import sys
import threading

import psutil
import pytest

from slurm_power.meters import helper, poller
from slurm_power.meters.helper import source_for
from slurm_power.meters.poller import Poller
from slurm_power.meters.reading import MeterError
from tests.meters.servers import meter, power, secret_file, trickle, until


def polling(**meters):
    return contextlib.closing(Poller(meters, 0.1))


def helpers(parent=None):
    found = []
    for child in psutil.Process(parent).children():
        with contextlib.suppress(psutil.Error):
            if "slurm_power.meters.helper" in child.cmdline():
                found.append(child)
    return found


def test_a_slow_meter_delays_no_other_and_an_error_keeps_the_last_reading(web):
    stuck = {f"stuck{n}": web.redfish(trickle(b"HTTP/1.1 200"), "/stuck", timeout_s=3600) for n in range(3)}
    with polling(
        **stuck, late=web.redfish(trickle(b"HTTP/1.1 200"), "/late", timeout_s=0.2), a=web.redfish(power(100))
    ) as meters:
        first = until("a reading", lambda: meters.readings.get("a"))
        until("a later one", lambda: meters.readings["a"].taken_s > first.taken_s)
        assert "no whole answer" in until("the deadline", lambda: meters.errors.get("late"))
        web.pages["/m"] = power(0)
        assert "reads 0 W" in until("an error", lambda: meters.errors.get("a"))
        assert meters.readings["a"].watts == 100
        web.pages["/m"] = power(200) | {"PolyPhaseCurrentAmps": {f"Line{n}": {"Reading": n} for n in (1, 2, 3)}}
        until("the error to go", lambda: "a" not in meters.errors)
        assert (meters.readings["a"].watts, meters.readings["a"].amps) == (200, (1, 2, 3))
        assert (list(meters.readings), list(meters.errors)) == (["a"], ["late"])


@pytest.mark.parametrize(("upset", "cause"), [("kill", "ended"), ("suspend", "hung")])
def test_a_helper_that_dies_or_hangs_is_replaced(web, monkeypatch, upset, cause):
    monkeypatch.setattr(poller, "_MAX_SILENCE_S", 2)
    with polling(a=web.redfish(power(100))) as meters:
        until("a reading", lambda: meters.readings)
        until("earlier helpers to end", lambda: len(helpers()) == 1)
        getattr(helpers()[0], upset)()
        assert f"the process that reads it {cause}" in until("an error", lambda: meters.errors.get("a"))
        web.pages["/m"] = power(200)
        until("a new reading", lambda: meters.readings["a"].watts == 200 and not meters.errors)


def test_meters_are_shared_among_helpers_and_close_leaves_nothing(web, monkeypatch):
    monkeypatch.setattr(poller, "METERS_PER_HELPER", 2)
    until("earlier helpers to end", lambda: not helpers())
    with polling(), polling(**{f"m{n}": web.redfish(power(n), f"/{n}") for n in (1, 2, 3)}) as meters:
        meters.wait_for_all()
        assert {device: reading.watts for device, reading in meters.readings.items()} == {"m1": 1, "m2": 2, "m3": 3}
        assert len(helpers()) == 2
    Poller(meters.meters, 1).close()
    until("the end", lambda: not helpers() and "meters" not in [thread.name for thread in threading.enumerate()])


def test_a_helper_ends_with_a_caller_that_is_killed(web):
    web.pages["/m"] = power(1)
    script = (
        "import sys; from slurm_power.config.meters import RedfishMeter; from slurm_power.meters.poller import Poller;"
        "Poller({'a': RedfishMeter(type='redfish', url=sys.argv[1])}, 3600); sys.stdin.read()"
    )
    with subprocess.Popen([sys.executable, "-c", script, web.url + "/m"], stdin=subprocess.PIPE) as caller:
        until("a request", lambda: web.requests)
        (process,) = helpers(caller.pid)
        caller.kill()

    def has_ended():
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.status() == psutil.STATUS_ZOMBIE
        return True

    assert until("the helper to end", has_ended)


def test_no_secret_reaches_an_error_a_log_or_a_command_line(web, port, tmp_path, capfd, caplog):
    caplog.set_level(logging.DEBUG)
    web.login = "another"
    file = secret_file(tmp_path / "secret", "hunter2-hunter2")
    snmp = {"host": "127.0.0.1", "port": port, "preset": "apc-rpdu", "timeout_s": 0.2}
    with polling(
        redfish=web.redfish(power(1), username="me", password_file=file),
        prometheus=meter("prometheus", url=web.url, query="w", token_file=file),
        v2c=meter("snmp", community_file=file, **snmp),
        v3=meter("snmp", username="me", password_file=file, privacy_password_file=file, **snmp),
        modbus=meter("modbus", host="127.0.0.1", port=port, preset="schneider-iem3000"),
    ) as meters:
        meters.wait_for_all()
        shown = repr([meters.meters, meters.errors, [process.cmdline() for process in helpers()]])
    assert len(meters.errors) == 5
    assert [cause for cause in meters.errors.values() if "bug" in cause or "process" in cause] == []
    assert "hunter2" not in shown + caplog.text
    assert capfd.readouterr() == ("", "")


def test_no_exception_ends_a_loop_or_is_quoted(web, monkeypatch):
    class Panic(BaseException):
        pass

    surprises = [KeyError("hunter2"), Panic("hunter2")]

    def unlucky(settings):
        if surprises:
            raise surprises.pop(0)
        return source_for(settings)

    async def first_three():
        results = asyncio.Queue()
        task = asyncio.create_task(helper.poll_forever({"a": settings}, 0.01, lambda _, new: results.put_nowait(new)))
        found = [await asyncio.wait_for(results.get(), 60) for _ in range(3)]
        task.cancel()
        return found

    settings = web.redfish(power(412))
    monkeypatch.setattr(helper, "source_for", unlucky)
    *errors, reading = asyncio.run(first_three())
    assert [error.split(";")[0] for error in errors] == [f"reading it failed with {n}" for n in ("KeyError", "Panic")]
    assert reading.watts == 412


@pytest.mark.parametrize(("kind", "library"), [("snmp", "gufo"), ("modbus", "pymodbus")])
def test_a_missing_extra_gives_the_install_command(port, monkeypatch, kind, library):
    monkeypatch.delitem(sys.modules, f"slurm_power.meters.{kind}", raising=False)
    for name in [library, *(name for name in sys.modules if name.startswith(f"{library}."))]:
        monkeypatch.setitem(sys.modules, name, None)
    keys = {"preset": "apc-rpdu", "community_file": "/c"} if kind == "snmp" else {"preset": "schneider-iem3000"}
    with pytest.raises(MeterError, match=rf"EXTRAS={kind} ./install.sh, or .* pip install 'slurm-power\[{kind}\]'"):
        source_for(meter(kind, host="127.0.0.1", port=port, **keys))
