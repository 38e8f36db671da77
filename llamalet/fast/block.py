"""model.Block in half as many operations: q, k and v are one product, and so are gate and up."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from llamalet import hardware
from llamalet.fast.norm import FusedRMSNorm, rms_norm
from llamalet.fast.products import Product, can_join, ready_for
from llamalet.model import Attention, Block, KVCache, SwiGLU

HOOKS = ["_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"]


def hooks_of(modules: Iterable[nn.Module]) -> list[dict]:
    """torch's own tables of them, so a hook that is added later shows up here too."""
    tables = [getattr(nn.modules.module, f"_global{name}") for name in HOOKS]
    return tables + [vars(module)[name] for module in modules for name in HOOKS]


def hooks_inside(block: Block) -> list[dict]:
    modules: list[nn.Module] = []
    for part in block.children():
        modules += part.modules() if type(part) in (Attention, SwiGLU) else [part]
    return hooks_of(modules)


def groups_of(block: Any) -> list[list[Any]] | None:
    """The layers that share an input. None if a program has hooked or replaced part of it."""
    attention, mlp = block.self_attn, block.mlp
    norms = {type(block.input_layernorm), type(block.post_attention_layernorm)}
    if type(attention) is not Attention or norms != {FusedRMSNorm} or any(hooks_inside(block)):
        return None
    if any("forward" in vars(module) for module in block.modules()):
        return None
    groups = [[attention.q_proj, attention.k_proj, attention.v_proj], [attention.o_proj]]
    if type(mlp) is SwiGLU:
        groups += [[mlp.gate_proj, mlp.up_proj], [mlp.down_proj]]
    return groups if all(map(can_join, groups)) else None


class Gate(torch.autograd.Function):
    """silu(gate) * up. It keeps only its input for the backward pass."""

    @staticmethod
    def forward(ctx: Any, gate_up: Tensor) -> Tensor:
        ctx.save_for_backward(gate_up)
        return gated(gate_up)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Tensor:
        (gate_up,) = ctx.saved_tensors
        gate, up = gate_up.chunk(2, dim=1)
        result = torch.empty_like(gate_up)
        grad_gate, grad_up = result.chunk(2, dim=1)
        torch.mul(grads[0], up, out=grad_gate)
        torch.ops.aten.silu_backward(grad_gate, gate, grad_input=grad_gate)
        torch.ops.aten.silu(gate, out=grad_up).mul_(grads[0])
        return result


def gated(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=1)
    return F.silu(gate).mul_(up)


def by_token(cos: Tensor, signed_sin: Tensor, dtype: torch.dtype) -> list[Tensor]:
    """(B, T, 1, head_dim). Every layer gets the same tables, so the answer is kept on them."""
    if "by_token" not in vars(cos):
        vars(cos)["by_token"] = [t.transpose(1, 2).to(dtype, copy=True) for t in (cos, signed_sin)]
    return vars(cos)["by_token"]


class Steps:
    """A block's forward pass, with each part looked up once."""

    def __init__(self, block: Any, products: list[Product]) -> None:
        self.hooks = hooks_inside(block)
        self.qkv, self.o, *self.swiglu = products
        self.dtype = self.qkv.dtype
        first, second = block.input_layernorm, block.post_attention_layernorm
        self.first_norm = (first.weight, first.eps)
        self.second_norm = (second.weight, second.eps)
        self.attention = block.self_attn
        self.attend = block.self_attn.attend.forward
        self.mlp = block.mlp
        self.dropout = block.dropout

    def __call__(self, x: Tensor, rope: tuple, mask: Tensor, cache: KVCache | None) -> Tensor:
        B, T, D = x.shape
        x = x.reshape(B * T, D)
        # The residual stream takes the products' type too, unless it could overflow in that.
        if x.is_cpu and x.dtype != self.dtype and self.dtype != torch.float16:
            x = x.to(self.dtype)
        q, k, v = self.heads(self.qkv(rms_norm(x, *self.first_norm, self.dtype)), B, T, rope)
        if cache is not None:
            k, v = cache.update(k, v)
        y = self.attend(q, k, v, mask)
        x = self.added(x, self.o(y.transpose(1, 2).reshape(B * T, -1)))

        normed = rms_norm(x, *self.second_norm, self.dtype)
        if not self.swiglu:
            return self.added(x.view(B, T, D), self.mlp(normed.view(B, T, D)))
        gate_up, down = self.swiglu
        y = gate_up(normed)
        y = Gate.apply(y) if y.requires_grad else gated(y)
        return self.added(x, down(y)).view(B, T, D)

    def heads(self, qkv: Tensor, B: int, T: int, rope: tuple) -> tuple[Tensor, Tensor, Tensor]:
        """Queries and keys are rotated together."""
        config = self.attention.config
        sizes = [config.num_attention_heads, config.num_key_value_heads]
        qk, v = qkv.view(B, T, -1, config.head_dim).split_with_sizes([sum(sizes), sizes[1]], 2)
        if config.qk_norm:
            q, k = qk.split_with_sizes(sizes, 2)
            qk = torch.cat([self.attention.q_norm(q), self.attention.k_norm(k)], dim=2)
        cos, signed_sin = by_token(rope[0], rope[1], qk.dtype)
        qk = (qk * cos).addcmul_(qk.roll(config.head_dim // 2, -1), signed_sin)
        q, k = qk.split_with_sizes(sizes, 2)
        return q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)

    def added(self, x: Tensor, y: Tensor) -> Tensor:
        return x + (self.dropout(y) if self.dropout.training else y)


class FusedBlock(Block):
    def __init__(self, block: Block) -> None:
        nn.Module.__init__(self)
        vars(self).update(vars(block))

    def forward(self, x: Tensor, rope: tuple, mask: Tensor, cache: KVCache | None) -> Tensor:
        if torch.compiler.is_compiling():  # the compiler fuses for itself
            return super().forward(x, rope, mask, cache)
        steps = ready_for(self)
        if steps is None and (groups := groups_of(self)):
            dtype = hardware.arithmetic_for(x)
            steps = Steps(self, [Product(group, dtype) for group in groups])
        if steps is None or any(steps.hooks):
            return super().forward(x, rope, mask, cache)
        return steps(x, rope, mask, cache)
