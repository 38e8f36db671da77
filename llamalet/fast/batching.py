"""generate.py's loop for several prompts at once, on a cache that is allocated ahead.

Each prompt has a row. As soon as a reply ends, its row goes to a waiting prompt. The shapes can be
held fixed, so this loop also serves torch.compile and CUDA graphs.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from llamalet import generate
from llamalet.batches import group_packed, pack
from llamalet.chat import ChatTokenizer
from llamalet.cli import note
from llamalet.fast.compiled_layers import compiled
from llamalet.fast.graphs import Graph, Recorder, can_record
from llamalet.generate import Sampling
from llamalet.model import KVCache, Transformer

if TYPE_CHECKING:
    from llamalet.engine import Reply

PREFILL_TOKENS = 1024  # of several prompts, packed into one pass


class StaticCache:
    """Stands in for a KVCache during one step, in which each row writes at its own position."""

    def __init__(self, memory: list[Tensor], index: tuple[Tensor, Tensor], length: int) -> None:
        self.keys, self.values = memory  # each (rows, kv_heads, capacity, head_dim)
        self.rows, self.positions = index
        self.length = length - 1  # the causal mask hides whatever lies past a row's own position

    def update(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        self.keys[self.rows, :, self.positions] = k[:, :, 0]
        self.values[self.rows, :, self.positions] = v[:, :, 0]
        return self.keys[: len(k), :, : self.length + 1], self.values[
            : len(k), :, : self.length + 1
        ]


def step_logits(
    model: Transformer, memory: list[list[Tensor]], length: int, ids_and_positions: Tensor
) -> Tensor:
    ids, positions = ids_and_positions  # each (rows,)
    index = (torch.arange(len(ids), device=ids.device), positions)
    cache: Any = [StaticCache(layer, index, length) for layer in memory]
    return model(ids[:, None], positions[:, None], cache=cache)[:, 0]


def allocate(like: list[KVCache], rows: int, capacity: int) -> list[list[Tensor]]:
    keys = like[0].keys
    shape = (rows, keys.size(1), capacity, keys.size(3))
    return [[keys.new_zeros(shape), keys.new_zeros(shape)] for _ in like]


class BatchDecoder:
    def __init__(self, model: Transformer, tokenizer: ChatTokenizer, compile: bool) -> None:
        self.model = model
        self.tokenizer = tokenizer
        if compile and model.config.num_experts > 0:
            note("experts choose their own shapes, so decoding is not compiled")
        self.compiled = compile and model.config.num_experts == 0
        self.is_warm = not self.compiled  # whether a step has been compiled
        self.recorder = Recorder()

    def can_replay(self) -> bool:
        return not self.recorder.failed and can_record(self.model)

    def record(self, step: Callable[[Tensor], Tensor], inputs: Tensor) -> Graph | None:
        """A step may run twice, as it writes the same keys to the same place."""
        plain = step(inputs) if self.compiled or not self.recorder.is_checked else None
        graph = self.recorder.record(step, inputs)
        if graph and plain is not None:
            self.recorder.check(graph(inputs), plain)
        return None if self.recorder.failed else graph

    def step_for(self, memory: list[list[Tensor]]) -> Callable[..., Tensor]:
        self.is_warm = True
        return partial(step_logits, compiled(self.model) if self.compiled else self.model, memory)

    def prefill(self, prompts: list[list[int]]) -> Iterator[tuple[int, Tensor, list[KVCache]]]:
        """For each prompt: its number, and where in a packed cache its keys and values lie."""
        device = self.model.embed_tokens.weight.device
        for group in group_packed([[prompt] for prompt in prompts], PREFILL_TOKENS):
            *inputs, paths = pack([prompts[i] for i in group], device)
            cache = [KVCache() for _ in self.model.layers]
            self.model(*inputs, keep=torch.tensor([0], device=device), cache=cache)
            for i, path in zip(group, paths, strict=True):
                yield i, torch.from_numpy(path).to(device), cache

    @torch.inference_mode()
    def stream(
        self, replies: list["Reply"], sampling: Sampling, batch_size: int
    ) -> Iterator[tuple["Reply", str]]:
        longest = max(len(reply.tokens) + reply.limit - len(reply.ids) for reply in replies)
        capacity = min(longest, max(len(reply.tokens) for reply in replies) + 512)  # it can grow
        capacity += -capacity % 16
        if self.compiled:  # each capacity is compiled anew
            capacity = max(256, 2 ** (longest - 1).bit_length())
        waiting = iter(replies)
        batch = list(islice(waiting, batch_size))
        fresh = list(range(len(batch)))  # rows whose prompt is not in the cache yet
        memory: list[list[Tensor]] = []
        replays = self.can_replay()
        fixed = self.compiled or replays  # such a step has one shape
        step = graph = None

        while not all(reply.finish_reason for reply in batch):
            # All but a prompt's last token. That one goes in with the next step.
            prompts = [batch[row].tokens[:-1] or batch[row].tokens for row in fresh]
            for i, path, cache in self.prefill(prompts):
                memory = memory or allocate(cache, len(batch), capacity)
                for (keys, values), layer in zip(memory, cache, strict=True):
                    keys[fresh[i], :, : len(path)] = layer.keys[0].index_select(1, path)
                    values[fresh[i], :, : len(path)] = layer.values[0].index_select(1, path)

            positions = [len(reply.tokens) - 1 for reply in batch]
            if max(positions) >= capacity:
                memory = [[torch.cat([t, torch.zeros_like(t)], 2) for t in pair] for pair in memory]
                capacity *= 2
                step = graph = None
            length = capacity if fixed else 16 * (max(positions) // 16 + 1)
            inputs = torch.tensor([[reply.tokens[-1] for reply in batch], positions])
            inputs = inputs.to(memory[0][0].device)
            step = step or self.step_for(memory)
            eager = partial(step, length)
            if replays and graph is None:
                graph = self.record(eager, inputs)
                replays = graph is not None
            logits = (graph or eager)(inputs)[:, : self.tokenizer.size]
            if len(batch) > 1:
                logits = logits.cpu().float()
            for reply, row in zip(batch, logits, strict=True):
                if not reply.finish_reason:
                    yield reply, reply.push(generate.sample(row, reply.tokens, sampling, reply.rng))
            fresh = self.schedule(batch, waiting, memory, fixed)

    def schedule(
        self,
        batch: list["Reply"],
        waiting: Iterator["Reply"],
        memory: list[list[Tensor]],
        fixed: bool,
    ) -> list[int]:
        """Hand finished rows to waiting prompts, and return those rows. Then close any gaps."""
        newcomers = []
        for row in range(len(batch)):
            if batch[row].finish_reason and (reply := next(waiting, None)):
                batch[row] = reply
                newcomers.append(reply)
        for row in reversed(range(len(batch))):
            if batch[row].finish_reason and not fixed:
                last = batch.pop()
                if row < len(batch):
                    batch[row] = last
                    for tensor in sum(memory, []):
                        tensor[row, :, : len(last.tokens)] = tensor[
                            len(batch), :, : len(last.tokens)
                        ]
        return [batch.index(reply) for reply in newcomers]
