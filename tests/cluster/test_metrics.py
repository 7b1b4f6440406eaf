"""A real Prometheus scrapes the lab, with the shipped scrape config, rules and dashboard."""

import json
import re
import shutil
import subprocess
import time
from contextlib import contextmanager
from urllib.parse import urlencode

from slurm_power.config.load import load_config
from slurm_power.config.metrics import Metrics
from tests.cluster.site import TRAIN, site_of
from tests.meters.servers import free_port, running
from tests.metrics.tools import ETC, get, promtool, values_in

BOARD = json.loads((ETC / "grafana/slurm-power.json").read_text())
VARIABLES = {"$cluster": "main", "$device": "rpp1", "$__rate_interval": "1m", "$__range": "1m"}


def filled(query):
    return re.sub(r"\$\w+", lambda match: VARIABLES[match[0]], query)


class Prometheus:
    def __init__(self):
        self.port = free_port()

    def ask(self, path, **parameters):
        answer = get(self.port, f"/api/v1/{path}?{urlencode(parameters)}")
        return json.loads(answer)["data"] if answer else None

    def has_data(self, target):
        """As Grafana would ask. NaN is no data."""
        query, now = filled(target["expr"]), time.time()
        if target.get("instant"):
            points = [row["value"] for row in (self.ask("query", query=query) or {}).get("result", ())]
        else:
            rows = (self.ask("query_range", query=query, start=now - 30, end=now, step=1) or {}).get("result", ())
            points = [point for row in rows for point in row["values"]]
        return any(value != "NaN" for _, value in points)

    def alerts(self):
        return {(a["labels"]["alertname"], a["labels"].get("job")): a for a in self.ask("alerts")["alerts"]}


@contextmanager
def prometheus(folder, ports):
    text = (ETC / "prometheus/prometheus.yml").read_text().replace("15s", "1s")
    for daemon, usual in Metrics().ports.items():
        text = text.replace(f"localhost:{usual}", f"127.0.0.1:{ports[daemon]}")
    (folder / "prometheus.yml").write_text(f"global: {{evaluation_interval: 500ms}}\n{text}")
    shutil.copy(ETC / "prometheus/slurm-power.rules.yml", folder)
    server = Prometheus()
    options = [f"--config.file={folder}/prometheus.yml", f"--storage.tsdb.path={folder}/data"]
    with running("prometheus", *options, f"--web.listen-address=127.0.0.1:{server.port}", stderr=subprocess.DEVNULL):
        yield server


def check_pages(site, ports):
    pages = [get(port) for port in ports.values()]
    pages.append((site.lab.run_dir / "slurm-power/node/n1/slurm-power.prom").read_text())
    for page in pages:
        assert promtool("check", "metrics", given=page) == ""
        assert "secret" not in page
    served = set(re.findall(r"# TYPE slurm_power_(\w+)", "".join(pages)))
    assert set(re.findall(r"slurm_power_(\w+)", (ETC / "prometheus/slurm-power.rules.yml").read_text())) <= served
    manual = (ETC.parent / "docs/reference/metrics.md").read_text()
    assert {name for name in served if f"`{name}`" not in manual} == set()
    values = values_in("".join(pages))
    assert values["watchdog_faults xid79"] == values["events_total drain warning"] == 1
    assert (values["device_dimmed_gpus rpp1"], values["prioritizer_wanted_gpus"]) == (4, 8)


def test_prometheus_feeds_the_dashboard_and_sees_a_daemon_go(tmp_path):
    with site_of(nodes=2) as site:
        ports = load_config(site.lab.config_path).metrics.ports
        with prometheus(tmp_path, ports) as server:
            site.start("--job-name=secret", "--nodelist=n1", "--gres=gpu:4", script=f"{TRAIN} --steps 100000")
            site.submit("--job-name=secret", "-N2", "--gres=gpu:4", "--wrap", "true")
            site.cli("curtail", "rpp1", "--to", "70%")
            site.until("a first scrape", lambda: server.has_data({"expr": "slurm_power_events_total"}))
            site.cli("lab", "fault", "n2", "xid79")

            queries = [target for panel in BOARD["panels"] for target in panel.get("targets", ())]
            (of_alerts,) = (target for target in queries if "ALERTS" in target["expr"])
            for target in queries:
                if target is not of_alerts:
                    site.until(target["expr"], lambda target=target: server.has_data(target))
            for variable in BOARD["templating"]["list"][1:]:
                series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", filled(variable["query"])).groups()
                assert VARIABLES[f"${label}"] in server.ask(f"label/{label}/values", **{"match[]": series})
            check_pages(site, ports)
            site.until("no alert", lambda: not server.alerts())

            site.cli("lab", "kill", "watchdog")
            down = "SlurmPowerDaemonDown", "slurm-power-watchdog"
            site.until("only the watchdog's alert", lambda: set(server.alerts()) == {down})
            assert "systemctl status slurm-power-watchdog" in server.alerts()[down]["annotations"]["description"]
            site.until("the dashboard's alerts", lambda: server.has_data(of_alerts))
            assert not server.has_data({"expr": "slurm_power_watchdog_incidents", "instant": True})
