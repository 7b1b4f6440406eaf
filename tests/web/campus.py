"""A made-up cluster of any size on a bad day, answering as the recorder would."""

import math
import random
import time
from collections import defaultdict

import msgspec

from slurm_power.recorder.status import model as view
from slurm_power.recorder.status.problems import problems
from slurm_power.slurm import hostlist
from slurm_power.wire.messages import EventsQuery, OverviewQuery
from slurm_power.wire.rpc import NoResponseError

FRESH = view.Freshness(age_s=1, is_stale=False)
EVIDENCE = "NVRM: Xid (PCI:0000:18:00): 79, pid=4242, name=secret-model"


def _device(name, parent, budget_w, load):
    level = "over" if load > 1 else "limiting" if load >= 0.965 else "near" if load >= 0.9 else "ok"
    figures = {"budget_w": budget_w, "effective_w": budget_w, "draw_w": round(load * budget_w), "load": load}
    return view.DeviceView(
        name=name, parent=parent, **figures, rating=None, is_estimate=False, meter="ok", level=level, cap_w=610
    )


def _devices(count, draw):
    """Switchboards of ten panels, each with nine racks. One panel limits its jobs, and its last rack is over."""
    devices = []
    for number in range(count):
        board, place = divmod(number, 101)
        panel, rack = divmod(place - 1, 10)
        msb, rpp, load = f"msb{board + 1}", f"rpp{board + 1}-{panel + 1}", round(draw.uniform(0.6, 0.88), 3)
        load = {0: 0.969, 9: 1.02}.get(rack, load) if (board, panel) == (count // 202, 6) else load
        if not place:
            devices.append(_device(msb, None, 2_700_000, load))
        else:
            devices.append(_device(f"{rpp}-r{rack}", rpp, 32_000, load) if rack else _device(rpp, msb, 280_000, load))
    return devices


class Campus:
    def __init__(self, nodes=10_000, devices=3_000, dimmed=500, incidents=40):
        self.draw, self.asked, self.is_down, self.changes = random.Random(1), [], False, {}
        self._now, self._device_count, self._dimmed = time.time(), devices, dimmed
        names = [f"gpu{number:05}" for number in range(1, nodes + 1)]
        self._broken = self.draw.sample(names, incidents)
        health = dict.fromkeys(names[nodes // 3 :][: nodes // 300], "silent") | dict.fromkeys(names[-9:], "out")
        health |= dict.fromkeys(self._broken, "drained") | dict.fromkeys(self._broken[:3], "down")
        self._nodes = defaultdict(list, {state: [] for state in ("down", "drained", "silent", "out")})
        for name in names:
            self._nodes[health.get(name, "ok")].append(name)

    def __call__(self, query):
        self.asked.append(query)
        if self.is_down:
            raise NoResponseError("the recorder does not answer")
        if isinstance(query, OverviewQuery):
            return msgspec.to_builtins(self.overview())
        if isinstance(query, EventsQuery):
            events = [event for event in self._events() if query.incident in (None, event["event"])]
            return {"events": events[-query.limit :], "is_cut": False}
        return {"points": [self._point(minute) for minute in range(query.first, query.end)]}

    def _point(self, minute):
        draw_w = round(29_000 + 1500 * math.sin(minute / 3) + 700 * math.sin(minute / 40))
        return 60 * minute, draw_w, draw_w + 900, 32_000, min(700, round(700 - (draw_w - 29_000) / 20))

    def _incidents(self):
        for number, node in enumerate(self._broken, start=1):
            yield view.IncidentView(
                event=number,
                node=node,
                since=self._now - 600 * (len(self._broken) - number) - 40,
                code="xid79",
                summary="xid79 gpu3 off the bus",
                drain="ours",
                jobs={"restarted": 1},
                next=f"scontrol reboot {node}",
                returns_at=None,
                is_kept_out=False,
            )

    def _events(self):
        stages = {"detected_s": 0.1, "drained_s": 0.3, "restarted_s": 3.1}
        details = {"code": "xid79", "gpu_index": 3, "meaning": "off the bus", "evidence": EVIDENCE, "stages": stages}
        return [
            {"time": one.since + 0.3, "kind": "drain", "severity": "warning", "node": one.node, "job": None}
            | {"event": one.event, "summary": f"{one.node} drained: {one.summary}", "details": details}
            for one in self._incidents()
        ]

    def _job(self, number, device):
        who = {"job_id": number, "job": str(number), "name": f"pretrain-{number % 97}", "user": f"user{number % 41}"}
        caps = {"gpus": 8 * (1 + (9999 - number) % 64), "cap_w": 700, "limit_w": 610}
        return view.DimmedJob(**who, **caps, device=device, since=self._now - 300, is_observed=False)

    def overview(self):
        """The loads differ each time, as real ones do."""
        devices, nodes = _devices(self._device_count, self.draw), {k: v for k, v in self._nodes.items() if v}
        limiting = next((device.name for device in devices if device.level == "limiting"), None)
        overview = view.Overview(
            time=time.time(),
            mode="enforce",
            **dict.fromkeys(("power", "health", "slurm"), FRESH),
            devices=devices,
            dimmed=[self._job(9000 + number, limiting) for number in range(self._dimmed)],
            nodes={state: hostlist.fold(names) for state, names in nodes.items()},
            node_counts={state: len(names) for state, names in nodes.items()},
            incidents=list(self._incidents())[::-1],
            out_of_service=[view.OutOfService(nodes=hostlist.fold(nodes["out"]), reason="firmware", is_down=False)],
            daemons=[
                view.DaemonView(part=part, host="ctl1", state="up", heard_at=time.time(), version="1")
                for part in ("dimmerd", "watchdog", "prioritizer")
            ],
        )
        overview = msgspec.structs.replace(overview, **self.changes)
        return msgspec.structs.replace(overview, problems=problems(overview))
