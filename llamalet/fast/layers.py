"""Swap a model's layers for quicker ones that share their weights."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from llamalet import stock
from llamalet.cli import note
from llamalet.fast import probe
from llamalet.fast.attention import FusedAttention
from llamalet.fast.block import FusedBlock, groups_of
from llamalet.fast.experts import SortedMoE
from llamalet.fast.norm import FusedRMSNorm
from llamalet.fast.products import FastLinear, FusedLoRA, base_of, lay_end_to_end
from llamalet.lora import LoRA
from llamalet.model import Block, DotProductAttention, MoE, RMSNorm, Transformer


class FastDropout(nn.Dropout):
    """nn.Dropout. On a CPU, torch draws one random number at a time: a sixth of a small step."""

    def forward(self, x: Tensor) -> Tensor:
        if not (self.training and 0 < self.p < 1 and x.is_cpu) or torch.compiler.is_compiling():
            return super().forward(x)
        generator = np.random.SFC64(int(torch.randint(2**62, ())))  # so torch's seed decides
        draws = generator.random_raw(x.numel() // 4 + 1).view(np.uint16)[: x.numel()]
        kept = torch.from_numpy((draws >= int(self.p * 2**16)).view(np.uint8)).view(x.shape)
        return (x * kept.type_as(x)).mul_(1 / (1 - self.p))


def swap(model: nn.Module, old: type, make: Callable) -> None:
    """By exact type, so a subclass of the user's stays as it is."""
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if type(child) is old:
                setattr(parent, name, make(child).train(child.training))


def speed_up(
    model: Transformer, attention: str | None = None, dtype: torch.dtype = torch.float32
) -> None:
    """`attention` is "sdpa" or "eager"; by default, whichever is quicker for the case.

    `dtype` is that of the autocast under which the model will run, if any.
    """
    device = model.embed_tokens.weight.device

    def trial(fast: bool) -> probe.Results:
        small = probe.one_block_of(model)
        if fast:
            swap_in(small, attention)
        return probe.results(small, dtype)

    if device.type != "cpu" and (fault := probe.fault(trial)):
        note(f"on {device} the layers' shortcuts are off, as they failed a check: {fault}")
    else:
        swap_in(model, attention)


def swap_in(model: Transformer, attention: str | None) -> None:
    swap(model, nn.Linear, FastLinear)
    swap(model, nn.Dropout, lambda layer: FastDropout(layer.p))
    if stock.allows("fused attention", "model.DotProductAttention"):
        swap(model, DotProductAttention, lambda layer: FusedAttention(layer.config, attention))
    if stock.allows("the fused norm", "model.RMSNorm"):
        swap(model, RMSNorm, FusedRMSNorm)
    if stock.allows("sorting by expert", "model.MoE"):
        swap(model, MoE, SortedMoE)
    if stock.allows("fused LoRA", "lora.LoRA"):
        swap(model, LoRA, FusedLoRA)
    if stock.allows("the fused block", *stock.SEQUENCE_PARTS, "model.RMSNorm", "model.SwiGLU"):
        swap(model, Block, FusedBlock)
        for block in model.layers:
            for group in groups_of(block) or []:
                lay_end_to_end([base_of(layer).weight for layer in group])
