"""Attention on blocks of consecutive queries, each with only the keys that it needs."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor


class QueryBlock(NamedTuple):
    queries: slice
    keys: slice | Tensor  # or their indices, if they are scattered
    mask: Tensor  # (B, 1, queries, keys), as 0 or -inf
    first_hidden: int  # the mask is 0 for the keys before this one


def block_size(on_cpu: bool) -> int:
    return 128 if on_cpu else 2048


def is_one_block(num_queries: int, on_cpu: bool) -> bool:
    return num_queries < 1.5 * block_size(on_cpu)


def blocks_of(mask: Tensor, dtype: torch.dtype) -> list[QueryBlock]:
    """Every layer gets the same mask, so the answer is kept on it."""
    if "blocks" not in vars(mask):
        size = mask.size(2) if is_one_block(mask.size(2), mask.is_cpu) else block_size(mask.is_cpu)
        starts = range(0, mask.size(2), size)
        vars(mask)["blocks"] = [cut(mask, slice(start, start + size), dtype) for start in starts]
    return vars(mask)["blocks"]


def cut(mask: Tensor, queries: slice, dtype: torch.dtype) -> QueryBlock:
    rows = mask[:, :, queries]
    keys: slice | Tensor = slice(None)
    first_hidden = 0
    if mask.is_cpu or rows.size(2) < mask.size(2):  # else it is not worth waiting for the device
        sixteens = torch.arange(mask.size(3), device=mask.device) // 16  # so that shapes are few
        (keys,) = torch.where(torch.isin(sixteens, sixteens[rows.flatten(0, 2).any(dim=0)]))
        first, last = int(keys[0]), int(keys[-1])
        keys = slice(first, last + 1) if len(keys) == last + 1 - first else keys
        rows = rows[..., keys]
        first_hidden = int(rows.flatten(0, 2).all(dim=0).byte().argmin()) // 64 * 64
    return QueryBlock(queries, keys, torch.where(rows, 0.0, -math.inf).to(dtype), first_hidden)


def select(x: Tensor, keys: slice | Tensor) -> Tensor:
    return x[:, :, keys] if isinstance(keys, slice) else x.index_select(2, keys)


def add_at(total: Tensor, keys: slice | Tensor, part: Tensor) -> None:
    part = part.view(*total.shape[:2], -1, total.size(3))
    if isinstance(keys, slice):
        total[:, :, keys].add_(part)
    else:
        total.transpose(1, 2).index_add_(1, keys, part.transpose(1, 2))


def is_moderate(sums: Tensor) -> bool:
    """Softmax first subtracts each row's maximum, which is needed only if the sums say so."""
    low, high = sums.aminmax()
    return float(low) > 1e-12 and float(high) < 1e24


def softmax(scores: Tensor) -> Tensor:
    weights = scores.exp()
    sums = weights.sum(dim=-1, keepdim=True)
    return weights.div_(sums) if is_moderate(sums) else scores.softmax(dim=-1)


class Attend(torch.autograd.Function):
    """For bf16 on a CPU, where it takes a third of SDPA's time.

    A group's query heads lie end to end, so that their keys and values need no copies.
    """

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, blocks: list[QueryBlock]) -> Tensor:
        B, heads, T, head_dim = q.shape
        y = q.new_empty(B, T, heads, head_dim).transpose(1, 2)  # as the next layer wants it
        saved = []
        for queries, keys, mask, first_hidden in blocks:
            q_part = q.new_empty(B, heads, mask.size(2), head_dim)
            torch.mul(q[:, :, queries], head_dim**-0.5, out=q_part)
            q_part = q_part.view(B * k.size(1), -1, head_dim)
            k_part, v_part = (select(x, keys).flatten(0, 1).contiguous() for x in (k, v))
            scores = torch.bmm(q_part, k_part.mT)
            by_head = scores.view(B, heads, *mask.shape[2:])
            by_head[..., first_hidden:].add_(mask[..., first_hidden:])
            weights = softmax(scores)
            y[:, :, queries] = torch.bmm(weights, v_part).view(B, heads, -1, head_dim)
            if any(ctx.needs_input_grad):
                saved += [q_part, k_part, v_part, weights]
        ctx.save_for_backward(*saved)
        ctx.blocks = blocks
        ctx.key_shape = k.transpose(1, 2).shape
        return y

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        (grad_y,) = grads
        B, heads, _, head_dim = grad_y.shape
        grad_q = torch.empty_like(grad_y)
        grad_k, grad_v = (grad_y.new_zeros(ctx.key_shape).transpose(1, 2) for _ in range(2))
        saved = ctx.saved_tensors
        for i, (queries, keys, _, _) in enumerate(ctx.blocks):
            q_part, k_part, v_part, weights = saved[4 * i : 4 * i + 4]
            grad = grad_y[:, :, queries].reshape(q_part.shape).contiguous()
            add_at(grad_v, keys, torch.bmm(weights.mT, grad))
            grad = torch.bmm(grad, v_part.mT)  # of the weights, and then of the scores
            grad = torch.ops.aten._softmax_backward_data(grad, weights, -1, weights.dtype)
            add_at(grad_k, keys, torch.bmm(grad.mT, q_part))
            grad = torch.bmm(grad, k_part).view(B, heads, -1, head_dim)
            torch.mul(grad, head_dim**-0.5, out=grad_q[:, :, queries])
        return grad_q, grad_k, grad_v, None
