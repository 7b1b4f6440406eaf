"""For each safety rule in without/rules.py, a short run that needs it, and the promises that break without it."""

from typing import NamedTuple

from tests.chaos import upsets
from tests.chaos.plan import scripted
from tests.chaos.storm import Storm, report
from tests.chaos.stream import Request
from tests.chaos.world import world_in

_PEACE_S = 150


class Trial(NamedTuple):
    breaks: set[str]
    jobs: list[Request]
    script: list[tuple]  # from and until when, what, and to whom
    has_fence: bool = True
    peace_s: float = _PEACE_S  # without the rule


def _on(nodes, seconds, **fields):
    return Request(seconds, options=(f"--nodelist={nodes}",), **fields)


# On an empty cluster, the first job gets n1.
_XID = 8, 20, upsets.break_node, "n1", "xid79"
_CURTAILED = 3, 45, upsets.curtail, "rpp1", 80
TRIALS = {
    "safe-cap": Trial({"budget"}, [Request(45, nodes=4)], [_CURTAILED, (10, 40, upsets.kill, "dimmerd")]),
    "meter": Trial({"budget"}, [Request(50, nodes=2)], [(0, 50, upsets.upset_meter, "rpp1", "20%-low")]),
    "same-cap": Trial({"one cap"}, [Request(45, nodes=4)], [_CURTAILED]),
    "epilog": Trial({"cap left"}, [Request(4, cap_w=300)], [(3, 4, upsets.tease_node, "n1", "xid13")], peace_s=25),
    "rescue": Trial({"lost"}, [Request(15, manner="crashes")], [(4, 11, upsets.stop, "watchdog"), _XID]),
    "ended": Trial({"rerun"}, [Request(1, manner="fails")], [_XID]),
    "has-gpu": Trial({"requeue"}, [Request(20, gpus=0)], [_XID]),
    "probe": Trial({"requeue"}, [Request(45)], [(6, 45, upsets.cut_off, "agent:n1")]),
    "fence": Trial({"one writer"}, [Request(50)], [(6, 50, upsets.lose_node, "n1", "daemons-killed")]),
    "suspend": Trial({"one writer"}, [Request(60)], [(12, 60, upsets.lose_node, "n1", "cable-cut")], has_fence=False),
    "drain": Trial(
        {"undrained", "broken node"},
        [Request(25, nodes=4, gpus=0), Request(3, nodes=4, gpus=0, dependency="afterok")],
        [(5, 35, upsets.break_node, "n1", "xid79")],
    ),
    "return": Trial({"drain"}, [], [(2, 8, upsets.break_node, "n1", "xid79")]),
    "tidy": Trial({"boost left", "reservation left"}, [Request(35, nodes=2)], [_XID]),
    "in-time": Trial({"dependent"}, [Request(20, manner="crashes"), Request(1, gpus=0, dependency="afterany")], [_XID]),
    "prolog": Trial({"prolog"}, [_on("n1", 20)], [(12, 62, upsets.lose_node, "n1", "power-loss")]),
}


def broken_by(rule, folder, *, is_kept):
    """The promises that break in its trial. Without the rule, that ends as soon as its own have."""
    trial, first_job_id = TRIALS[rule], 800_000 + 200 * list(TRIALS).index(rule) + 100 * is_kept
    with world_in(folder, first_job_id, "" if is_kept else rule, has_fence=trial.has_fence) as world:
        storm = Storm(world, [trial.jobs], until_broken=None if is_kept else trial.breaks)
        storm.run(scripted(*trial.script), _PEACE_S if is_kept else trial.peace_s)
        print(report(world))
    return world.judge.breaches.promises
