"""A decoding step through torch.compile, a block at a time, so that blocks share their code."""

import sys
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from llamalet import hardware
from llamalet.fast.graphs import is_all_ours
from llamalet.fast.replay import with_modules
from llamalet.model import Transformer
from llamalet.quantize import Bits, QuantizedLinear


class Call(NamedTuple):
    function: Callable[..., Sequence[Tensor]]
    inputs: list[Tensor]
    outputs: Sequence[Tensor]


CALLS: ContextVar[list[Call]] = ContextVar("calls")


@cache
def options() -> dict[str, Any]:
    from torch._inductor import list_options

    chosen: dict[str, Any] = {"size_asserts": False}
    if hardware.X86 and sys.platform == "linux":
        chosen["cpp.enable_floating_point_contract_flag"] = "fast"  # multiply and add in one
        # Tuned for most AVX2 CPUs, g++ loads a vector of integers in halves, which stalls the loop.
        if not hardware.AVX512 and "cpp.march" in list_options():
            chosen["cpp.march"] = "native -mtune=skylake-avx512"
    return chosen


def loop_beats_kernel(bits: Bits) -> bool:
    if hardware.AVX512:
        return bits == "int8"
    return "cpp.march" in options()


def inductor(graph: torch.fx.GraphModule, examples: list) -> Callable[..., Sequence[Tensor]]:
    """torch's usual back end, which here also lists each call in CALLS."""
    function: Any = torch._inductor.compile(graph, examples, dict(options()))

    def listed(*inputs: Tensor) -> Sequence[Tensor]:
        outputs = function(*inputs)
        CALLS.get().append(Call(function, list(inputs), outputs))
        return outputs

    return listed


def call(layer: nn.Module, *args: Any) -> Tensor:
    return layer(*args)


@cache
def compiled_call() -> Callable[..., Tensor]:
    return torch.compile(call, backend=inductor, dynamic=False)


def tensors_in(x: Tensor, rope: tuple = (), mask: Any = None, cache: Any = None) -> list[Tensor]:
    """Those of a block's arguments, or the head's, that are new in each step."""
    return [x, *rope, mask, cache.rows, cache.positions] if cache else [x]


class CompiledLayer(nn.Module):
    """For one shape and one KV cache. Finding the compiled function and its inputs takes as long as
    half a block, so with `repeats` that is done only once."""

    def __init__(self, layer: nn.Module, repeats: bool) -> None:
        super().__init__()
        self.layer = layer
        self.repeats = repeats
        self.found: Call | None = None
        self.places: list[tuple[int, int]] = []  # an input, and the new tensor that goes there

    def forward(self, *args: Any) -> Tensor:
        new = tensors_in(*args)
        if self.found:
            function, inputs, _ = self.found
            for i, j in self.places:
                inputs[i] = new[j]
            return function(*inputs)[0]
        calls: list[Call] = []
        CALLS.set(calls)
        guarded = compiled_call()
        # By default, a block with a hook inside would share the code of one without.
        with torch._dynamo.config.patch(skip_nnmodule_hook_guards=False, recompile_limit=64):
            y = guarded(self.layer, *args)
        if self.repeats and len(calls) == 1:
            _, inputs, outputs = calls[0]
            self.places = [
                (i, j) for i, a in enumerate(inputs) for j, b in enumerate(new) if a is b
            ]
            is_whole = any(a is new[0] for a in inputs) and len(outputs) > 0 and outputs[0] is y
            self.found = calls[0] if is_whole else None
        return y


def compiled(model: Transformer) -> Transformer:
    """It shares the model's layers."""
    for module in model.modules():
        if isinstance(module, QuantizedLinear) and loop_beats_kernel(module.bits):
            module.prepare_loop()
    repeats = is_all_ours(model, "skipping the compiler's guards")
    blocks = nn.ModuleList(CompiledLayer(block, repeats) for block in model.layers)
    return with_modules(model, layers=blocks, lm_head=CompiledLayer(model.lm_head, repeats))
