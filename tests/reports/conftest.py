import json
import time
from types import SimpleNamespace

import pytest

from slurm_power.cli import report as report_cli
from slurm_power.cli.main import main
from slurm_power.history.store import Store
from slurm_power.recorder.queries import QueryHandler
from slurm_power.recorder.status.liveness import Liveness
from slurm_power.wire.messages import PageQuery, RpcResponse, decode, encode


@pytest.fixture(autouse=True)
def zone(monkeypatch):
    """Not UTC, and with summer time."""
    monkeypatch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
    time.tzset()
    yield
    monkeypatch.undo()
    time.tzset()


@pytest.fixture
def cli(capsys):
    def run(*arguments, status=0):
        with pytest.raises(SystemExit) as stop:
            main(["report", *map(str, arguments)])
        out, err = capsys.readouterr()
        assert stop.value.code == status, err
        if status:
            return " ".join(err.split())
        return json.loads(out, parse_constant=pytest.fail) if "--json" in arguments else out

    return run


@pytest.fixture
def recorder(tmp_path, monkeypatch):
    """The recorder's store and answers, behind the wire's encoding but no socket."""
    recorder = SimpleNamespace(store=Store(tmp_path / "history.sqlite"), private=set(), uid=1, questions=[])
    access = SimpleNamespace(hides=lambda kind, _: kind in recorder.private)
    answers = QueryHandler(recorder.store, access, Liveness(0), None)

    def ask(query):
        recorder.questions.append(query)
        return decode(encode(RpcResponse(data=answers(recorder, decode(encode(query), PageQuery)))), RpcResponse).data

    monkeypatch.setattr(report_cli, "_recorder", lambda: ask)
    return recorder
