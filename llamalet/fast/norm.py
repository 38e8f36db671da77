"""model.RMSNorm in fewer passes over its input, with the gradient worked out by hand."""

import math
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from llamalet import hardware
from llamalet.model import RMSNorm


@cache
def constants(size: int, eps: float) -> tuple[Tensor, Tensor]:
    with torch.inference_mode(False):
        return torch.tensor(math.sqrt(size)), torch.tensor(math.sqrt(size * eps))


@cache
def signs(dtype: torch.dtype) -> Tensor:
    return torch.tensor([[1], [-1]], dtype=dtype)


@cache
def zero(dtype: torch.dtype) -> Tensor:
    return torch.zeros(1, dtype=dtype)


def inverse_rms(x: Tensor, eps: float) -> Tensor:
    """As √size / √(|x|² + size · eps), which takes only three operations."""
    root, least = constants(x.size(-1), eps)
    length = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
    return root / length.hypot_(least)


class Normalise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
        y = x.to(torch.float32, copy=True)
        scale = inverse_rms(y, eps)
        ctx.save_for_backward(x, weight, scale)
        return y.mul_(scale).mul_(weight).to(dtype)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        """It is LayerNorm's for a mean of 0, but for the part that flows through that mean."""
        x, weight, scale = ctx.saved_tensors
        grad = grads[0].type_as(x)
        grad_x, _, _ = torch.ops.aten.native_layer_norm_backward(
            grad,
            x,
            weight.shape,
            torch.zeros_like(scale),
            scale,
            weight,
            None,
            [True, False, False],
        )
        grad_weight = None
        if ctx.needs_input_grad[1]:  # that kernel would add it up in 16 bits
            grad_weight = scale.type_as(x).reshape(1, -1) @ (grad * x).reshape(-1, x.size(-1))
            grad_weight = grad_weight[0]
        mean = (grad @ weight.type_as(grad))[..., None] / x.size(-1)
        return grad_x.add_((mean * scale).type_as(x)), grad_weight, None, None


def rms_norm(x: Tensor, weight: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
    """The result is in `dtype`, or autocast would convert it once for each layer that reads it."""
    if not x.is_cpu:
        # torch's own is one kernel there, if both have one type, which autocast would make fp32.
        with torch.autocast(x.device.type, enabled=False):
            return F.rms_norm(x, weight.shape, weight.type_as(x), eps).to(dtype)
    if weight.dtype != torch.float32 and x.dtype == torch.float32:
        weight = weight.float()
    if torch.is_inference_mode_enabled() and x.numel() == x.size(-1):  # the scale is one number
        length = float(torch.linalg.vector_norm(x, dtype=torch.float32))
        scale = (length * length / x.numel() + eps) ** -0.5
        return torch.addcmul(zero(x.dtype), x, weight, value=scale).to(dtype)
    if torch.is_inference_mode_enabled() and x.dim() == 2 and x.numel() < 2**15:
        # LayerNorm is one kernel. On x and -x together, whose mean is 0, it is RMSNorm.
        both = x.unsqueeze(1) * signs(x.dtype)
        shape = both.shape[1:]
        return torch.layer_norm(both, shape, weight.expand(shape), None, eps).select(1, 0).to(dtype)
    return Normalise.apply(x, weight, eps, dtype)


class FusedRMSNorm(nn.Module):
    def __init__(self, norm: RMSNorm) -> None:
        super().__init__()
        self.eps = norm.eps
        self.weight = norm.weight

    def forward(self, x: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            return RMSNorm.forward(self, x)  # type: ignore[arg-type]
        return rms_norm(x, self.weight, self.eps, hardware.arithmetic_for(x))
