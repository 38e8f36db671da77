"""Training through torch.compile, which fuses the small kernels between the matrix products."""

import math

import torch
import torch.nn.functional as F

from llamalet import stock
from llamalet.cli import WORLD, note
from llamalet.config import StageSettings
from llamalet.fast import probe
from llamalet.fast.attention import FusedAttention
from llamalet.fast.graphs import can_record
from llamalet.fast.loss import training_forward
from llamalet.fast.replay import is_launch_bound
from llamalet.model import Block, Transformer
from llamalet.scaling import flops_per_token

LEAST_FLOPS = 2e16  # on each rank. That is a minute or more on the quickest cards
LEAST_MINUTES = 3


def is_repaid(model: Transformer, settings: StageSettings, steps: int, batch_tokens: int) -> bool:
    """For pretraining, which has one shape. No clock decides, so a resumed run does the same."""
    tokens = steps * settings.batch_size * (settings.max_len or 0) / WORLD
    is_long = tokens * flops_per_token(model.config) >= LEAST_FLOPS
    if settings.minutes:
        is_long = settings.minutes >= LEAST_MINUTES
    return is_long and not is_launch_bound(model.config, batch_tokens) and can_record(model)


def works(model: Transformer, dtype: torch.dtype, rows: int, length: int) -> bool:
    """Tries one block and the loss. They have the run's shape, so it reuses what is compiled."""
    note("compiling, which takes up to a minute: `--compile false` turns that off")
    config = model.config
    positions = torch.arange(rows * length, device=model.embed_tokens.weight.device)
    ids = positions * 37 % config.vocab_size

    def trial(compiled: bool) -> probe.Results:
        small = probe.one_block_of(model)
        small.train(not config.attention_dropout and not config.residual_dropout)
        if compiled:
            compile_blocks(small, causal=True)
        with training_forward(small, dtype, fast=True, compiled=compiled):
            logits = small(ids.view(rows, length), keep=positions)
            losses = F.cross_entropy(logits, ids.roll(-1), reduction="none")
        weights = list(small.layers.parameters())
        return [("losses", losses.detach()), probe.gradients_of(losses.sum() / rows, weights)]

    if fault := probe.fault(trial):
        note(f"compiling is off, as it failed a check: {fault}")
    return not fault


def by_default(
    model: Transformer, settings: StageSettings, steps: int, budget: int, dtype: torch.dtype
) -> bool:
    length = settings.max_len or 1
    rows = min(math.ceil(settings.batch_size / WORLD), max(budget // length, 1))  # of a micro-batch
    return is_repaid(model, settings, steps, rows * length) and works(model, dtype, rows, length)


def compile_blocks(model: Transformer, causal: bool) -> None:
    """Blocks share their code, and a second length makes it general to all."""
    causal = causal and stock.allows("the causal attention kernel", *stock.SEQUENCE_PARTS)
    torch._dynamo.config.skip_nnmodule_hook_guards = False  # or one with a hook would share it too
    for name, module in model.named_modules():
        if isinstance(module, FusedAttention):
            module.assume_causal = causal
        # The number of an expert's tokens changes with every batch, so experts stay eager.
        if name.endswith("self_attn") if model.config.num_experts else isinstance(module, Block):
            module.compile()
