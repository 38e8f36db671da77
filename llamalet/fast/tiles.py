"""Make a model's products ready for decoding. On a CPU, the weights are copied into tiles, in the
order in which oneDNN reads them."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from llamalet import hardware
from llamalet.fast.block import FusedBlock, Steps, groups_of
from llamalet.fast.products import (
    FastLinear,
    FusedLoRA,
    Multiply,
    Product,
    base_of,
    joined,
    joined_bias,
)


def tiled(bases: Sequence[nn.Linear], dtype: torch.dtype) -> Multiply:
    weight = joined([base.weight for base in bases], dtype).detach()
    tiles = torch.ops.mkldnn._reorder_linear_weight(weight, 16)
    bias = joined_bias(bases, dtype)
    kernel = torch.ops.mkldnn._linear_pointwise.default

    def multiply(x: Tensor) -> Tensor:
        return kernel(x, tiles, bias, "none", [], "")

    return multiply


def can_tile(base: nn.Module, dtype: torch.dtype) -> bool:
    if type(base) is not FastLinear or not hardware.ONEDNN or not base.weight.is_cpu:
        return False
    return base.in_features % 4 == base.out_features % 4 == 0 and hardware.is_native(dtype)


def checksum(bases: Sequence[nn.Linear]) -> list[int]:
    """By value, because a change made through `.data` leaves no other trace."""
    weights = [weight.reshape(-1) for base in bases for weight in base.parameters()]
    return [int(weight.view(torch.int64).sum()) for weight in weights]


class Tiles:
    def __init__(self) -> None:
        self.made: dict[tuple, tuple[Multiply, list[int]]] = {}

    def product(self, layers: Sequence[Any], dtype: torch.dtype, release: bool) -> Product:
        bases = tuple(base_of(layer) for layer in layers)
        if not all(can_tile(base, dtype) for base in bases):
            return Product(layers, dtype)
        now = [] if release else checksum(bases)
        multiply, then = self.made.pop((bases, dtype), (None, None))
        if multiply is None or now != then:
            multiply = tiled(bases, dtype)
        self.made[bases, dtype] = (multiply, now)
        if release:
            for base in bases:
                base.weight = nn.Parameter(base.weight.new_empty(0), requires_grad=False)
        return Product(layers, dtype, multiply)

    @torch.no_grad()
    def refresh(self, model: nn.Module, dtype: torch.dtype, release: bool) -> dict[nn.Module, Any]:
        """With `release`, only the engine will ever use the model, so the originals are freed."""
        product = partial(self.product, dtype=dtype, release=release)
        ready: dict[nn.Module, Any] = {}
        done: set[nn.Module] = set()
        for module in model.modules():  # a parent comes before its children
            if type(module) is FusedBlock and (groups := groups_of(module)):
                ready[module] = Steps(module, [product(group) for group in groups])
                done.update(part for group in groups for layer in group for part in layer.modules())
            elif module not in done and can_tile(base_of(module), dtype):
                ready[module] = product([module])
                if type(module) is FusedLoRA:
                    done.update(module.modules())
        return ready
