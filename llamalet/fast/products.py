"""Linear layers that read the same input, with their LoRA adapters, as one matrix product."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import partial
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from llamalet import hardware
from llamalet.fast.loops import vector_product
from llamalet.lora import LoRA
from llamalet.quantize import QuantizedLinear

Multiply = Callable[[Tensor], Tensor]
# What an engine has made ready for some modules. It is set only while the engine decodes, so a call
# of your own never meets a copy from before a weight update.
READY: ContextVar[dict[nn.Module, Any] | None] = ContextVar("ready", default=None)


def ready_for(module: nn.Module) -> Any:
    ready = READY.get()
    return ready.get(module) if ready else None


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """F.linear, through whichever CPU kernel is quickest for the case."""
    rows = x.numel() // x.size(-1)
    if not x.is_cpu or torch.is_autocast_enabled("cpu") or (rows <= 2 and x.dtype == weight.dtype):
        return F.linear(x, weight, bias)
    if not hardware.is_native(weight.dtype):  # 16 bits are quick there for vectors only
        y = F.linear(x.float(), weight.float(), None if bias is None else bias.float())
        return y.type_as(x)
    if weight.dtype == torch.float32 and hardware.AVX512 and min(weight.shape) >= 64:
        return convolved(x, weight, bias)
    return F.linear(x, weight, bias)


def convolved(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """A linear layer as a 1x1 convolution, which runs on oneDNN: twice MKL's speed on AMD."""
    pixels = x.reshape(1, -1, 1, x.size(-1)).permute(0, 3, 1, 2)
    y = F.conv2d(pixels, weight[:, :, None, None], bias)
    return y.permute(0, 2, 3, 1).reshape(*x.shape[:-1], -1)


class FastLinear(nn.Linear):
    def __init__(self, layer: nn.Linear) -> None:
        nn.Module.__init__(self)
        vars(self).update(vars(layer))

    def forward(self, x: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            if x.is_cpu and x.numel() == self.in_features:
                y = vector_product(x.flatten(), self.weight).view(*x.shape[:-1], -1)
                return (y if self.bias is None else y + self.bias).type_as(x)
            return F.linear(x, self.weight, self.bias)
        if product := ready_for(self):
            return product.of_any_shape(x)
        return linear(x, self.weight, self.bias)


class FusedLoRA(LoRA):
    """For a layer that is called by itself, such as an expert's."""

    def __init__(self, layer: LoRA) -> None:
        nn.Module.__init__(self)
        vars(self).update(vars(layer))

    def forward(self, x: Tensor) -> Tensor:
        if torch.compiler.is_compiling() or not can_join([self]):
            return super().forward(x)
        product = ready_for(self) or Product([self], hardware.arithmetic_for(x))
        return product.of_any_shape(x)


def base_of(layer: Any) -> Any:
    return layer.base if type(layer) is FusedLoRA else layer


def can_join(layers: Sequence[Any]) -> bool:
    bases = [base_of(layer) for layer in layers]
    if any(type(layer) is FusedLoRA and layer.training and layer.dropout for layer in layers):
        return False  # each adapter would drop other inputs
    kinds = {type(base) for base in bases}
    if kinds not in ({FastLinear}, {QuantizedLinear}):
        return False
    if len({base.bias is None for base in bases}) > 1:
        return False
    return kinds == {FastLinear} or not any(base.is_padded for base in bases[:-1])


def lie_end_to_end(tensors: Sequence[Tensor]) -> bool:
    storages = {tensor.untyped_storage().data_ptr() for tensor in tensors}
    touching = all(a.data_ptr() + a.nbytes == b.data_ptr() for a, b in pairwise(tensors))
    return len(storages) == 1 and touching and all(tensor.is_contiguous() for tensor in tensors)


@torch.no_grad()
def lay_end_to_end(tensors: list[Tensor]) -> None:
    """Move the tensors into one block of memory, so that joining them copies nothing."""
    if not lie_end_to_end(tensors):
        parts = torch.cat(tensors).split([len(tensor) for tensor in tensors])
        for tensor, part in zip(tensors, parts, strict=True):
            tensor.data = part


def joined(tensors: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    first = tensors[0]
    if len(tensors) == 1:
        return first.to(dtype)
    is_trained = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    if is_trained or not lie_end_to_end(tensors):
        return torch.cat([tensor.to(dtype) for tensor in tensors])
    shape = (sum(map(len, tensors)), *first.shape[1:])
    return first.as_strided(shape, first.stride()).to(dtype)


def joined_bias(bases: Sequence[Any], dtype: torch.dtype) -> Tensor | None:
    return None if bases[0].bias is None else joined([base.bias for base in bases], dtype)


class Product:
    """(N, in) -> (N, the layers' outputs side by side)."""

    def __init__(
        self, layers: Sequence[Any], dtype: torch.dtype, multiply: Multiply | None = None
    ) -> None:
        self.dtype = dtype
        bases = [base_of(layer) for layer in layers]
        if multiply is None:
            weight = joined([base.weight for base in bases], bases[0].weight.dtype)
            bias = joined_bias(bases, dtype)
            if type(bases[0]) is QuantizedLinear:
                multiply = QuantizedLinear.joined(bases, weight, bias).multiply
            else:
                multiply = partial(linear, weight=weight.to(dtype), bias=bias)
        self.multiply = multiply

        # The thin matrices stay apart: merged into 16 bits, a small update would be lost.
        self.a: Tensor | None = None
        if adapters := [layer for layer in layers if type(layer) is FusedLoRA]:
            a = [layer.lora_A.weight for layer in adapters]
            b = [
                a[0].new_empty(base.out_features, 0)
                if layer is base
                else layer.lora_B.weight * layer.scale
                for layer, base in zip(layers, bases, strict=True)
            ]
            self.a = (torch.cat(a) if len(a) > 1 else a[0]).to(dtype).T
            self.b = (torch.block_diag(*b) if len(b) > 1 else b[0]).to(dtype).T

    def __call__(self, x: Tensor) -> Tensor:
        y = self.multiply(x)
        if self.a is None:
            return y
        if y.requires_grad and y._is_view():  # in place, autograd would copy it twice
            return y.addmm(x @ self.a, self.b)
        return y.addmm_(x @ self.a, self.b)

    def of_any_shape(self, x: Tensor) -> Tensor:
        y = self(x.reshape(-1, x.size(-1)).to(self.dtype))
        return y.view(*x.shape[:-1], -1).to(hardware.arithmetic_for(x))
