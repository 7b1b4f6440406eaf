"""Against pyModbusTCP's server, which shares no code with the client."""

import socket

import pytest
from pyModbusTCP.server import DataBank, ModbusServer

from tests.meters.manual import changed, doctor, example
from tests.meters.servers import failure, free_port, meter, read, reader

FLOAT = {"format": "float32", "word_order": "high-first"}


@pytest.fixture(scope="module")
def server():
    server = ModbusServer("127.0.0.1", free_port(), no_block=True, data_bank=DataBank(h_regs_size=4000))
    server.start()
    yield server
    server.stop()


def modbus(port, **keys):
    return meter("modbus", host="127.0.0.1", port=port, **keys)


def holding(server, words, **keys):
    server.data_bank.set_holding_registers(0, words)
    return modbus(server.port, **{"address": 0, "scale": 1, **keys})


@pytest.mark.parametrize(
    ("words", "keys", "watts"),
    [
        ([40_000], {"format": "uint16", "scale": 0.5}, 20_000),
        ([0x3412], {"format": "int16", "byte_order": "low-first"}, 0x1234),
        ([1, 2], {"format": "uint32", "word_order": "high-first"}, 65_538),
        ([1, 2], {"format": "int32", "word_order": "low-first"}, 131_073),
        ([5, 1, 0, 0], {"format": "int64", "word_order": "low-first"}, 65_541),
        ([0, 0, 1, 5], {"format": "uint64", "word_order": "high-first"}, 65_541),
        ([0x4148, 0], FLOAT, 12.5),
        ([0, 0x4841], {"format": "float32", "word_order": "low-first", "byte_order": "low-first"}, 12.5),
        ([0x4029, 0, 0, 0], {"format": "float64", "word_order": "high-first"}, 12.5),
    ],
)
def test_each_format_and_order(server, words, keys, watts):
    assert read(holding(server, words, **keys)).watts == watts


def test_the_schneider_preset(server):
    server.data_bank.set_holding_registers(2999, [0x4120, 0, 0x41A0, 0, 0x41F0, 0])
    server.data_bank.set_holding_registers(3059, [0x4148, 0])
    with reader(modbus(server.port, preset="schneider-iem3000")) as read_once:
        reading = read_once()
        assert (reading.watts, reading.amps) == (12_500, (10, 20, 30))
        server.data_bank.set_holding_registers(3059, [0x4120, 0])
        assert read_once().watts == 10_000


def test_doctor_reads_the_manuals_example_and_doubts_a_wrong_scale(server):
    server.data_bank.set_holding_registers(2999, [0x44FA, 0, 0x4503, 0x4000, 0x4509, 0x8000])
    server.data_bank.set_holding_registers(3059, [0x44BB, 0x8000])
    text = example("modbus", {'"10.0.0.7"': f'"127.0.0.1"\nport = {server.port}'})
    preset = "\n".join([*text.splitlines()[:-6], 'preset = "schneider-iem3000"'])
    rated = changed(text, {'"2MW"': '"2MW"\namps = 3000\nvolts = 415'})
    amps = "L1 2000.0 A, L2 2100.0 A, L3 2200.0 A"
    assert doctor(
        text,
        changed(preset, {"msb1": "preset"}),
        changed(rated, {"msb1": "rated"}),
        changed(text, {"msb1": "kW", "scale = 1000": "scale = 1"}),
        changed(rated, {"msb1": "kA", "amps_scale = 1": "amps_scale = 0.001"}),
        changed(rated, {"msb1": "dA", "amps_scale = 1": "amps_scale = 10"}),
    ) == [
        *(("ok", f"{name}'s meter reads 1500000 W, {amps}") for name in ("msb1", "preset", "rated")),
        ("warning", f"kW's meter reads 1500 W, {amps}, for a budget of 2000000 W"),
        ("warning", "kA's meter reads 1500000 W, L1 2.0 A, L2 2.1 A, L3 2.2 A, for a rating of 3000 A"),
        ("warning", "dA's meter reads 1500000 W, L1 20000.0 A, L2 21000.0 A, L3 22000.0 A, for a rating of 3000 A"),
    ]


def test_scattered_currents_in_input_registers(server):
    server.data_bank.set_input_registers(10, [30, 9, 10, 9, 20])
    keys = {"registers": "input", "amps_addresses": [12, 14, 10], "amps_format": "uint16", "amps_scale": 0.5}
    reading = read(modbus(server.port, **keys))
    assert (reading.watts, reading.amps) == (None, (5, 10, 15))


@pytest.mark.parametrize(
    ("words", "keys", "message"),
    [
        ([0, 0], FLOAT, "reads 0 W"),
        ([0xFFC0, 0], FLOAT, "reads nan W"),
        ([0x7F80, 0], FLOAT, "reads inf W"),
        ([0x8000, 0x44BB], FLOAT, "no measurement; check the address, format and word_order"),
        ([0x8000], {"format": "int16"}, "reads -32768 W"),
        ([0xFFFF], {"format": "uint16"}, "address 0 holds all ones"),
        ([0x7FFF], {"format": "int16"}, "means no value"),
        ([0xFFFF, 0x7FFF], {"format": "int32", "word_order": "low-first"}, "means no value"),
        ([1], {"format": "uint16", "address": 4000}, "exception 2 for address 4000; check unit, registers"),
    ],
)
def test_what_is_no_reading(server, words, keys, message):
    assert message in failure(holding(server, words, **keys))


def test_a_shut_port_and_a_silent_one_log_nothing(port, caplog):
    settings = modbus(port, preset="schneider-iem3000", timeout_s=0.3)
    assert "cannot reach it" in failure(settings)
    with socket.create_server(("127.0.0.1", port)):
        assert "no whole answer in 0.3 s; check unit" in failure(settings)
    assert caplog.records == []
