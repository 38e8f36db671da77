"""Make a model's products ready for decoding. On a CPU, the weights are copied into tiles, in the
order in which the kernel reads them."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn

from llamalet import hardware
from llamalet.fast.block import FusedBlock, Steps, groups_of
from llamalet.fast.products import FastLinear, Multiply, Product, base_of, joined, joined_bias

Bases = tuple[nn.Linear, ...]


def fits_fp16(weight: Tensor) -> bool:
    """As any weights do that were stored in 16 bits, but for an error in the very smallest."""
    parts = weight.split(128) if weight.dtype == torch.float32 else []
    return all(float(part.half().float().sub_(part).abs_().max()) < 1e-7 for part in parts)


def tiled(bases: Bases, dtype: torch.dtype) -> Multiply:
    weight = joined([base.weight.detach() for base in bases], bases[0].weight.dtype)
    bias = joined_bias(bases, dtype)
    if dtype == torch.float32 and hardware.FBGEMM and fits_fp16(weight):
        # This reads half the bytes, and still multiplies in fp32.
        halves = torch.ops.quantized.linear_prepack_fp16(weight.float(), bias)
        hardware.trim_memory()  # of the copies, which the other threads cannot reuse
        half_kernel = torch.ops.quantized.linear_dynamic_fp16.op
        return lambda x: half_kernel(x, halves)
    tiles = torch.ops.mkldnn._reorder_linear_weight(weight.to(dtype), 16)
    kernel = torch.ops.mkldnn._linear_pointwise.default
    return lambda x: kernel(x, tiles, bias, "none", [], "")


def can_tile(base: nn.Module, dtype: torch.dtype) -> bool:
    if type(base) is not FastLinear or not hardware.ONEDNN or not base.weight.is_cpu:
        return False
    fits = base.in_features % 4 == base.out_features % 4 == 0
    return fits and (hardware.is_native(dtype) or hardware.FBGEMM)


def checksum(bases: Sequence[nn.Linear]) -> list[int]:
    """By value, because a change made through `.data` leaves no other trace."""
    weights = [weight.reshape(-1) for base in bases for weight in base.parameters()]
    return [int(weight.view(torch.int64).sum()) for weight in weights]


def products_in(model: nn.Module, dtype: torch.dtype) -> dict[nn.Module, list[list[Any]]]:
    """For each fused block, and each layer outside one, the groups of layers with one input."""
    found: dict[nn.Module, list[list[Any]]] = {}
    done: set[nn.Module] = set()
    for module in model.modules():  # a parent comes before its children
        if type(module) is FusedBlock and (groups := groups_of(module)):
            found[module] = groups
        elif module not in done and can_tile(base_of(module), dtype):
            found[module] = [[module]]
        for group in found.get(module, []):
            done.update(part for layer in group for part in layer.modules())
    return found


class Tiles:
    def __init__(self) -> None:
        self.made: dict[tuple[Bases, torch.dtype], tuple[Multiply, list[int]]] = {}

    @torch.no_grad()
    def multiply(self, bases: Bases, dtype: torch.dtype, release: bool) -> Multiply:
        now = [] if release else checksum(bases)
        multiply, then = self.made.pop((bases, dtype), (None, None))
        if multiply is None or now != then:
            multiply = tiled(bases, dtype)
        self.made[bases, dtype] = (multiply, now)
        if release:
            for base in bases:
                base.weight = nn.Parameter(base.weight.new_empty(0), requires_grad=False)
        return multiply

    @torch.no_grad()
    def refresh(self, model: nn.Module, dtype: torch.dtype, release: bool) -> dict[nn.Module, Any]:
        """With `release`, only the engine will ever use the model, so the originals are freed."""
        found = products_in(model, dtype)
        every = [tuple(map(base_of, group)) for groups in found.values() for group in groups]
        # The head is last and largest, so it goes first.
        wanted = [bases for bases in every[::-1] if all(can_tile(base, dtype) for base in bases)]
        arithmetic = dtype if hardware.is_native(dtype) else torch.float32
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            each = pool.map if hardware.FBGEMM else map  # FBGEMM makes its tiles on one thread
            made = each(lambda bases: self.multiply(bases, arithmetic, release), wanted)
            multiplies = dict(zip(wanted, made, strict=True))

        ready: dict[nn.Module, Any] = {}
        for module, groups in found.items():
            kernels = [multiplies.get(tuple(map(base_of, group))) for group in groups]
            products = [
                Product(group, arithmetic if any(kernels) else dtype, kernel)
                for group, kernel in zip(groups, kernels, strict=True)
            ]
            ready[module] = Steps(module, products) if type(module) is FusedBlock else products[0]
        return ready
