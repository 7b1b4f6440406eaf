"""A small hall around the real controller: agents that obey at once, and meters that read true."""

from dataclasses import dataclass
from types import SimpleNamespace

from msgspec import json

from slurm_power.agent.caps.limits import ignores_limit
from slurm_power.config.load import parse_config
from slurm_power.dimmer import curtail
from slurm_power.dimmer.controller import Controller, SavedState
from slurm_power.meters.reading import MeterReading
from slurm_power.wire.messages import CurtailRequest, GpuReport, PowerReport

IDLE_W = 70
METER = 'meter = { type = "redfish", url = "http://127.0.0.1/" }'


def hardware(nodes, gpus=4, gpu_max=700, overhead=300):
    return f'[[hardware]]\nnodes = "{nodes}"\ngpus = {gpus}\ngpu_max = {gpu_max}\noverhead = {overhead}\n'


def device(name, usable_w, nodes=None, more=METER):
    """`usable_w` is what it may draw at the 97% trigger."""
    hung = f'nodes = "{nodes}"\n' if nodes else ""
    return f'[[device]]\nname = "{name}"\nbudget = {(usable_w + 0.01) / 0.97:.3f}\n{hung}{more}\n'


@dataclass
class Gpu:
    max_w: int
    limit_w: int
    lease_w: int
    cap_w: int
    job_ids: tuple = ()
    het_ids: tuple = ()
    attempt: int = 0
    tier: str = "normal"
    curve: str = ""
    wants_w: float = IDLE_W
    share_of_limit: float = 1.0  # how near its limit it gets
    leak: float = 0  # how much of a cut it ignores
    error_w: float = 0  # in its own reading
    refuses: bool = False
    has_lease: bool = False

    @property
    def draw_w(self):
        return min(self.wants_w, self.limit_w * self.share_of_limit + self.leak * (self.max_w - self.limit_w))


