import gzip
from datetime import UTC

import numpy as np
import pytest

from slurm_power.errors import SlurmPowerError
from slurm_power.inputs.dates import parse_zone
from slurm_power.inputs.series import read
from slurm_power.inputs.series.read import SeriesOptions, read_recording
from slurm_power.inputs.series.series import Recording, Series, TimeGrid
from slurm_power.percentiles import percentiles
from tests.planning.recordings import START

T = START
TWO_NODES = {"a": [(T, 4500), (T + 2, 4600)], "b": [(T, 1250), (T + 2, 1300)]}
IN_UTC = SeriesOptions(zone=UTC)


@pytest.fixture
def recording(tmp_path):
    def of(text, options=IN_UTC):
        (tmp_path / "p.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_recording(tmp_path / "p.csv", options)

    return of


def samples_of(recording):
    return {s.name + s.part: list(zip(s.times_s.tolist(), s.watts.tolist(), strict=True)) for s in recording.series}


LONG = f"node,time,watts\na,{T},4500\nb,{T},1250\na,{T + 2},4600\nb,{T + 2},1300\n"


@pytest.mark.parametrize(
    "text",
    [
        LONG,
        LONG + f"a,{T + 3},inf\nb,{T + 3},nan\nb,-5,1\n",
        gzip.compress(LONG.encode(), mtime=0),
        LONG.replace("\n", "\r\n").encode("utf-16"),
        LONG + LONG + ",,\n# the end\nTotal,,11650\n",
        f"Host,Power (W),t_ms\nb,1300,{T + 2}000\na,4600,{T + 2}000\na,4500,{T}000\nb,1250,{T}000",
        "\ufeffPanel export\n\nTime;a (kW);b (kW)\n01.03.2026 08:00:00;4,5;1,25\n01.03.2026 08:00:02;4,6;1,3\n",
        '"Time","a","b"\n2026-03-01 08:00:00,4.50 kW,1250 W\n2026-03-01 08:00:02,4.60 kW,"1,300.0 W"\n',
        "time,a_w,b_kw,total,Volts\n2026-03-01T09:00:00.000+01:00,4500,1.25,1,230\n2026-03-01T08:00:02Z,4600,1.3,1,230",
        "Date,Time,a,b\n2026/03/01,08:00:00.000,4500,1250\n2026/03/01,08:00:02.000,4600,1300\n",
        "time\ta\tb\ns\tkW\tmW\n" + f"{T}\t4.5\t1250000\n{T + 2}\t4.6\t1300000\n",
        "time,a,b\n46082.3333333333,4500,1250\n46082.3333564815,4600,1300\n",
        f"time,a,b\n{T},4500,1250\n{T + 1},0,n/a\n{T + 2},4600,1300\n{T + 3},,-1\n{T + 4},65535,\n",
    ],
)
def test_every_layout_reads_alike(recording, text):
    assert samples_of(recording(text)) == TWO_NODES


@pytest.mark.parametrize(
    ("period_s", "high_w", "kept"), [(1, [9000], 0), (1, [65535] * 3, 0), (1, [9000] * 3, 3), (900, [9000], 1)]
)
def test_a_spike_is_a_gap_but_an_idle_panels_busy_spell_is_not(recording, period_s, high_w, kept):
    rows = (f"{T + period_s * i},{watts}\n" for i, watts in enumerate([1200] * 200 + high_w + [1200] * 200))
    (series,) = recording("time,watts\n" + "".join(rows)).series
    assert (series.watts > 1200).sum() == kept


def test_local_times_that_come_twice_point_to_the_time_zone(tmp_path):
    rows = (f"2026-06-25 02:{minute:02}:00,{watts}\n" for watts in (4000, 5000) for minute in range(60))
    (tmp_path / "p.csv").write_text("time,watts\n" + "".join(rows))
    with pytest.raises(SlurmPowerError, match="if the clocks went back, give --timezone"):
        read_recording(tmp_path / "p.csv", SeriesOptions())


def test_a_column_with_no_readings_is_named(recording):
    assert "b has no readings" in " ".join(recording("time,a,b\n1,4500,\n2,4600,0\n").notes)


def test_a_meter_takes_the_total_and_supplies_stay_apart(recording):
    assert samples_of(recording("time,L1,L2,Total\n1,1,2,3\n", SeriesOptions(wants_total=True))) == {"": [(1, 3)]}
    assert samples_of(recording("node,psu,time,watts\na,0,1,10\na,1,1,20\n")) == {"a0": [(1, 10)], "a1": [(1, 20)]}


def test_zones_come_from_the_option_or_the_heading_and_a_repeated_hour_is_dropped(recording):
    rows = "2026-10-25 01:30:00,5\n2026-10-25 02:30:00,6\n2026-10-25 03:30:00,7\n"
    berlin = SeriesOptions(zone=parse_zone("Europe/Berlin"))
    for found in (
        recording("time,watts\n" + rows, berlin),
        recording("time (Europe/Berlin),watts\n" + rows, SeriesOptions()),
    ):
        assert samples_of(found) == {"": [(1_792_884_600, 5), (1_792_884_600 + 3 * 3600, 7)]}
        assert "the clocks repeat" in found.notes[-1]
    month_first = SeriesOptions(zone=parse_zone("-07:00"), is_day_first=False)
    assert samples_of(recording("time,watts\n03/01/2026 1:00 AM,5\n", month_first)) == {"": [(T, 5)]}


def test_a_few_bad_rows_are_named_and_left_out(recording):
    found = recording("time,watts\n" + "".join(f"{n},100\n" for n in range(20)) + "20,ERR\n5,110\n")
    assert (found.samples, found.series[0].watts[5]) == (20, 105)
    assert 'line 22: watts "ERR"' in " ".join(found.notes)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "is empty"),
        ("a,1,4500\n", "no column is headed time"),
        ("node,time,volts,amps\na,1,230,3\n", "no column is headed watts"),
        ("time,Power (kVA)\n1,5\n", "not a unit of real power"),
        ("time,power_mw\n1,5\n", "not a unit of real power"),
        ("time,a,a\n1,5,6\n", 'two columns are headed "a"'),
        ("time,watts\n", "has no readings"),
        ("time,watts\n01/02/2026 08:00,5\n", ":2: .*day or the month first.*--dates"),
        ("time;watts\n1;1,234\n", ":2: .*could be 1.234 or 1234"),
        ("time,watts\n2026-03-01 08:00,5\n2026-03-01 08:01Z,5\n", ":3: .*in one way"),
        ("time,watts\n" + "soon,5\n" * 10, ':2: time "soon": 10 of 10'),
        ("time,watts\n1,5\n1,6\n2,5\n2,7\n", "two different readings"),
        ("time (Mars),watts\n1,5\n", "no zone"),
    ],
)
def test_bad_input_is_explained(recording, text, words):
    with pytest.raises(SlurmPowerError, match=words):
        recording(text, SeriesOptions())


