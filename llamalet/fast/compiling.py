"""Training through torch.compile, which fuses the small kernels between the matrix products."""

import torch

from llamalet import stock
from llamalet.cli import WORLD, note
from llamalet.config import StageSettings
from llamalet.fast.attention import FusedAttention
from llamalet.fast.graphs import can_record
from llamalet.fast.replay import is_launch_bound
from llamalet.model import Block, Transformer
from llamalet.scaling import flops_per_token

LEAST_FLOPS = 2e16  # on each rank. An H100 then saves about the time that compiling takes
LEAST_MINUTES = 3


def is_repaid(model: Transformer, settings: StageSettings, steps: int, budget: int) -> bool:
    """For pretraining, which has one shape. No clock decides, so a resumed run does the same."""
    tokens = settings.batch_size * (settings.max_len or 0) // WORLD
    is_long = steps * tokens * flops_per_token(model.config) >= LEAST_FLOPS
    if settings.minutes:
        is_long = settings.minutes >= LEAST_MINUTES
    if not is_long or is_launch_bound(model.config, min(tokens, budget)) or not can_record(model):
        return False
    try:  # it needs Triton, a C compiler and Python's headers
        torch.compile(lambda x: x + 1)(model.norm.weight.detach())
    except Exception as error:
        note(f"this run is not compiled, as a trial failed: {str(error).splitlines()[0][:200]}")
        return False
    note("compiling, which takes up to a minute: `--compile false` turns that off")
    return True


def compile_blocks(model: Transformer, causal: bool) -> None:
    """Blocks share their code, and a second length makes it general to all."""
    causal = causal and stock.allows("the causal attention kernel", *stock.SEQUENCE_PARTS)
    for name, module in model.named_modules():
        if isinstance(module, FusedAttention):
            module.assume_causal = causal
        # The number of an expert's tokens changes with every batch, so experts stay eager.
        if name.endswith("self_attn") if model.config.num_experts else isinstance(module, Block):
            module.compile()
