"""The sampled softmax (Jean et al., 2015): train against only a part of the vocabulary.

In a small model the head is over half of a step's work, and most of that goes on tokens which are
nowhere in the step. So the softmax runs over candidates: the step's targets, and a few of the rest.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.func import functional_call

from llamalet.batches import Batch, Example
from llamalet.dataset import Dataset
from llamalet.model import Transformer

COUNTED_WINDOWS = 4096
MULTIPLE = 64  # a kernel is built for each number of candidates, so keep to few


class Candidates(NamedTuple):
    ids: Tensor  # (candidates,)
    log_chances: Tensor  # (candidates,): the log of each one's chance to be among a step's
    columns: Tensor  # (vocab_size,): where in `ids` a token is


def token_frequencies(dataset: Dataset, vocab_size: int) -> Tensor:
    """(vocab_size,): each token's share of the text, from a sample of it."""
    numbers = range(min(COUNTED_WINDOWS, dataset.epoch_size))
    targets = torch.cat([dataset.draw(n, seed=0).sequences[0].targets for n in numbers])
    counts = torch.bincount(targets, minlength=vocab_size)
    return counts / counts.sum()


def pick(examples: Sequence[Example], frequencies: Tensor, one_in: int, step: int) -> Candidates:
    """From a whole step's examples, so that micro-batches and ranks make no difference."""
    targets = torch.cat([example.targets for example in examples])
    is_candidate = torch.bincount(targets, minlength=len(frequencies)) > 0
    others = (~is_candidate).nonzero().flatten()
    num_drawn = math.ceil(len(others) / one_in)
    num_drawn += -(int(is_candidate.sum()) + num_drawn) % MULTIPLE
    order = torch.randperm(len(others), generator=torch.Generator().manual_seed(step))
    is_candidate[others[order[:num_drawn]]] = True
    ids = is_candidate.nonzero().flatten()

    # A token is left out only if it is neither a target nor drawn.
    no_target = (1 - frequencies[ids].double()) ** len(targets)
    not_drawn = max(0.0, 1 - num_drawn / max(len(others), 1))
    chances = 1 - no_target * not_drawn
    return Candidates(ids, chances.log().float(), is_candidate.cumsum(dim=0) - 1)


def logits_and_targets(
    model: Transformer, batch: Batch, candidates: Candidates
) -> tuple[Tensor, Tensor]:
    """(N, candidates), and the (N,) columns of the targets."""
    ids, log_chances, columns = (tensor.to(batch.targets.device) for tensor in candidates)
    head = {"lm_head.weight": model.lm_head.weight.index_select(0, ids)}
    keep = {"keep": batch.target_positions}
    logits = functional_call(model, head, batch.input_ids, keep, tie_weights=False)
    # A token that is a candidate once in 20 steps stands for 20 tokens like it. Without this, the
    # model would learn that rare tokens are more common than they are.
    corrected = logits - log_chances.to(logits.dtype)
    return corrected.as_subclass(type(logits)), columns[batch.targets]
