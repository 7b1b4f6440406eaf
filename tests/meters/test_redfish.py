import json

import pytest

from slurm_power.meters.reading import MeterError
from slurm_power.meters.redfish import Redfish
from tests.meters.servers import failure, power, read, reader

# Watts, or what the message must name.
RECORDED = {
    "dell_chassis_power_legacy": 429,
    "dmtf_chassis_environment_metrics": 374,
    "dmtf_chassis_power_legacy": 344,
    "dmtf_floorpdu": "point url at a PDU's Metrics",
    "dmtf_power_equipment": "point url at a PDU's Metrics",
    "dmtf_powershelf_metrics": 6438,
    "dmtf_rackpdu_branch_circuit": 937.4,
    "dmtf_rackpdu_mains_circuit": 2734.8,
    "dmtf_rackpdu_metrics": 6438,
    "hpe_chassis_power_legacy": 221,
}


def sensors(**readings):
    return {name: {"Reading": value} for name, value in readings.items()}


def link(path):
    return {"@odata.id": path}


WYE = sensors(Line1ToNeutral=100, Line2ToNeutral=200, Line3ToNeutral=300)
DELTA = sensors(Line1ToLine2=1000, Line2ToLine3=2000, Line3ToLine1=0)
AMPS = {"PolyPhaseCurrentAmps": sensors(Line1=8, Line2=0, Line3=6.5, Neutral=2)}


@pytest.mark.parametrize(("name", "expected"), RECORDED.items())
def test_a_recorded_reply(samples, web, name, expected):
    settings = web.redfish((samples / f"power/redfish/{name}.json").read_bytes())
    if isinstance(expected, str):
        assert expected in failure(settings)
    else:
        assert read(settings).watts == pytest.approx(expected)


def test_the_recorded_mains_circuits_watts_match_its_volts_and_amps(samples, web):
    reply = json.loads((samples / "power/redfish/dmtf_rackpdu_mains_circuit.json").read_text())
    volts = [reply["PolyPhaseVoltage"][f"Line{n}ToNeutral"]["Reading"] for n in (1, 2, 3)]
    reading = read(web.redfish(reply))
    assert reading.amps == (8.02, 8.66, 6.91)
    assert reading.watts == pytest.approx(sum(v * a for v, a in zip(volts, reading.amps, strict=True)), rel=0.03)


