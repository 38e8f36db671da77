"""Stands in for the model in generate.py's loop, and answers some of its calls without running.

When the text starts to repeat itself, the tokens that came next last time are run as draft tokens,
in the same pass as the newest one. For as long as the loop then samples those very tokens, their
logits are already here. Tokens are drawn just as without it.
"""

from typing import Any

import torch
from torch import Tensor

from llamalet import hardware
from llamalet.batches import shared_length
from llamalet.model import KVCache, Transformer

PREFILL_CHUNK = 512  # tokens in one pass, which bounds the mask and the activations
MAX_DRAFT = 15


def copy_prefix(source: list[KVCache], target: list[KVCache], length: int) -> None:
    for old, new in zip(source, target, strict=True):
        if length > 0:
            new.keys = old.keys[:, :, :length]
            new.values = old.values[:, :, :length]
        new.length = length


class Speculator:
    def __init__(self, model: Transformer, speculate: bool, earlier: "Speculator | None") -> None:
        """The prompt costs only its new tokens if it starts like an `earlier` one."""
        self.model = model
        self.speculate = speculate
        self.earlier = earlier
        self.tokens: list[int] = []  # those that the loop has fed in
        self.cache: list[KVCache] = []
        self.drafts: list[tuple[int, Tensor]] = []  # each with the logits that follow it
        self.follows: dict[tuple[int, ...], int] = {}  # where each 3 tokens last led

    def __getattr__(self, name: str) -> Any:
        return getattr(self.model, name)

    def __call__(
        self, input_ids: Tensor, cache: list[KVCache], keep: Tensor | None = None
    ) -> Tensor:
        is_prefill = not self.tokens
        for token in input_ids[0].tolist():
            self.follows[tuple(self.tokens[-3:])] = len(self.tokens)
            self.tokens.append(token)
        self.cache = cache
        if is_prefill:
            return self.prefill(input_ids)

        if self.drafts and self.drafts[0][0] == self.tokens[-1]:
            return self.drafts.pop(0)[1][None, None]
        if self.drafts:  # the rest were wrong
            copy_prefix(cache, cache, len(self.tokens) - 1)
        draft = self.draft(input_ids.is_cpu) if self.speculate else []
        if draft:
            input_ids = input_ids.new_tensor([[self.tokens[-1], *draft]])
        logits = self.model(input_ids, cache=cache)
        self.drafts = [(token, logits[0, i]) for i, token in enumerate(draft, 1)]
        return logits[:, :1]

    def prefill(self, input_ids: Tensor) -> Tensor:
        done = 0
        if self.earlier and self.earlier.cache:
            done = shared_length(self.earlier.tokens, self.tokens[:-1])
            done = min(done, self.earlier.cache[-1].length)
            copy_prefix(self.earlier.cache, self.cache, done)
        self.earlier = None
        for chunk in input_ids[:, done:].split(PREFILL_CHUNK, dim=1):
            last = torch.tensor([chunk.size(1) - 1], device=chunk.device)
            logits = self.model(chunk, keep=last, cache=self.cache)
        return logits

    def draft(self, on_cpu: bool) -> list[int]:
        """What followed the latest tokens last time: the longer they match, the more of it."""
        at = self.follows.get(tuple(self.tokens[-3:]), 0)
        earlier = self.tokens[max(0, at - MAX_DRAFT) : at]
        matched = shared_length(earlier[::-1], self.tokens[-MAX_DRAFT:][::-1])
        least = 10 if on_cpu and not hardware.ONEDNN else 3  # without tiles, drafts cost more
        return self.tokens[at : at + matched] if matched >= least else []
