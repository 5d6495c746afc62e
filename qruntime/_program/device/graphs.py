"""A device's graphs: launches that are recorded once, and then replayed with one call."""

import contextlib
import gc
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import torch

Record: TypeAlias = Callable[[Callable[[], None]], Callable[[], None]]
"""Takes a function that launches work. Gives one that launches the same again, on the same memory."""

_GRAPH_CLASSES = {"cuda": "CUDAGraph", "npu": "NPUGraph"}
_RECORDING = threading.Lock()


def is_capturing(device: torch.device) -> bool:
    """Whether this thread's launches are being recorded, so that it may not wait for the device."""
    ask = getattr(getattr(torch, device.type, None), "is_current_stream_capturing", None)
    return ask is not None and bool(ask())


def made_current(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Triton and graphs launch on the current device, wherever the tensors are."""
    return getattr(torch, device.type).device(device) if device.type in _GRAPH_CLASSES else contextlib.nullcontext()


@contextlib.contextmanager
def _spare_generator(device: torch.device) -> Iterator[None]:
    """For the start of a capture, which up to torch 2.11 takes over the GPU's default generator.

    No other thread could sample until the capture had ended, and none ever again if it failed.
    """
    if device.type != "cuda":
        yield
        return
    generator = torch.cuda.default_generators[torch.cuda.current_device()]
    own = generator.graphsafe_get_state()
    try:
        generator.graphsafe_set_state(generator.clone_state())
        yield
    finally:
        generator.graphsafe_set_state(own)


def new_recorder(device: torch.device) -> Record | None:
    """Its graphs share one pool of memory, so no two of them may run at once. None if the device has no graphs."""
    if device.type not in _GRAPH_CLASSES:
        return None
    module = getattr(torch, device.type)
    pool, stream = module.graph_pool_handle(), module.Stream()

    def record(launch: Callable[[], None]) -> Callable[[], None]:
        graph, collects = getattr(module, _GRAPH_CLASSES[device.type])(), gc.isenabled()
        stream.wait_stream(module.current_stream())
        with _RECORDING, module.stream(stream):
            # A graph's pool cannot use the memory that a prefill has left cached, and torch frees none while capturing.
            module.empty_cache()
            with _spare_generator(device):
                graph.capture_begin(pool=pool, capture_error_mode="thread_local")  # Other threads may go on working.
            gc.disable()  # Freeing an older graph now would spoil this one.
            try:
                launch()
            finally:
                if collects:
                    gc.enable()
                graph.capture_end()
        module.current_stream().wait_stream(stream)
        replay: Callable[[], None] = graph.replay
        return replay

    return record


class StreamLock:
    """A reentrant lock whose holders also take turns on the device, though each thread may have a stream of its own."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._lock = device, threading.RLock()
        self._stream: Any = None

    def __enter__(self) -> None:
        module = getattr(torch, self._device.type) if self._device.type in _GRAPH_CLASSES else None
        stream: Any = module and module.current_stream(self._device)
        self._lock.acquire()
        previous, self._stream = self._stream, stream
        if previous is not None and previous != stream:
            stream.wait_stream(previous)

    def __exit__(self, *exception: object) -> None:
        self._lock.release()
