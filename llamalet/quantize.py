"""Frozen weights in 8 or 4 bits, for generating in less memory and for QLoRA.

    int8    weight = scale * q                 q from -127 to 127, a scale for each row
    int4    weight = scale * (q - 8) + zero    q from 0 to 15, both for each 32 weights of a row

Only torch's own nn.Linear and nn.Embedding are swapped, so edits to model.py still apply.
"""

import copy
import math
from functools import cache
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from llamalet import hardware
from llamalet.fast.loops import Int4Loop, Int8Loop

Bits = Literal["int8", "int4"]
GROUP = 32
BLOCK = 64 if hardware.AVX512 else 32  # torch's int4 kernel takes this many rows together
KERNEL_ROWS = 96  # for more tokens, restoring the matrix and an ordinary product are quicker


def to_int8(weight: Tensor) -> tuple[Tensor, Tensor]:
    """(out, in) and (out,). Scales are rounded to bf16 first, as the kernel will read them."""
    scale = (weight.abs().amax(dim=1) / 127).clamp(min=1e-30).bfloat16()
    return (weight / scale[:, None]).round_().clamp_(-127, 127).to(torch.int8), scale


def to_int4(weight: Tensor) -> tuple[Tensor, Tensor]:
    """(out / BLOCK, in, BLOCK / 2) and (in / GROUP, out, 2).

    A byte holds one column of two rows, half a block apart, as the kernel wants it.
    """
    groups = F.pad(weight, (0, 0, 0, -len(weight) % BLOCK)).unflatten(1, (-1, GROUP))
    low, high = groups.amin(dim=2, keepdim=True), groups.amax(dim=2, keepdim=True)
    # The levels span the whole range: clipping it lowers the squared error, but raises the loss.
    scale = ((high - low) / 15).clamp(min=1e-30).bfloat16().float()
    # A column of small weights tends to meet large inputs, which magnify its errors. So the levels
    # are shifted to hit each group's smallest column exactly. That more than halves the damage.
    column_sizes = F.normalize(weight).square_().sum(dim=0).view(1, -1, GROUP)
    anchor = groups.take_along_dim(column_sizes.argmin(dim=2, keepdim=True), dim=2)
    zero = (anchor + (8 - ((anchor - low) / scale).round()) * scale).bfloat16()
    q = (groups - zero).div_(scale).round_().add_(8).clamp_(0, 15).to(torch.uint8)
    halves = q.view(-1, 2, BLOCK // 2, weight.size(1))
    scales = torch.cat([scale.bfloat16(), zero], dim=2)
    return (halves[:, 0] | halves[:, 1] << 4).mT, scales.transpose(0, 1)


@cache
def int4_kernel_works() -> bool:
    """Its layout is private to torch, and differs between CPUs. So it is tried once."""
    with torch.device("cpu"):
        weight = torch.arange(2 * BLOCK * 2 * GROUP).view(2 * BLOCK, -1).float().square().sin()
        layer = QuantizedLinear(weight.shape, "int4", has_kernel=True).fill(weight)
    x = weight[:1].bfloat16()
    try:
        expected = x.float() @ layer.restored(torch.float32)
        return torch.allclose(layer.kernel(x).float(), expected, atol=0.3)
    except (AttributeError, RuntimeError):
        return False


class FrozenProduct(torch.autograd.Function):
    """Restores the matrix again going backward, where autograd would keep every layer's."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: "QuantizedLinear") -> Tensor:
        ctx.layer = layer
        y = x.new_empty(len(x), layer.out_features)
        for outputs in layer.slices():
            y[:, outputs] = x @ layer.restored(x.dtype, outputs)
        return y

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        (grad,) = grads
        total = grad.new_zeros(len(grad), ctx.layer.in_features, dtype=torch.float32)
        for outputs in ctx.layer.slices():
            total += grad[:, outputs] @ ctx.layer.restored(grad.dtype, outputs).T
        return total, None


class QuantizedLinear(nn.Module):
    weight: Tensor
    scales: Tensor

    def __init__(self, shape: torch.Size, bits: Bits, has_kernel: bool | None = None) -> None:
        """It is empty until fill() is called."""
        super().__init__()
        self.out_features, self.in_features = shape
        self.bits = bits if self.in_features % GROUP == 0 else "int8"
        self.bias: nn.Parameter | None = None
        self.loop: Int8Loop | Int4Loop | None = None
        if self.bits == "int8":
            fits = self.in_features % GROUP == 0
            self.has_kernel = fits and hasattr(torch, "_weight_int8pack_mm")
            weight = torch.empty(shape, dtype=torch.int8)
            scales = torch.empty(self.out_features, dtype=torch.bfloat16)
        else:
            self.has_kernel = int4_kernel_works() if has_kernel is None else has_kernel
            blocks = math.ceil(self.out_features / BLOCK)
            weight = torch.empty(blocks, self.in_features, BLOCK // 2, dtype=torch.uint8)
            scales = torch.empty(self.in_features // GROUP, blocks * BLOCK, 2, dtype=torch.bfloat16)
        self.register_buffer("weight", weight)
        self.register_buffer("scales", scales)

    def slices(self) -> list[slice]:
        """Of the outputs. Only so much of the matrix is at full size at one time."""
        weights = 2**20 if self.weight.is_cpu else 2**26
        size = BLOCK * max(4, weights // self.in_features // BLOCK)
        return [slice(start, start + size) for start in range(0, self.out_features, size)]

    def stored(self, outputs: slice) -> tuple[Tensor, Tensor]:
        if self.bits == "int8":
            return self.weight[outputs], self.scales[outputs]
        blocks = slice(outputs.start // BLOCK, outputs.stop // BLOCK)
        return self.weight[blocks], self.scales[:, outputs]

    def fill(self, weight: Tensor) -> "QuantizedLinear":
        convert = to_int4 if self.bits == "int4" else to_int8
        for outputs in self.slices():
            parts = convert(weight[outputs].float())
            for target, part in zip(self.stored(outputs), parts, strict=True):
                target.copy_(part)
        return self

    def restored(self, dtype: torch.dtype, outputs: slice = slice(0, 2**30)) -> Tensor:
        """The matrix, transposed: (in, out)."""
        values, scales = self.stored(outputs)
        if self.bits == "int8":
            return values.to(dtype).mul_(scales[:, None]).T
        pairs = values.transpose(0, 1)  # (in, out / BLOCK, BLOCK / 2)
        q = torch.cat([pairs & 15, pairs >> 4], dim=2).to(dtype).sub_(8)
        scale, zero = scales.movedim(2, 0)[:, :, None].to(dtype).contiguous()
        groups = q.view(len(scale), GROUP, -1).mul_(scale).add_(zero)
        return groups.view(self.in_features, -1)[:, : self.out_features - outputs.start]

    def prepare_loop(self) -> None:
        """Compiled code then takes it in place of the kernel."""
        if self.has_kernel and self.weight.is_cpu and not self.loop:
            self.loop = (Int8Loop if self.bits == "int8" else Int4Loop)(self.weight, self.scales)

    def kernel(self, rows: Tensor) -> Tensor:
        """Reads the small weights as they are. Decoding is bound by that reading."""
        if self.loop and len(rows) == 1 and torch.compiler.is_compiling():
            return self.loop(rows[0])[None, : self.out_features].type_as(rows)
        if self.bits == "int8":
            return torch._weight_int8pack_mm(rows, self.weight, self.scales)
        packed = self.weight.view(-1, self.in_features // 2)
        y = torch._weight_int4pack_mm_for_cpu(rows, packed, GROUP, self.scales)
        return y if y.size(1) == self.out_features else y[:, : self.out_features]

    @property
    def is_padded(self) -> bool:
        return self.bits == "int4" and self.out_features % BLOCK > 0

    @staticmethod
    def joined(
        layers: list["QuantizedLinear"], weight: Tensor, bias: Tensor | None
    ) -> "QuantizedLinear":
        """One layer with the outputs of all, given their weights end to end."""
        if len(layers) == 1:
            return layers[0]
        whole = copy.copy(layers[0])
        scales = torch.cat([layer.scales for layer in layers], dim=int(whole.bits == "int4"))
        whole._buffers, whole._parameters = {}, {}
        vars(whole).update(weight=weight, scales=scales, bias=bias)
        whole.out_features = sum(layer.out_features for layer in layers)
        return whole

    def multiply(self, x: Tensor) -> Tensor:
        """(N, in) -> (N, out)"""
        few = len(x) <= KERNEL_ROWS and not x.requires_grad
        if few and x.is_cpu and x.dtype == torch.bfloat16 and self.has_kernel:
            y = self.kernel(x.contiguous())
        elif x.is_cpu and not hardware.is_native(x.dtype):
            y = FrozenProduct.apply(x.float(), self).type_as(x)
        else:
            y = FrozenProduct.apply(x, self)
        return y if self.bias is None else y + self.bias.type_as(y)

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, self.in_features).to(hardware.arithmetic_for(x))
        return self.multiply(rows).view(*x.shape[:-1], -1)


class QuantizedEmbedding(nn.Module):
    """Looks tokens up in an int8 matrix, which may be the head's."""

    def __init__(self, table: QuantizedLinear, dtype: torch.dtype) -> None:
        super().__init__()
        self.table = table
        self.dtype = dtype

    @property
    def weight(self) -> Tensor:
        return self.table.weight

    def forward(self, ids: Tensor) -> Tensor:
        return self.weight[ids].to(self.dtype) * self.table.scales[ids, None]


def allocate_together(layers: list[QuantizedLinear]) -> None:
    """One block for all their weights, and one for all their scales. Apart, they would lie among
    the loader's full-size copies, and leave gaps that the process never gets back."""
    for name in ("weight", "scales"):
        tensors = [getattr(layer, name) for layer in layers]
        sizes = [t.nbytes + -t.nbytes % 64 for t in tensors]  # the kernels need that alignment
        parts = torch.empty(sum(sizes), dtype=torch.uint8).split(sizes)
        for layer, tensor, part in zip(layers, tensors, parts, strict=True):
            setattr(layer, name, part[: tensor.nbytes].view(tensor.dtype).view(tensor.shape))


class Quantizer:
    """Converts a checkpoint's matrices as they are read, so that all are never held at full size.

    The embedding and the head lose most from 4 bits, so they get 8.
    """

    def __init__(self, model: nn.Module, bits: Bits) -> None:
        """`model` is an empty one, which tells the layers' types and shapes."""
        with torch.device("meta"):
            self.layers = {
                path: QuantizedLinear(layer.weight.shape, bits)
                for path, layer in model.named_modules()
                if path.endswith("_proj") and type(layer) is nn.Linear
            }
        if self.layers:
            allocate_together(list(self.layers.values()))

    def take(self, name: str, tensor: Tensor) -> Tensor:
        """Returns the tensor, or if it was converted, its shape without memory."""
        layer = self.layers.get(name.removesuffix(".weight"))
        if not layer or tensor.shape != (layer.out_features, layer.in_features):
            hardware.trim_memory()  # of what it took to read an embedding
            return tensor
        layer.fill(tensor)
        return tensor.to("meta")

    def swap(self, model: Any, keep_embedding: bool) -> None:
        """Once the other weights are in the model."""
        for path, layer in self.layers.items():
            layer.bias = model.get_submodule(path).bias
            model.set_submodule(path, layer)
        kinds = (type(model.embed_tokens), type(model.lm_head))
        if keep_embedding or kinds != (nn.Embedding, nn.Linear) or model.lm_head.bias is not None:
            return
        embedding, head = model.embed_tokens.weight, model.lm_head.weight
        table = model.lm_head = QuantizedLinear(head.shape, "int8").fill(head.detach())
        if head is not embedding:
            table = QuantizedLinear(embedding.shape, "int8").fill(embedding.detach())
        model.embed_tokens = QuantizedEmbedding(table, embedding.dtype)
