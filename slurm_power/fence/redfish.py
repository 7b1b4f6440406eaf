"""A node's power switch in its BMC."""

import asyncio
import contextlib
import json
import threading
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar
from urllib.parse import urljoin

from slurm_power.config.fence import RedfishFence
from slurm_power.fence.error import FenceCalledOffError, FenceError
from slurm_power.meters.http import HttpClient, explain_http, parsed
from slurm_power.meters.http_reply import Reply

T = TypeVar("T")

_POLL_S = 0.25
_MAX_SYSTEMS_SHOWN = 4


class _BusyError(FenceError):
    """Another try may work."""


def _at(document: Any, *keys: str) -> Any:
    for key in keys:
        document = document.get(key) if isinstance(document, dict) else None
    return document


def _check_not_busy(reply: Reply) -> Reply:
    if reply.status >= 500 or reply.status == 429:
        raise _BusyError(f"it answered HTTP {reply.status}; check the BMC, and restart it if that lasts")
    return reply


class RedfishSwitch(HttpClient):
    def __init__(self, fence: RedfishFence, called_off: threading.Event) -> None:
        super().__init__(fence)
        self._called_off = called_off
        self._fence = fence
        self._system_url = fence.url if fence.names_a_system else None
        self._has_asked = False
        self._trouble = explain_http(TimeoutError(), fence.timeout_s)

    def power_off(self) -> None:
        self._run(self._keep_trying)

    def is_off(self) -> bool:
        return self._run(self._inspect)

    def _run(self, work: Callable[[], Awaitable[T]]) -> T:
        async def in_time() -> T:
            try:
                async with asyncio.timeout(self._fence.timeout_s):
                    return await work()
            except TimeoutError:
                raise FenceError(self._trouble) from None
            except OSError as error:
                raise FenceError(explain_http(error, self._fence.timeout_s)) from None
            finally:
                self.close()
                await asyncio.sleep(0)  # The loop closes the socket on its next turn.

        # asyncio.run would wait for a thread that hangs on a name server or a file system.
        with contextlib.closing(asyncio.new_event_loop()) as loop:
            return loop.run_until_complete(in_time())

    async def _inspect(self) -> bool:
        system = await self._read_system()
        self._reset_url(system)
        return bool(system["PowerState"] == "Off")

    async def _keep_trying(self) -> None:
        """BMCs drop connections and requests, most of all while the power changes. A refusal is final."""
        while True:
            try:
                async with asyncio.timeout(self._fence.timeout_s / 2):
                    if await self._try_once():
                        return
            except _BusyError as error:
                self._trouble = str(error)
            except OSError as error:
                self.close()
                self._trouble = explain_http(error, self._fence.timeout_s)
                if isinstance(error, ValueError):  # a certificate that is not trusted
                    raise
            await asyncio.sleep(_POLL_S)

    async def _try_once(self) -> bool:
        system = await self._read_system()
        if (state := system["PowerState"]) == "Off":
            return True
        if not self._has_asked:  # Only once, since a second request may start the BMC's wait again.
            if self._called_off.is_set():
                raise FenceCalledOffError
            reply = _check_not_busy(await self._request(self._reset_url(system), {"ResetType": "ForceOff"}))
            self._has_asked = True
            if reply.status not in (200, 201, 202, 204):
                # Many refuse to power off a system that has just gone off, or is on its way.
                if (state := (await self._read_system())["PowerState"]) == "Off":
                    return True
                if state != "PoweringOff":
                    raise FenceError(self._refusal(reply))
        self._trouble = (
            f"its PowerState is still {self._shown(state)} after {self._fence.timeout_s:g} s; "
            "power the node off by hand, and raise timeout_s if its BMC is only slow"
        )
        return False

    def _refusal(self, reply: Reply) -> str:
        words = ""
        with contextlib.suppress(ValueError, RecursionError):
            if isinstance(message := _at(json.loads(reply.body), "error", "message"), str):
                words = f" ({self._shown(message)})"
        return f"it answered ForceOff with HTTP {reply.status}{words}; check that the login may control power"

    async def _read(self, url: str) -> Any:
        return parsed(_check_not_busy(await self._get(url)))

    async def _read_system(self) -> dict[str, Any]:
        self._system_url = self._system_url or await self._find_system()
        system = await self._read(self._system_url)
        # A chassis or the BMC itself has a PowerState too, which says nothing certain of the node.
        is_system = "#ComputerSystem." in f"{_at(system, '@odata.type')} {_at(system, 'Actions')}"
        if not is_system:
            raise FenceError("url is not a ComputerSystem; give only the BMC's address, or its .../Systems/ID")
        if not isinstance(system.get("PowerState"), str):
            raise _BusyError("its system has no PowerState; update the BMC's firmware, or use another type of fence")
        return dict(system)

    async def _find_system(self) -> str:
        root_url = urljoin(self._fence.url, "/redfish/v1/")
        link = _at(await self._read(root_url), "Systems", "@odata.id")
        systems = await self._read(self._linked(root_url, link)) if isinstance(link, str) else None
        members = _at(systems, "Members")
        links = [str(_at(member, "@odata.id")) for member in members] if isinstance(members, list) else []
        if not links:
            raise FenceError("it lists no system; check that url is the node's BMC")
        if len(links) > 1 or _at(systems, "Members@odata.nextLink"):
            shown = self._shown(", ".join(links[:_MAX_SYSTEMS_SHOWN]))
            raise FenceError(f"it has several systems ({shown}); end url with the node's own")
        return self._linked(root_url, links[0])

    def _reset_url(self, system: dict[str, Any]) -> str:
        action = _at(system, "Actions", "#ComputerSystem.Reset")
        target, allowed = _at(action, "target"), _at(action, "ResetType@Redfish.AllowableValues")
        # Some list only what makes sense in the present state.
        lacks_force_off = system["PowerState"] == "On" and isinstance(allowed, list) and "ForceOff" not in allowed
        if not isinstance(target, str) or lacks_force_off:
            raise FenceError("its system offers no ForceOff; check the login's rights, or use another type of fence")
        return self._linked(self._system_url or self._fence.url, target)
