"""The throw-away work. PyTorch's CPU module mimics streams and events, so both devices take the same path."""

from typing import Any

import torch

_SIDE_AND_TYPE = {"cuda": (4096, torch.float16), "cpu": (128, torch.float32)}


class Matrices:
    def __init__(self, device: object) -> None:
        self._device = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if device is None else device)
        self._is_cuda = self._device.type == "cuda"
        self.largest, dtype = _SIDE_AND_TYPE[self._device.type]
        self._module = torch.get_device_module(self._device)
        if self._is_cuda and self._device.index is None:
            self._device = torch.device("cuda", torch.cuda.current_device())
        self.uuid = f"GPU-{torch.cuda.get_device_properties(self._device).uuid}" if self._is_cuda else None
        self._stream = self._module.Stream(device=self._device) if self._is_cuda else self._module.Stream()
        # Zeros would draw little power, and the program's own random numbers must not move.
        generator = torch.Generator(self._device).manual_seed(0)
        with self._module.stream(self._stream), torch.inference_mode(False):
            self._memory = torch.randn(3, self.largest**2, generator=generator, device=self._device, dtype=dtype)

    def mark(self) -> Any:
        """An event at this point of the program's stream, or None while that is being captured into a graph."""
        if self._is_cuda and torch.cuda.is_current_stream_capturing():
            return None
        return self._event(self._module.current_stream(self._device))

    def enter_thread(self) -> None:
        # Otherwise CUDA would give this thread a context on GPU 0.
        self._module.set_device(self._device)

    def multiply(self, side: int, count: int) -> None:
        """Return when it is done, so that no more than one slice is ever queued."""
        left, right, product = self._memory[:, : side * side].unflatten(1, (side, side))
        with self._module.stream(self._stream):
            for _ in range(count):
                torch.mm(left, right, out=product)
        self._event(self._stream).synchronize()

    def _event(self, stream: Any) -> Any:
        # A blocking event lets the thread that waits for it sleep.
        event = self._module.Event(blocking=True) if self._is_cuda else self._module.Event()
        event.record(stream)
        return event
