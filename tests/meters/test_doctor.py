import time

from slurm_power.config.load import parse_config
from slurm_power.setup.doctor.endpoints import read_meters
from tests.meters.servers import power


def test_each_meter_gets_a_line(web, port, tmp_path, monkeypatch):
    (tmp_path / "pymodbus.py").write_text("raise ImportError")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    parts = {"value": 900, "scraped0": time.time() - 15, "count0": 1}
    result = [{"metric": {"slurm_power_part": k}, "value": [time.time(), str(v)]} for k, v in parts.items()]
    web.pages = {
        "/good": power(41_200.4) | {"PolyPhaseCurrentAmps": {f"Line{n}": {"Reading": 50 + n} for n in (1, 2, 3)}},
        "/kilowatts": power(41.2),
        "/api/v1/query": {"data": {"result": result}},
    }
    meters = {name: f'type = "redfish", url = "{web.url}/{name}"' for name in ("good", "kilowatts", "gone")}
    meters["slow"] = f'type = "prometheus", url = "{web.url}", query = "w"'
    meters["bare"] = f'type = "modbus", host = "127.0.0.1", port = {port}, preset = "schneider-iem3000"'
    tables = [f'[[device]]\nname = "{name}"\nbudget = "50kW"\nmeter = {{ {keys} }}\n' for name, keys in meters.items()]
    found = list(read_meters(parse_config("".join(tables) + '[[device]]\nname = "none"\nbudget = "1kW"')))
    assert [(finding.level, finding.message.split(", but")[0]) for finding in found] == [
        ("ok", "good's meter reads 41200 W, L1 51.0 A, L2 52.0 A, L3 53.0 A"),
        ("warning", "kilowatts's meter reads 41 W, for a budget of 50000 W"),
        ("fault", "gone's meter: it answered HTTP 404"),
        ("warning", "slow's meter reads 900 W"),
        ("fault", "bare's meter: the modbus extra is not installed"),
    ]
    assert all(finding.fix for finding in found[1:])
    assert "pip install 'slurm-power[modbus]'" in found[-1].fix
