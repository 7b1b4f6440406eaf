"""Meters that must earn their trust, on nodes that declare 2,300 W of overhead beside 2,800 W of GPUs."""

import re
import time

import pytest

from slurm_power.lab.cluster import wait_for
from slurm_power.lab.layout import NODE_DRAW_W
from slurm_power.lab.redfish import panel_draw_w
from tests.chaos.meters import Meters
from tests.cluster.dimming import training

SPEC = {"first_job_id": 650_000}
BUDGET_W, TRUE_OVERHEAD_W = 7900, 2000


@pytest.mark.slow
def test_an_honest_meter_earns_its_watts_and_a_low_one_overloads_nothing(site):
    scales, over_since_s = {"rpp1": 1.0, "rpp2": 0.8}, {}

    def true_w(panel):
        return panel_draw_w(site.lab, panel) + 2 * (TRUE_OVERHEAD_W - NODE_DRAW_W)

    def watching(probe):
        def look():
            for panel in scales:
                if true_w(panel) <= BUDGET_W:
                    over_since_s.pop(panel, None)
                assert time.monotonic() - over_since_s.setdefault(panel, time.monotonic()) <= 10, panel
            return probe()

        return look

    def doubted():
        return sorted(event["details"]["device"] for event in site.new_events("meter_lost"))

    with Meters(lambda panel: scales[panel] * true_w(panel)) as meters:
        config = re.sub(r":\d+(?=/redfish/v1/PowerEquipment)", f":{meters.server_port}", site.first_config)
        site.configure(config.replace('"300W"', '"2300W"').replace('"6400W"', f'"{BUDGET_W}W"'))
        training(site, "-N2", "-wn[1-2]")
        training(site, "-N2", "-wn[3-4]")
        wait_for("the honest meter's watts", watching(lambda: 0.96 < true_w("rpp1") / BUDGET_W <= 0.97), 180)
        wait_for("the low meter's event", watching(doubted), 180)
        assert doubted() == ["rpp2"]

        scales["rpp1"] = 0.9
        wait_for("the other event", watching(lambda: doubted() == ["rpp1", "rpp2"]), 180)
        declared_w = 0.97 * BUDGET_W - 2 * (2300 - TRUE_OVERHEAD_W)
        wait_for("the declared overhead to count", watching(lambda: max(map(true_w, scales)) <= declared_w), 60)
        site.until("status", lambda: "no meter for rpp" in site.attempt("slurm-power", "status").stdout)
        meters.shutdown()
