from msgspec.structs import replace

from slurm_power.history.power_packing import SeriesPoint
from slurm_power.recorder.status.model import Freshness
from slurm_power.web.page_data import KEPT_S, RecentSamples, join_series
from tests.web.campus import Campus


def at(*times, watts):
    return [SeriesPoint(time, watts, watts, 9, 9) for time in times]


def drawn(minutes, samples, is_close_up):
    points = join_series(at(*minutes, watts=1), at(*samples, watts=2), is_close_up=is_close_up)
    return [(point.time, point.draw_w) for point in points]


def test_samples_and_minutes_join_and_a_silence_is_a_gap():
    assert drawn([0, 60, 120], [110, 120], True) == [(0, 1), (60, 1), (110, 2), (120, 2), (128, None)]
    assert drawn([60], [110], True) == [(110, 2), (118, None)]
    assert drawn([60], [55, 125], True) == [(55, 2), (60, 1), (125, 2), (133, None)]
    assert drawn([0, 120], [170, 182], False) == [(0, 1), (60, None), (120, 1), (182, 2), (190, None)]
    assert drawn([], [0, 100], True) == [(0, 2), (8, None), (100, 2), (108, None)]
    assert drawn([], [], True) == []


def test_samples_are_bounded_and_nothing_stale_or_unknown_is_a_value():
    overview, samples = Campus(nodes=20, devices=2, dimmed=0, incidents=0).overview(), RecentSamples()
    unread = [replace(overview.devices[0], draw_w=None, cap_w=None)]
    repeated, stale = {"power": Freshness(age_s=3, is_stale=False)}, {"power": Freshness()}
    for time, changes in ((1, {}), (6, {}), (8, repeated), (20, stale), (KEPT_S + 2, {"devices": unread})):
        samples.add(replace(overview, time=time, **changes))
    assert samples.points("msb1")[1:] == [(KEPT_S + 1, None, None, 2_700_000, None)]
    assert [point.time for point in samples.points("rpp1-1")] == [5]