class Hall:
    def __init__(self, *tables, dimmer="", mode="enforce", node_w=200, is_proven=True, warm_s=10):
        self.text = f'mode = "{mode}"\n[dimmer]\n{dimmer}\n' + "".join(tables)
        self.config = parse_config(self.text)
        self.tree, self.node_w = self.config.tree, node_w
        self.now_s, self.events, self.requeues, self.held = 0, [], [], frozenset()
        self.silent, self.loses_leases, self.extra_w = set(), set(), {}
        self.is_slow, self._pending = False, {}  # A slow agent takes its lease every 3 s, as it reports.
        self.is_late = False  # A late agent reports just after each decision, and from a job's prolog.
        self.meters = {}  # by device, a function from the true watts to a reading or None
        self.gpus, self._over, self.has_primary = {}, {}, False
        for node, safe_w in self.config.safe_caps_w().items():
            max_w = int(self.tree.hardware[node].gpu_max)
            first_w = max(200, safe_w) if self.config.mode_of("dimmer", node) == "enforce" else max_w
            self.gpus[node] = [Gpu(max_w, first_w, first_w, max_w) for _ in range(self.tree.hardware[node].gpus)]
        self._readings, self.controller = {}, Controller(self.config, self.now_s)
        if is_proven:  # as after an earlier run of dimmerd
            shown_w = {rating.name: node_w * sum(rating.shares.values()) for rating in self.tree.ratings}
            self.controller.restore(SavedState(proven_overhead_w=shown_w))
        self.run(warm_s)

    def restart(self):
        saved = json.decode(json.encode(self.controller.saved_state()), type=SavedState)
        self.controller, self._readings = Controller(self.config, self.now_s), {}
        self.controller.restore(saved)

    def reload(self, text):
        self.config = parse_config(text)
        self.controller.configure(self.config, self.now_s)

    def curtail(self, name, to, **terms):
        request = CurtailRequest(device=name, to=to, clear=to is None, **terms)
        curtailments = curtail.amend(self.controller.curtailments, request, self.config, "root", self.now_s)
        self.controller.set_curtailments(curtailments, self.now_s)

    def start(self, job_id, *nodes, wants_w=10_000, cap_w=None, **traits):
        for gpu in (gpu for node in nodes for gpu in self.gpus[node]):
            vars(gpu).update(job_ids=(job_id,), wants_w=wants_w, cap_w=cap_w or gpu.max_w, **traits)
            gpu.limit_w = min(gpu.limit_w, gpu.cap_w)
        if self.is_late:
            self._report_all()

    def end(self, job_id):
        for gpu in self.of(job_id):
            vars(gpu).update(job_ids=(), wants_w=IDLE_W, cap_w=gpu.max_w)

    def want(self, job_id, watts):
        for gpu in self.of(job_id):
            gpu.wants_w = watts

    def of(self, job_id):
        return [gpu for gpus in self.gpus.values() for gpu in gpus if job_id in gpu.job_ids]

    def cap_w(self, job_id):
        (watts,) = {gpu.limit_w for gpu in self.of(job_id) if not gpu.refuses}
        return watts

    def node_draw_w(self, node):
        return self.node_w + sum(gpu.draw_w for gpu in self.gpus[node])

    def draw_w(self, name):
        nodes = self.tree.nodes_under[name]
        fed = (
            self.node_draw_w(n) * sum(name in p for p in self.tree.paths[n]) / len(self.tree.paths[n]) for n in nodes
        )
        return sum(fed) + self.extra_w.get(name, 0)

    def events_of(self, kind):
        return [event for event in self.events if event.kind == kind]

    def run(self, seconds, watch=lambda: None):
        """Return what `watch` gave after each second."""
        return [self._step() or watch() for _ in range(seconds)]

    def _step(self):
        self.now_s += 1
        for name in self.tree.devices:
            reading = self.meters.get(name, lambda watts: MeterReading(watts, self.now_s))(self.draw_w(name))
            if reading:
                self._readings[name] = reading
        if not self.is_late and (self.now_s % 3 == 0 or not self.is_slow):
            self._report_all()
        if self.controller.is_due(self._readings, self.now_s):
            decision = self.controller.tick(self._readings, self.now_s, self.now_s)
            self.events += decision.events
            self.requeues += decision.requeues
            self.held = decision.held
            for node, lease in decision.leases.items():
                self._pending[node] = lease
                if not self.is_slow and not self.is_late and node not in self.silent:
                    self.controller.take_report(self._report(node), self.now_s)
            if self.is_late:
                self._report_all()

    def _report_all(self):
        for node in self.gpus.keys() - self.silent:
            self._obey(node, self.controller.take_report(self._report(node), self.now_s))

    def _report(self, node):
        """As a real agent does, it reads its GPUs before it sets them."""
        mode, same, reports = self.config.mode_of("dimmer", node), set(GpuReport.__struct_fields__), []
        draws_w = [gpu.draw_w for gpu in self.gpus[node]]
        self._obey(node, self._pending.pop(node, None))
        for i, (gpu, draw_w) in enumerate(zip(self.gpus[node], draws_w, strict=True)):
            ignores = ignores_limit(
                SimpleNamespace(uuid=f"{node} {i}", draw_w=draw_w, limit_w=gpu.limit_w), self._over, self.now_s
            )
            obeys = not ignores and not (gpu.refuses and gpu.limit_w != min(gpu.lease_w, gpu.cap_w))
            fields = {key: value for key, value in vars(gpu).items() if key in same}
            reports.append(
                GpuReport(uuid=str(i), mode=mode, min_w=100, draw_w=draw_w + gpu.error_w, obeys=obeys, **fields)
            )
        return PowerReport(
            node=node,
            sent_s=self.now_s,
            gpus=tuple(reports),
            curtailments=self.controller.curtailments,
            has_primary=self.has_primary,
        )

    def _obey(self, node, lease):
        if not lease or node in self.silent | self.loses_leases:
            return
        for uuid, watts in lease.limits_w.items():
            gpu = self.gpus[node][int(uuid)]
            gpu.lease_w, gpu.has_lease = watts, True
            gpu.limit_w = gpu.limit_w if gpu.refuses else min(watts, gpu.cap_w)


def panel(usable_w, nodes=2, **more):
    """One device `a` with nodes of four GPUs, which draw 200 W each apart from them."""
    return Hall(hardware(f"n[1-{nodes}]"), device("a", usable_w, f"n[1-{nodes}]"), **more)
