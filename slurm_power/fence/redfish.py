"""Switches a node off through its BMC, over Redfish."""

import asyncio
import contextlib
import json
import ssl
import threading
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar
from urllib.parse import urljoin

import anyio

from slurm_power.config.fence import RedfishFence
from slurm_power.errors import SlurmPowerError
from slurm_power.meters.http import HttpClient, Response
from slurm_power.meters.redfish_resources import value_at
from slurm_power.meters.source import explain_network_error

T = TypeVar("T")

_POLL_S = 0.25
_MAX_SYSTEMS_SHOWN = 4


class _BusyError(SlurmPowerError):
    """Another try may work."""


def _check_not_busy(response: Response) -> Response:
    if response.is_server_busy:
        raise _BusyError(f"it answered HTTP {response.status}; check the BMC, and restart it if that lasts")
    return response


class RedfishSwitch:
    def __init__(self, fence: RedfishFence, cancelled: threading.Event) -> None:
        self._http = HttpClient(fence)
        self._cancelled = cancelled
        self._fence = fence
        self._system_url = fence.url if fence.names_a_system else None
        self._has_sent_request = False
        self._last_failure = explain_network_error(TimeoutError(), fence.timeout_s)  # shown at the deadline

    def power_off(self) -> None:
        self._run(self._retry_until_off)

    def is_off(self) -> bool:
        return self._run(self._inspect)

    def _run(self, work: Callable[[], Awaitable[T]]) -> T:
        async def with_deadline() -> T:
            try:
                with anyio.fail_after(self._fence.timeout_s):
                    return await work()
            except TimeoutError:
                raise SlurmPowerError(self._last_failure) from None
            except OSError as error:
                raise SlurmPowerError(explain_network_error(error, self._fence.timeout_s)) from None
            finally:
                await self._http.aclose()

        # asyncio.run would wait for a thread that hangs on a name server or a file system.
        with contextlib.closing(asyncio.new_event_loop()) as loop:
            return loop.run_until_complete(with_deadline())

    async def _inspect(self) -> bool:
        system = await self._read_system()
        self._reset_url(system)  # Raises if the node could not be powered off.
        return bool(system["PowerState"] == "Off")

    async def _retry_until_off(self) -> None:
        """BMCs drop connections and requests, most of all while the power changes. A refusal is final."""
        while True:
            try:
                with anyio.fail_after(self._fence.timeout_s / 2):
                    if await self._try_once():
                        return
            except _BusyError as error:
                self._last_failure = str(error)
            except OSError as error:
                await self._http.aclose()
                self._last_failure = explain_network_error(error, self._fence.timeout_s)
                if isinstance(error, ssl.SSLCertVerificationError):
                    raise
            await asyncio.sleep(_POLL_S)

    async def _try_once(self) -> bool:
        """Return whether the node is off."""
        system = await self._read_system()
        if (state := system["PowerState"]) == "Off":
            return True
        if not self._has_sent_request:  # Only once, since a second request may start the BMC's wait again.
            if self._cancelled.is_set():
                raise SlurmPowerError("it was called off")
            response = await self._http.request("POST", self._reset_url(system), {"ResetType": "ForceOff"})
            _check_not_busy(response)
            self._has_sent_request = True
            if response.status not in (200, 201, 202, 204):
                # Many refuse to power off a system that has just gone off, or is on its way.
                if (state := (await self._read_system())["PowerState"]) == "Off":
                    return True
                if state != "PoweringOff":
                    raise SlurmPowerError(self._explain_refusal(response))
        self._last_failure = (
            f"its PowerState is still {self._http.redact(state)} after {self._fence.timeout_s:g} s; "
            "power the node off by hand, and raise timeout_s if its BMC is only slow"
        )
        return False

    def _explain_refusal(self, response: Response) -> str:
        detail = ""
        with contextlib.suppress(ValueError, RecursionError):
            if isinstance(message := value_at(json.loads(response.body), "error", "message"), str):
                detail = f" ({self._http.redact(message)})"
        return f"it answered ForceOff with HTTP {response.status}{detail}; check that the login may control power"

    async def _read(self, url: str) -> Any:
        return _check_not_busy(await self._http.request("GET", url)).json()

    async def _read_system(self) -> dict[str, Any]:
        self._system_url = self._system_url or await self._find_system()
        system = await self._read(self._system_url)
        # A chassis or the BMC itself has a PowerState too, which says nothing certain of the node.
        is_system = "#ComputerSystem." in f"{value_at(system, '@odata.type')} {value_at(system, 'Actions')}"
        if not is_system:
            raise SlurmPowerError("url is not a ComputerSystem; give only the BMC's address, or its .../Systems/ID")
        if not isinstance(system.get("PowerState"), str):
            raise _BusyError("its system has no PowerState; update the BMC's firmware, or use another type of fence")
        return dict(system)

    async def _find_system(self) -> str:
        root_url = urljoin(self._fence.url, "/redfish/v1/")
        link = value_at(await self._read(root_url), "Systems", "@odata.id")
        systems = await self._read(self._http.resolve_link(root_url, link)) if isinstance(link, str) else None
        members = value_at(systems, "Members")
        links = [str(value_at(member, "@odata.id")) for member in members] if isinstance(members, list) else []
        if not links:
            raise SlurmPowerError("it lists no system; check that url is the node's BMC")
        if len(links) > 1 or value_at(systems, "Members@odata.nextLink"):
            shown = self._http.redact(", ".join(links[:_MAX_SYSTEMS_SHOWN]))
            raise SlurmPowerError(f"it has several systems ({shown}); end url with the node's own")
        return self._http.resolve_link(root_url, links[0])

    def _reset_url(self, system: dict[str, Any]) -> str:
        action = value_at(system, "Actions", "#ComputerSystem.Reset")
        target, allowed = value_at(action, "target"), value_at(action, "ResetType@Redfish.AllowableValues")
        # Some list only what makes sense in the present state.
        lacks_force_off = system["PowerState"] == "On" and isinstance(allowed, list) and "ForceOff" not in allowed
        if not isinstance(target, str) or lacks_force_off:
            raise SlurmPowerError(
                "its system offers no ForceOff; check the login's rights, or use another type of fence"
            )
        return self._http.resolve_link(self._system_url or self._fence.url, target)
