"""CUDA graphs: record the kernels that a call launches, and from then on launch them all at once.

A small model's kernels end sooner than Python can launch the next, so the GPU mostly waits. A graph
runs no Python, and always reads and writes the same memory.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from llamalet import stock
from llamalet.cli import note
from llamalet.fast.block import hooks_of
from llamalet.fast.probe import is_close

TOLERANCE = 0.05  # of a graph's first result. Some kernels add up in another order each time


def can_record(model: Any) -> bool:
    """Not with experts, whose shapes depend on the tokens."""
    if not model.embed_tokens.weight.is_cuda or model.config.num_experts > 0:
        return False
    return is_all_ours(model, "recording CUDA graphs")


def is_all_ours(model: nn.Module, shortcut: str) -> bool:
    """Whether none of its Python is the user's, which would have to run every time."""
    modules = list(model.modules())
    if any(hooks_of(modules)) or any(map(is_foreign, modules)):
        return False
    return stock.allows(shortcut, *stock.edits("model"), *stock.edits("lora"))


def is_foreign(module: nn.Module) -> bool:
    package = type(module).__module__.split(".")[0]
    return package not in ("torch", "llamalet") or "forward" in vars(module)


class Graph:
    """Calling it copies the inputs to where it reads them, and returns a copy of its result."""

    def __init__(self, graph: torch.cuda.CUDAGraph, inputs: list[Tensor], output: Tensor) -> None:
        self.graph = graph
        self.inputs = inputs
        self.output = output

    def __call__(self, *inputs: Tensor) -> Tensor:
        for target, value in zip(self.inputs, inputs, strict=True):
            target.copy_(value)
        self.graph.replay()
        return self.output.clone()


class Recorder:
    """Its graphs share their working memory, so each overwrites what the last one left there."""

    def __init__(self) -> None:
        self.last: torch.cuda.CUDAGraph | None = None  # which keeps that memory
        self.stream: torch.cuda.Stream | None = None
        self.failed = False
        self.is_checked = False

    def give_up(self, reason: str) -> None:
        self.failed = True
        note(f"CUDA graphs are off, as {reason}")

    def check(self, replayed: Tensor, plain: Tensor) -> None:
        """Its first graph must give what the call itself does."""
        self.is_checked = True
        if not self.failed and plain.isfinite().all() and not is_close(replayed, plain, TOLERANCE):
            self.give_up("one gave another result than the call that it recorded")

    def record(self, function: Callable[..., Tensor], *inputs: Tensor) -> Graph | None:
        """`function` must not wait for the GPU. Its kernels are not run yet."""
        if self.failed:
            return None
        try:
            return self.capture(function, inputs)
        except RuntimeError as error:
            self.give_up(f"recording failed: {str(error).splitlines()[0][:200]}")
        # torch's random generator refuses to work until a recording has ended well.
        with suppress(RuntimeError):
            Recorder().capture(torch.clone, inputs[:1])
        return None

    def capture(self, function: Callable[..., Tensor], inputs: tuple[Tensor, ...]) -> Graph:
        copies = [tensor.clone() for tensor in inputs]
        graph = torch.cuda.CUDAGraph()
        self.stream = self.stream or torch.cuda.Stream()  # the default one cannot record
        torch.cuda.synchronize()
        with torch.cuda.stream(self.stream):
            pool = self.last.pool() if self.last else None
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                output = function(*copies)
            finally:
                graph.capture_end()
        torch.cuda.synchronize()
        self.last = graph
        return Graph(graph, copies, output)