def test_too_many_samples_are_refused(recording, monkeypatch):
    monkeypatch.setattr(read, "MAX_SAMPLES", 3)
    with pytest.raises(SlurmPowerError, match="more than 3 samples"):
        recording(LONG)


def test_a_missed_sample_is_bridged_a_gap_is_not_and_fast_samples_are_averaged():
    slow = Series("", "", np.array([0.5, 1.5, 2.5, 4.6, 5.5, 6.5, 12.5]), np.arange(1.0, 8))
    expected = [1, 2, 3, 3, 4, 5, 6, *[np.nan] * 5, 7, np.nan]
    np.testing.assert_array_equal(TimeGrid(0, 1, 14).sampled(slow), expected)
    assert TimeGrid(0, 1, 2).sampled(Series("", "", np.arange(8) / 4, np.arange(8.0))).tolist() == [1.5, 5.5]


def test_a_stray_date_is_refused_quickly():
    with pytest.raises(SlurmPowerError, match="look for a wrong date"):
        TimeGrid.of(Recording("p", [Series("", "", np.array([0, T, T + 1, T + 2.0]), np.ones(4))], []))


def test_percentiles_equal_numpys():
    rows = np.random.default_rng(1).random((50, 9))
    rows[:, 1:][rows[:, 1:] < 0.3] = np.nan
    np.testing.assert_allclose(percentiles(rows, (1, 70, 100)), np.nanpercentile(rows, (1, 70, 100), axis=1).T)
