"""From the clocks that an agent reads to the words of `job`."""

import random

import msgspec
import pytest

from slurm_power.agent.caps.reconcile import add_usage
from slurm_power.agent.caps.state import BootState, Claim
from slurm_power.cli.job import describe_slowness
from slurm_power.gpu.records import Clocks, Gpu
from slurm_power.history.records import LimitSpan, Usage
from slurm_power.recorder.job_report import job_report

IDLE, SETTING, POWER, HARDWARE, HEAT = 0x1, 0x2, 0x4, 0x8, 0x20
CAP = LimitSpan(400, "flag")


def at(mhz, reasons=POWER, utilization=100, top_mhz=1980):
    return Clocks(mhz=mhz, reasons=reasons, utilization=utilization, top_mhz=top_mhz)


SOUND, UNUSED = at(1500), at(345, IDLE, 0)


def ran(*phases, node="n1", attempt=0, every_s=1, draw_w=100):
    """Each phase is its seconds, its limit, and every GPU's clocks."""
    uuids = [f"{node}-{index}" for index in range(len(phases[0][2]))]
    claim = Claim(usage=Usage(job_id=1, attempt=attempt, node=node, uid=1, started_at=attempt, gpus=uuids))
    ledger = BootState(claims={1: claim})
    for seconds, claim.in_force, clocks in phases:
        gpus = [
            Gpu(index=i, uuid=uuids[i], limit_w=claim.in_force.watts, draw_w=draw_w, clocks=c)
            for i, c in enumerate(clocks)
        ]
        for _ in range(seconds // every_s):
            add_usage(ledger, gpus, ledger.counted_s + every_s)
    return msgspec.json.decode(msgspec.json.encode(claim.usage), type=Usage)


def report(*records):
    found = job_report("1", records, [], {})
    return found | {"words": "\n".join(describe_slowness(found))}


def lagging(*records):
    return [(gpu["node"], gpu["index"], gpu["cause"]) for gpu in report(*records)["lagging"]["gpus"]]


def test_every_limit_that_bound_on_any_node_is_named_and_no_other():
    dimmed, safe, free = LimitSpan(300, "dimmer", device="rpp1"), LimitSpan(250, "safe_cap"), [at(1980, 0)]
    found = report(
        ran((50, CAP, free), (20, dimmed, [SOUND]), (10, dimmed, free)),
        ran((70, CAP, free), (10, safe, [SOUND]), node="n2"),
        ran((5, dimmed, [SOUND]), node="n3", attempt=1),
    )
    assert [(b["source"], b["seconds"], b["nodes"]) for b in found["bound_by"]] == [
        ("dimmer", 25, "n[1,3]"),
        ("safe_cap", 10, "n2"),
    ]
    assert [(limit["seconds"], limit["bound_s"]) for limit in found["limits"]] == [(50, 0), (35, 25)]
    assert "Held at 300 W for 25.0 s on n[1,3], by dimmerd for rpp1." in found["words"]


def test_without_reasons_the_draw_tells():
    phase = (10, CAP, [at(1500, None)])
    assert [report(ran(phase, draw_w=watts))["limits"][0]["bound_s"] for watts in (395, 300)] == [10, 0]


@pytest.mark.parametrize(
    ("slow", "limit", "cause"),
    [
        (at(1000, HEAT), CAP, "thermal"),
        (at(700, 0x88), CAP, "power_brake"),
        (at(700, HARDWARE), CAP, "hardware"),
        (at(1000, SETTING), CAP, "setting"),
        (at(1200), CAP, "unknown"),
        (at(1000), LimitSpan(250, "safe_cap"), "limit"),
        (at(1000, HEAT, None), CAP, "thermal"),
    ],
)
def test_a_gpu_that_lags_those_of_other_nodes_is_named_with_its_cause(slow, limit, cause):
    records = ran((60, CAP, [SOUND, UNUSED, UNUSED])), ran((60, limit, [UNUSED, slow]), node="n2")
    assert lagging(*records) == [("n2", 1, cause)]
    assert ("--exclude=n2" in report(*records)["words"]) == (cause != "limit")


@pytest.mark.parametrize(
    "phases",
    [
        [(600, CAP, [SOUND, UNUSED, at(345, IDLE | HEAT, 0)])],
        [(600, CAP, [SOUND, SOUND, at(1100, top_mhz=1410)])],  # an older model
        [(600, CAP, [at(1980, 0), at(1980, 0), SOUND])],  # one rank has more work
        [(600, CAP, [SOUND, UNUSED]), (40, CAP, [SOUND, at(900, 0)])],  # used only to evaluate
        [(600, CAP, [SOUND, SOUND]), (4, CAP, [SOUND, at(700, HARDWARE)])],  # while clocks change
        [(10, CAP, [SOUND, at(900, 0)])],
        [(60, CAP, [SOUND, clocks]) for clocks in (at(None), SOUND, at(None))],
    ],
)
def test_sound_and_unused_gpus_are_not_blamed(phases):
    found = report(ran(*phases))
    assert (found["lagging"]["count"], [limit["source"] for limit in found["bound_by"]]) == (0, ["flag"])


def test_the_usual_spread_of_a_large_job_is_no_lag():
    chance = random.Random(1)
    records = [ran((40, CAP, [at(round(chance.gauss(1500, 50))) for _ in range(8)]), node=f"n{n}") for n in range(64)]
    assert lagging(*records) == []


def test_heat_that_passes_or_hits_all_is_a_slowdown_but_no_lag():
    found = report(ran((500, CAP, [at(1980, 0)] * 5), (60, CAP, [at(1200, HEAT)] * 5)))
    assert found["words"].startswith("n1 gpu0, n1 gpu1, n1 gpu2 and 2 more slowed for 60.0 s, by heat.")
    assert found["lagging"]["count"] == 0


def test_a_job_that_nothing_held_back_is_told_where_to_look():
    words = report(ran((90, CAP, [at(1980, 0), UNUSED])))["words"]
    assert words.startswith("No limit held it back, and no GPU lagged.\nn1 gpu1 did no work.")
    assert "at work for 10% of the time" in report(ran((90, CAP, [UNUSED]), (10, CAP, [at(1980, 0)])))["words"]


def test_what_was_not_watched_is_unknown_and_not_never():
    old = (
        b'{"job_id":1,"attempt":0,"node":"a","uid":1,"started_at":0,"limits":[{"watts":1,"source":"flag","seconds":9}]}'
    )
    for usage in (msgspec.json.decode(old, type=Usage), ran((600, CAP, [UNUSED]), every_s=600)):
        found = report(usage)
        assert (found["busy_share"], found["limits"][0]["bound_s"], "is not known" in found["words"]) == (
            None,
            None,
            True,
        )
