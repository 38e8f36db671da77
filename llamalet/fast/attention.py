"""model.DotProductAttention, with fused kernels, and without the keys that the mask hides."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from llamalet import hardware, stock
from llamalet.fast.blockwise import Attend, blocks_of, select
from llamalet.fast.loops import materialised
from llamalet.model import DotProductAttention, ModelConfig

# cuDNN's faults need a mask or many shapes. Without those, torch may choose it as it would.
WITH_CUDNN = [
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
]
CAUSAL: ContextVar[bool | None] = ContextVar("causal", default=None)


@contextmanager
def known_to_be_causal(answer: bool) -> Iterator[None]:
    """While a CUDA graph is recorded, a mask has no values to look at."""
    token = CAUSAL.set(answer)
    try:
        yield
    finally:
        CAUSAL.reset(token)


def is_causal(mask: Tensor) -> bool:
    """Every layer gets the same mask, so the answer is kept on it."""
    if (answer := CAUSAL.get()) is not None:
        return answer
    if "is_causal" not in vars(mask):
        square = mask.size(2) == mask.size(3)
        vars(mask)["is_causal"] = square and torch.equal(mask, torch.ones_like(mask).tril())
    return vars(mask)["is_causal"]


def additive(mask: Tensor, dtype: torch.dtype) -> Tensor | None:
    """As 0 or -inf, or None if it hides nothing."""
    if torch.compiler.is_compiling():
        return mask
    if "additive" not in vars(mask):
        needless = mask.is_cpu and mask.all()  # on a device, asking would mean waiting for it
        vars(mask)["additive"] = None if needless else torch.where(mask, 0.0, -math.inf).to(dtype)
    return vars(mask)["additive"]


class FusedAttention(DotProductAttention):
    def __init__(self, config: ModelConfig, kernel: str | None) -> None:
        super().__init__(config)
        self.model_is_edited = bool(stock.edits("model"))
        self.kernel = kernel
        self.assume_causal = False  # compiled code cannot look into the mask, so it is told

    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
        if self.model_is_edited:  # it may pass other shapes, or change the mask between layers
            usual = mask.shape[1:] == (1, q.size(2), k.size(2)) and k.shape == v.shape
            if not usual or not q.dtype == k.dtype == v.dtype:
                return super().forward(q, k, v, mask)
            mask = mask.clone()
        dropout = self.config.attention_dropout if self.training else 0.0
        if q.size(2) == 1 and not dropout:
            return decode(q, k, v, mask)
        # In bf16 on a CPU, SDPA takes two or three times as long as the formula.
        slow = q.is_cpu and q.dtype == torch.bfloat16 and hardware.CPU_BF16 and q.size(2) > 16
        attend = sdpa if self.kernel == "sdpa" or (self.kernel is None and not slow) else eager

        if torch.compiler.is_compiling():
            if attend is sdpa and self.assume_causal:
                with sdpa_kernel(WITH_CUDNN) if q.is_cuda else nullcontext():
                    return sdpa(q, k, v, None, dropout)
            return attend(q, k, v, torch.where(mask, 0.0, -math.inf).type_as(q), dropout)
        if attend is sdpa and is_causal(mask):
            return sdpa(q, k, v, None, dropout)

        blocks = blocks_of(mask, q.dtype)
        if slow and attend is eager and not dropout:
            return Attend.apply(q, k, v, blocks)
        parts = [
            attend(q[:, :, queries], select(k, keys), select(v, keys), part, dropout)
            for queries, keys, part, _ in blocks
        ]
        return torch.cat(parts, dim=2) if len(parts) > 1 else parts[0]


def sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float) -> Tensor:
    if q.is_cuda and (mask is not None or q.dtype != torch.bfloat16):
        # Only CUDA's flash kernel shares key heads, and it takes no mask and no older card.
        k = k.repeat_interleave(q.size(1) // k.size(1), dim=1)
        v = v.repeat_interleave(q.size(1) // v.size(1), dim=1)
    return F.scaled_dot_product_attention(
        q, k, v, mask, dropout, is_causal=mask is None, enable_gqa=True
    )


def eager(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, dropout: float) -> Tensor:
    """A group's query heads lie end to end, so that their keys and values need no copies."""
    B, heads, T, head_dim = q.shape
    grouped = (q / math.sqrt(head_dim)).reshape(B, k.size(1), -1, head_dim)
    scores = grouped @ k.mT
    weights = (scores.view(B, heads, T, -1) + mask).softmax(dim=-1)
    return (F.dropout(weights, dropout).view_as(scores) @ v).view(q.shape)


def decode(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    """One query for each row. A group's heads go in together, and so read the cache only once."""
    B, kv_heads, _, head_dim = k.shape
    grouped = q.reshape(B, kv_heads, -1, head_dim)
    if q.is_cpu and torch.compiler.is_compiling():  # sums become loops, in one piece of C++
        grouped = materialised(grouped.float() / math.sqrt(head_dim))
        scores = (grouped[:, :, :, None] * k[:, :, None]).sum(dim=-1)
        weights = materialised(scores.where(mask, -math.inf).softmax(dim=-1))
        y = (weights[..., None] * v[:, :, None]).sum(dim=-2).type_as(q)
    elif q.is_cpu and B >= 4 and q.dtype == torch.bfloat16:
        # This reads the keys as they lie, where q kᵀ would rearrange them all.
        scores = (k @ (grouped / math.sqrt(head_dim)).mT).mT.contiguous()
        y = scores.where(mask, -math.inf).softmax(dim=-1) @ v
    else:
        y = F.scaled_dot_product_attention(grouped, k, v, additive(mask, q.dtype))
    return y.reshape(q.shape)
