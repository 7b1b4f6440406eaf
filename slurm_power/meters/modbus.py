"""Reads a meter over Modbus TCP. It never writes a register."""

import logging
import struct
from collections.abc import Sequence

from pymodbus.client import AsyncModbusTcpClient
from pymodbus.exceptions import ModbusException

from slurm_power.config.meters import ModbusMeter
from slurm_power.meters.reading import MeterError, MeterReading, measured
from slurm_power.meters.source import Source

# pymodbus would log the failure of every poll, which the caller already reports once.
logging.getLogger("pymodbus").setLevel(logging.CRITICAL + 1)

_SCHNEIDER_IEM3000 = {"address": 3059, "scale": 1000, "amps_addresses": (2999, 3001, 3003), "amps_scale": 1}
_PRESETS = {"schneider-iem3000": _SCHNEIDER_IEM3000 | {"format": "float32", "word_order": "high-first"}}
_ADVICE = "check unit, registers, the gateway's line, and the address, which is often the manual's number less 1"


class Modbus(Source):
    _timeout_advice = "check unit and the network"

    def __init__(self, settings: ModbusMeter) -> None:
        super().__init__(settings.timeout_s)
        self._settings = settings.model_copy(update=_PRESETS[settings.preset]) if settings.preset else settings
        self._client: AsyncModbusTcpClient | None = None

    async def aclose(self) -> None:
        if self._client:
            self._client.close()
            self._client = None

    async def _read(self, started_s: float) -> MeterReading:
        settings, watts, amps = self._settings, None, None
        if settings.address is not None:
            (watts,) = await self._values([settings.address], settings.format, settings.scale)
        if settings.amps_addresses:
            number_format = settings.amps_format or settings.format
            amps = await self._values(settings.amps_addresses, number_format, settings.amps_scale)
        return measured(watts, started_s, amps, "check the address, format and word_order, and then the meter")

    async def _values(self, addresses: Sequence[int], number_format: str | None, scale: float | None) -> list[float]:
        assert number_format
        assert scale
        code, width = AsyncModbusTcpClient.DATATYPE[number_format.upper()].value  # for `struct`, and in registers
        # Neighbours share a request. A gap is never read across, since a meter may refuse the registers in it.
        if list(addresses) == list(range(addresses[0], addresses[-1] + 1, width)):
            words = await self._registers(addresses[0], width * len(addresses))
        else:
            words = [word for address in addresses for word in await self._registers(address, width)]
        return [self._decode(words[n * width :][:width], code, at) * scale for n, at in enumerate(addresses)]

    def _decode(self, words: list[int], code: str, address: int) -> float:
        if all(word == 0xFFFF for word in words):
            raise MeterError(f"address {address} holds all ones, which means no value; check the address and the meter")
        ordered = reversed(words) if self._settings.word_order == "low-first" else words
        packed = struct.pack(f"{'<' if self._settings.byte_order == 'low-first' else '>'}{len(words)}H", *ordered)
        (value,) = struct.unpack(f">{code}", packed)
        if code in "hiq" and value == 2 ** (16 * len(words) - 1) - 1:  # ABB's meters do this.
            raise MeterError(f"address {address} holds its type's maximum, which means no value; check the meter")
        return float(value)

    async def _registers(self, address: int, count: int) -> list[int]:
        settings, client = self._settings, self._client
        if not (client and client.connected):
            await self.aclose()
            timeout_s = self._timeout_s + 1  # longer than ours, so that every silence gets the same message
            client = self._client = AsyncModbusTcpClient(
                settings.host, port=settings.port, timeout=timeout_s, retries=0, reconnect_delay=0
            )
            if not await client.connect():
                raise ConnectionError
        read = client.read_input_registers if settings.registers == "input" else client.read_holding_registers
        try:
            reply = await read(address, count=count, device_id=settings.unit)
        except ModbusException:
            raise MeterError("its reply is not Modbus TCP, or is for another unit; check port and unit") from None
        if reply.isError():
            raise MeterError(f"it answered exception {reply.exception_code} for address {address}; {_ADVICE}")
        if len(reply.registers) != count:
            raise MeterError(f"it gave {len(reply.registers)} registers and not {count}; check address and format")
        return list(reply.registers)