@pytest.mark.parametrize(
    ("reply", "watts", "amps"),
    [
        (power(412), 412, None),
        ({"PowerControl": [{"PowerConsumedWatts": 350, "PowerMetrics": {"AverageConsumedWatts": 1}}]}, 350, None),
        ({"ReadingType": "Power", "Reading": 77.5}, 77.5, None),
        ({"ReadingType": "Current", "ReadingUnits": "Watts", "Reading": 900}, 900, None),
        ({"ReadingUnits": "W", "Reading": 900}, 900, None),
        ({"ReadingType": "Power", "ReadingUnits": "kW", "Reading": 1.5}, 1500, None),
        ({"ReadingType": "Power", "ReadingUnits": "mW", "Reading": 2000}, 2, None),
        ({"PolyPhasePowerWatts": WYE} | AMPS, 600, (8, 0, 6.5)),
        ({"PolyPhasePowerWatts": DELTA, "PhaseWiringType": "ThreePhase4Wire"}, 3000, None),
        ({"PolyPhasePowerWatts": WYE | DELTA}, 3600, None),
        ({"PolyPhasePowerWatts": WYE} | power(590), 590, None),
        ({"PolyPhasePowerWatts": WYE} | power(None), 600, None),
        (AMPS, None, (8, 0, 6.5)),
        (power(9) | {"PolyPhaseCurrentAmps": sensors(Line1=8, Line2=None, Line3=6)}, 9, None),
        (power(9) | {"PolyPhaseCurrentAmps": sensors(Line1=0, Line2=0, Line3=0)}, 9, None),
    ],
)
def test_each_kind_of_resource(web, reply, watts, amps):
    reading = read(web.redfish(reply))
    assert (reading.watts, reading.amps) == (watts, amps)


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        *((power(watts), "no measurement") for watts in (0, -5, float("nan"), float("inf"), 10**400)),
        *((power(watts) | AMPS, "/PowerWatts/Reading holds no number") for watts in (None, "412", True)),
        (power(412) | {"Status": {"State": "Absent"}}, "its state is Absent"),
        ({"PolyPhasePowerWatts": WYE | sensors(Line2ToNeutral=None)}, "no reading for Line2ToNeutral"),
        ({"PolyPhasePowerWatts": WYE | sensors(Line3ToNeutral=-300)}, "no reading for Line3ToNeutral"),
        ({"PolyPhasePowerWatts": sensors(Line1ToNeutral=5), "PhaseWiringType": "ThreePhase5Wire"}, "gives only Line1"),
        ({"ReadingType": "Power", "ReadingBasis": "Headroom", "Reading": 40}, "not the draw"),
        ({"ReadingType": "Temperature", "Reading": 40}, "point url at a PDU's Metrics"),
        ({"ReadingType": "Current", "ReadingUnits": "A", "Reading": 40}, "no power reading"),
        ({"ReadingType": "EnergykWh", "ReadingUnits": "kW.h", "Reading": 40}, "no power reading"),
        ({"Members": [link("/s/PWR_PSU0"), link("/s/TEMP_SYSTEM"), link("/s/Total_Power")]}, "sensor of the total"),
        ({"Members": [link("/pdus/7")]}, "a PDU's Metrics"),
        ({"RackPDUs": link("/pdus")}, "a PDU's Metrics"),
        ({"EquipmentType": "RackPDU"} | link("/pdus/7"), "a PDU's Metrics"),
        ({"Metrics": link("/a\n\x1b[2J")}, r"/a\n\x1b[2J"),
        ([1], "no power reading"),
        (b"<html>", "not JSON"),
        (b"[" * 5000, "not JSON"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_is_no_reading(web, reply, message):
    assert message in failure(web.redfish(reply))


def test_a_chassis_link_is_followed_once_and_again_after_a_failure(web):
    web.pages |= {
        "/air": {"TemperatureCelsius": {"Reading": 30}},
        "/old": {"PowerControl": [{"PowerConsumedWatts": 5}]},
    }
    with reader(web.redfish({"EnvironmentMetrics": link("/air"), "Power": link("/old")})) as read_once:
        assert [read_once().watts, read_once().watts] == [5, 5]
        assert [path for path, _ in web.requests] == ["/m", "/air", "/old", "/old"]
        web.pages |= {"/old": None, "/air": power(6)}
        with pytest.raises(MeterError, match="HTTP 404"):
            read_once()
        assert read_once().watts == 6


@pytest.mark.parametrize("total", [None, {}, *({"PowerControl": [{"PowerConsumedWatts": w}]} for w in (None, 0))])
def test_a_chassis_with_no_total_points_to_its_sensor(web, total):
    chassis = "/redfish/v1/Chassis/X"
    found = [failure(web.redfish(total, f"{chassis}/Power"))] if total is not None else []
    found.append(failure(web.redfish({"Power": link(f"{chassis}/Power"), "Sensors": link(f"{chassis}/Sensors")})))
    assert all("/Sensors/PWR_SYSTEM" in message for message in found)


def test_a_pointer(web):
    reply = power(1) | {"Oem": {"a/b": [{"kW": "1.5"}, {"kW": "n/a"}]}}
    assert read(web.redfish(reply, pointer="/Oem/a~1b/0/kW", scale=1000)).watts == 1500
    for pointer in ("/Oem/a~1b/1/kW", "/Oem/a~1b/2/kW", "/Oem"):
        assert f'no number at "{pointer}"' in failure(web.redfish(reply, pointer=pointer))


def test_one_reading_with_no_event_loop(web):
    assert Redfish(web.redfish(power(412))).read_w() == 412
    with pytest.raises(MeterError, match="only currents"):
        Redfish(web.redfish(AMPS)).read_w()
