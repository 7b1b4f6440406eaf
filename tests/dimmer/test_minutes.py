"""From dimmerd's decisions through the history to `headroom`."""

from types import SimpleNamespace

import numpy as np
import pytest

from slurm_power.dimmer.reporting import MinuteSummarizer
from slurm_power.errors import SlurmPowerError
from slurm_power.history import store as power_table
from slurm_power.history.power_packing import MinuteDraws, pack_draws, pack_names, unpack_draws
from slurm_power.history.records import PowerMinute, Record
from slurm_power.history.store import Store
from slurm_power.planning.headroom.from_history import fetch_draws
from slurm_power.recorder.queries import answer_power
from slurm_power.wire.messages import RpcResponse, decode, encode
from slurm_power.wire.rpc import Caller
from tests.dimmer.hall import Hall, device, hardware, panel


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "history.sqlite")


def fetched(store, hall, hides=False):
    access = SimpleNamespace(hides=lambda kind, uid: hides)

    def ask(query):
        return decode(encode(RpcResponse(data=answer_power(store, access, Caller(9, "ada"), query))), RpcResponse).data

    return fetch_draws(ask, hall.config.tree, 0, 1e6)


def record(hall, minutes, store, seconds):
    for found in hall.run(seconds, lambda: minutes.note(hall.controller.devices, hall.now_s)):
        store.add(decode(encode(minute), Record) for minute in found)


def minute_of(number, names=("a",)):
    watts = np.full(len(names), 1000.0 + number)
    return PowerMinute(minute=number, names=pack_names(names), figures=pack_draws(MinuteDraws(watts, watts, watts < 0)))


def test_minutes_keep_the_p70_and_the_peak_through_a_change_of_the_tree(store):
    hall = Hall(hardware("n[1-2]"), device("a", 9000, "n1"), device("b", 9000, "n2", more=""))
    minutes = MinuteSummarizer()
    hall.start(1, "n1", wants_w=300)
    for watts, seconds in ((300, 50), (500, 26), (700, 4), (300, 31)):
        hall.want(1, watts)
        record(hall, minutes, store, seconds)
    hall.reload(hall.text.replace("[[device]]", device("new", 9000, more="") + "[[device]]", 1))
    record(hall, minutes, store, 60)
    draws = fetched(store, hall)
    assert draws.times_s.tolist() == [0, 60, 120]
    assert (draws.p70_w[1].tolist(), draws.peak_w[1, 1:].tolist()) == ([1400, 2200, 1400], [3000, 1400])
    assert (draws.estimated.tolist(), draws.peak_w[2, 1]) == ([1, 0, 3], 580)
    assert np.isnan(draws.peak_w[0, :2]).all()


def test_pages_join_up_and_private_data_holds(store, monkeypatch):
    monkeypatch.setattr(power_table, "_PAGE_BYTES", 200)
    with pytest.raises(SlurmPowerError, match="the history has no power"):
        fetched(store, hall := panel(9000))
    store.add(map(minute_of, [*range(20), 5]))
    assert fetched(store, hall).peak_w[0].tolist() == list(range(1000, 1020))
    with pytest.raises(SlurmPowerError, match="PrivateData"):
        fetched(store, hall, hides=True)
    store.add([PowerMinute(minute=20, names=pack_names(["a"]), figures=b"x")])
    with pytest.raises(SlurmPowerError, match="damaged"):
        fetched(store, hall)


def test_the_history_is_bounded_by_age_and_by_size(store):
    store.add([minute_of(0, ["old"]), *map(minute_of, range(1, 100))])
    store.power.forget_before(600)
    assert store.power.page(0, 999)["rows"][0][0] == 10
    power_table.PowerTable(store._db, max_bytes=700).forget_before(0)
    assert [row[0] for row in store.power.page(0, 999)["rows"]] == list(range(90, 100))
    assert store._db.execute("SELECT count(*) FROM power_names").fetchone() == (1,)


def test_figures_keep_their_precision_from_a_node_to_a_campus():
    watts = np.append(np.geomspace(1, 1e9, 500), np.nan)
    back = unpack_draws(pack_draws(MinuteDraws(watts, watts, watts > 1e4)), len(watts))
    np.testing.assert_allclose(back.peak_w, watts, rtol=5e-4)
    assert (back.is_estimate == (watts > 1e4)).all()
