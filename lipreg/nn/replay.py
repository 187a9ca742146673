"""Run a small step many times on a GPU without paying to launch each of its kernels."""

import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor


class _Recorders(threading.local):
    """Each device's stream and latest graph. Using both again keeps memory from growing."""

    def __init__(self) -> None:
        self.streams: dict[torch.device, torch.cuda.Stream] = {}
        self.graphs: dict[torch.device, torch.cuda.CUDAGraph] = {}


_recorders = _Recorders()


def replay(step: Callable[..., Tensor], calls: Iterable[tuple[Any, ...]]) -> Iterator[Tensor]:
    """`step(*call)` for each of `calls`, by a CUDA graph of the second.

    The step must do the same tensor operations each time, and never wait for a result.
    """
    calls = iter(calls)
    inputs = [value.clone() for value in next(calls)]
    device = inputs[0].device
    if device not in _recorders.streams:
        _recorders.streams[device] = torch.cuda.Stream(device)
    stream, earlier = _recorders.streams[device], _recorders.graphs.get(device)
    graph = torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(stream):
        first = step(*inputs)  # libraries set themselves up, which cannot be recorded
        graph.capture_begin(earlier.pool() if earlier else None, capture_error_mode="thread_local")
        try:
            output = step(*inputs)
        finally:
            graph.capture_end()
    torch.cuda.current_stream(device).wait_stream(stream)
    _recorders.graphs[device] = graph
    yield first
    for call in calls:
        for recorded, value in zip(inputs, call, strict=True):
            recorded.copy_(value)
        graph.replay()
        yield output.clone()
