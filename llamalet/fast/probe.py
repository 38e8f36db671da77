"""Before the shortcuts run on an accelerator, compare them there with the plain model.

A device has kernels of its own, which tests on a CPU say nothing about.
"""

import copy
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from llamalet import hardware
from llamalet.batches import pack
from llamalet.model import KVCache, Transformer

# 16-bit rounding gives about a tenth of these.
TOLERANCES = {"logits": 0.05, "losses": 0.05, "gradients": 0.25}
Results = list[tuple[str, Tensor]]


def is_close(ours: Tensor, plain: Tensor, tolerance: float) -> bool:
    return bool((ours - plain).abs().mean() <= tolerance * plain.abs().mean())


def one_block_of(model: Transformer) -> Transformer:
    """It shares the embedding and the head, and has a copy of the last block."""
    block = copy.deepcopy(model.layers[-1], {id(buffer): buffer for buffer in model.buffers()})
    generator = torch.Generator().manual_seed(0)
    for weight in block.parameters():
        if not weight.any():  # as in a new block or adapter, which would hide any fault
            size = max(weight.shape) ** -0.5  # more would sharpen attention, and so its rounding
            weight.data.copy_(size * torch.randn(weight.shape, generator=generator))
    shared: dict = {id(tensor): tensor for tensor in [*model.parameters(), *model.buffers()]}
    shared[id(model.layers)] = nn.ModuleList([block])
    return copy.deepcopy(model, shared).eval()


def gradients_of(loss: Tensor, weights: Sequence[Tensor]) -> tuple[str, Tensor]:
    parts = torch.autograd.grad(loss, weights, materialize_grads=True)
    return "gradients", torch.cat([part.flatten() for part in parts]).float()


def results(model: Transformer, dtype: torch.dtype) -> Results:
    """Of each kind of call: packed, causal, and a decoding step with and without hidden keys."""
    device = model.embed_tokens.weight.device
    ids = torch.arange(192, device=device) * 37 % model.config.vocab_size
    *packed, _ = pack([part.tolist() for part in ids.split(64)], device)
    rows = ids.view(2, -1)
    prompts = ids.view(12, -1)  # enough that one row's rounding does not count
    weights = [weight for weight in model.layers.parameters() if weight.requires_grad]
    found = []
    for inputs in (packed, [rows]):
        with torch.enable_grad(), hardware.autocast(device, dtype):
            logits = model(*inputs, keep=torch.arange(0, 192, 4, device=device)).float()
            loss = F.cross_entropy(logits, ids[::4], reduction="sum")
        found.append(("logits", logits.detach()))
        if weights:
            found.append(gradients_of(loss, weights))
    with torch.inference_mode(), hardware.autocast(device, dtype):
        cache = [KVCache()]
        model(prompts[:, :8], cache=cache)
        for positions in (None, torch.tensor([[9], [3]] * 6, device=device)):
            found.append(("logits", model(prompts[:, 8:9], positions, cache=cache).float()))
    return found


def fault(trial: Callable[[bool], Results]) -> str:
    """What goes wrong, if anything does. `trial` is called without the shortcut, and then with."""
    try:
        for (name, plain), (_, ours) in zip(trial(False), trial(True), strict=True):
            if not is_close(ours, plain, TOLERANCES[name]):
                return f"the {name} differ from the plain model's"
    except Exception as error:
        return f"{type(error).__name__}: {error}".splitlines()[0][:200]
    return ""
