import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from slurm_power.cli.status_screen import TopData, elapsed, status_screen, top_screen
from slurm_power.recorder.status.model import DeviceView, DimmedJob, Freshness, Overview, Problem

FRESH = Freshness(age_s=1, is_stale=False)
EVENT = {"time": 0, "kind": "drain", "severity": "warning", "node": "n1", "summary": "n1 drained\x1b[2J"}


def busy(problems=0, devices=0, jobs=0, name="llama"):
    power = {"parent": None, "budget_w": 1000, "effective_w": 1000, "rating": None, "is_estimate": False}
    power |= {"meter": "ok", "level": "ok"}
    cut = {"user": "ann", "gpus": 8, "cap_w": 700, "limit_w": 500, "device": "d0", "since": 0, "is_observed": False}
    words = {"severity": "warning", "kind": "drain", "done": "moved", "next": "reboot"}
    return Overview(
        time=100,
        mode="enforce",
        power=FRESH,
        slurm=FRESH,
        problems=[Problem(what=f"trouble {n} " + "is long " * 12, **words) for n in range(problems)],
        devices=[DeviceView(name=f"d{n}", draw_w=n, load=n / 1000, **power) for n in range(devices)],
        dimmed=[DimmedJob(job_id=n, job=str(n), name=name, **cut) for n in range(jobs)],
        nodes={"ok": "n[1-4]"},
        node_counts={"ok": 4},
    )


def text(lines):
    return "\n".join(line.plain for line in lines)


@settings(max_examples=60)
@given(st.integers(0, 30), st.integers(0, 40), st.integers(0, 40), st.integers(60, 200), st.integers(16, 70))
def test_it_fits_one_screen_and_the_worst_problem_keeps_its_next_step(problems, devices, jobs, width, height):
    lines = status_screen(busy(problems, devices, jobs, "模型" * 40), width, height)
    assert len(lines) <= height
    assert max(line.cell_len for line in lines) <= width
    assert ("next: reboot" in text(lines)) == bool(problems)
    assert text(lines).count("trouble") == problems or "more problems" in text(lines)


def test_a_pipe_gets_the_fullest_devices_and_all_gets_every_row():
    overview = busy(devices=900, jobs=7)
    folded = text(status_screen(overview))
    assert ("d899 " in folded, "d1 " in folded) == (True, False)
    assert ("more devices: 895" in folded, "more jobs: 2" in folded) == (True, True)
    whole = text(status_screen(overview, 80, 24, is_whole=True))
    assert (whole.count("1000 W"), whole.count("llama"), "more" in whole) == (900, 7, False)


@pytest.mark.parametrize("name", ["\x1b[2J", "\x9b2J", "\x1b]0;x\x07", "a\rb\nc", "\u202eevil", "[red]x[/blink]"])
def test_a_jobs_name_stays_text(name):
    lines = status_screen(busy(jobs=1, name=name))
    assert all(line.plain.isprintable() for line in lines)
    assert name.encode("unicode_escape").decode() in text(lines)


def test_a_view_that_private_data_cuts_does_not_vouch_for_the_rest():
    first = status_screen(replace(busy(), hidden=["jobs"]))[0]
    assert (first.plain.startswith("Nothing that you may see"), "green" in repr(first)) == (True, False)


def test_old_figures_are_marked_and_lose_their_colour():
    lines = status_screen(replace(busy(devices=1), power=Freshness(age_s=75)))
    assert "STALE by 00:01:15" in text(lines)
    assert "green" not in repr(next(line for line in lines if line.plain.startswith("d0")))


@pytest.mark.parametrize(("error", "now_s"), [("the recorder does not answer", 1), (None, 9)])
def test_top_stops_saying_that_all_is_well_when_the_recorder_is_gone_or_hangs(error, now_s):
    calm = busy(devices=1)
    fresh = text(top_screen(TopData(calm, [EVENT], 5), 80, 24, 1))
    assert ("Nothing needs attention" in fresh, r"n1 drained\x1b[2J" in fresh) == (True, True)
    stale = text(top_screen(TopData(calm, [EVENT], 5, error), 80, 24, now_s))
    assert (stale.startswith("STALE"), "Nothing needs" in stale, "d0" in stale) == (True, False, True)


@pytest.mark.parametrize(("width", "height"), [(1, 1), (2, 2), (10, 5), (30, 9), (300, 100)])
def test_top_fills_a_terminal_of_any_size_exactly(width, height):
    for data in TopData(), TopData(busy(9, 9, 9), [EVENT] * 50), TopData(busy(9, 9, 9), error="gone"):
        lines = top_screen(data, width, height, 0)
        assert len(lines) == height
        assert max(line.cell_len for line in lines) <= width


def test_times_are_as_in_sacct():
    assert [elapsed(s) for s in (-1, 61, 90_061)] == ["00:00:00", "00:01:01", "1-01:01:01"]
