"""Examples, and how several of them become the tensors of one batch.

Packing sorts the sequences and lays them in one row as a prefix tree: what a sequence shares with
the one before it is not repeated. So nothing is padded, and a pair's prompt or a common system turn
is computed once.

    A B C D      input_ids     A B C D E F G
    A B E        position_ids  0 1 2 3 2 0 1
    F G          E attends to A, B and E; G attends to F and G
"""

import os
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from llamalet.cli import require
from llamalet.data.records import Record


class Chat(NamedTuple):
    token_ids: list[int]  # as the chat template renders it
    answer_spans: list[tuple[int, int]]  # token_ids[start:end] is an answer, with its EOS

    @classmethod
    def from_flags(cls, token_ids: list[int], is_answer: list[bool]) -> "Chat":
        edges = np.flatnonzero(np.diff([False, *is_answer, False])).tolist()
        return cls(token_ids, list(zip(edges[::2], edges[1::2], strict=True)))


@dataclass
class Example:
    input_ids: Tensor  # (T,)
    targets: Tensor  # (T,): the token that each position is to predict
    loss_mask: Tensor  # (T,): True where that prediction counts
    index: int = 0  # its number in the dataset

    def __post_init__(self) -> None:
        advice = "a loss mask is True or False: to weigh tokens, multiply their losses instead"
        require(not self.loss_mask.is_floating_point(), advice)

    @property
    def num_targets(self) -> int:
        return int(self.loss_mask.sum())

    @property
    def sequences(self) -> list["Example"]:
        return [self]


@dataclass
class Pair:
    """Two sequences that always go into the same batch."""

    chosen: Example
    rejected: Example
    index: int = 0

    @property
    def sequences(self) -> list[Example]:
        return [self.chosen, self.rejected]


@dataclass
class Prompt:
    """In GRPO, the model writes the answers."""

    ids: list[int]
    record: Record
    index: int = 0

    @property
    def sequences(self) -> list[Example]:
        tokens = torch.tensor(self.ids)
        return [Example(tokens[:-1], tokens[1:], torch.zeros(len(tokens) - 1, dtype=torch.bool))]


Item = Example | Pair | Prompt


class Layout(NamedTuple):
    """Where the tokens of some sequences lie in a batch."""

    input_ids: Tensor
    position_ids: Tensor | None
    attention_mask: Tensor | None
    paths: list[np.ndarray]  # for each sequence, its tokens' indices in the flattened input_ids


@dataclass
class Batch:
    input_ids: Tensor  # (1, T) if packed, else (B, T), padded on the right
    position_ids: Tensor | None  # these two are None unless it is packed
    attention_mask: Tensor | None
    paths: list[np.ndarray]
    target_positions: Tensor  # (N,): indices in the flattened input_ids where the loss mask is True
    targets: Tensor  # (N,)
    sequence_ids: Tensor  # (N,): the sequence that each target belongs to
    indices: Tensor  # the examples' or pairs' numbers in the dataset

    @property
    def num_sequences(self) -> int:
        return len(self.paths)

    @cached_property
    def sequence_mask(self) -> Tensor:
        """(sequences, B * T): 1 where a token is part of a sequence."""
        mask = torch.zeros(len(self.paths), self.input_ids.numel())
        for row, path in zip(mask.numpy(), self.paths, strict=True):
            row[path] = 1
        return mask.to(self.input_ids.device)


def shared_length(a: list[int], b: list[int]) -> int:
    return len(os.path.commonprefix([a, b]))  # type: ignore[type-var]


def pack(sequences: list[list[int]], device: torch.device) -> Layout:
    multiple = 16 if device.type == "cpu" else 128  # kernels are built for each shape: keep to few
    size = sum(map(len, sequences)) + multiple
    positions = np.zeros(size, np.int64)
    ends = np.arange(1, size + 1)  # token j is visible to tokens j up to ends[j], its subtree
    row: list[int] = []
    previous: list[int] = []
    path = np.arange(0)
    paths = [path] * len(sequences)
    for i in sorted(range(len(sequences)), key=sequences.__getitem__):
        ids = sequences[i]
        shared = shared_length(previous, ids)
        path = np.concatenate([path[:shared], len(row) + np.arange(len(ids) - shared)])
        row += ids[shared:]
        positions[path] = np.arange(len(ids))
        ends[path] = len(row)
        paths[i] = path
        previous = ids
    row += [0] * (-len(row) % multiple)

    input_ids, position_ids, subtree_ends = torch.from_numpy(
        np.stack([row, positions[: len(row)], ends[: len(row)]])
    ).to(device)
    index = torch.arange(len(row), device=device)
    mask = (index <= index[:, None]) & (index[:, None] < subtree_ends)  # (queries, keys)
    return Layout(input_ids[None], position_ids[None], mask[None, None], paths)


def pad(sequences: list[Tensor], device: torch.device) -> Layout:
    """A row for each sequence. Padding comes after its tokens, so they never attend to it."""
    input_ids = pad_sequence(sequences, batch_first=True)
    paths = [i * input_ids.size(1) + np.arange(len(ids)) for i, ids in enumerate(sequences)]
    return Layout(input_ids.to(device), None, None, paths)


def collate(items: Sequence[Item], device: torch.device, packed: bool) -> Batch:
    sequences = [sequence for item in items for sequence in item.sequences]
    if packed:
        layout = pack([sequence.input_ids.tolist() for sequence in sequences], device)
    else:
        layout = pad([sequence.input_ids for sequence in sequences], device)
    loss_mask = np.concatenate([sequence.loss_mask.numpy() for sequence in sequences]).astype(bool)
    columns = [
        np.concatenate(layout.paths),
        np.concatenate([sequence.targets.numpy() for sequence in sequences]),
        np.repeat(np.arange(len(sequences)), [len(path) for path in layout.paths]),
    ]
    target_positions, targets, sequence_ids = (torch.tensor(c[loss_mask]) for c in columns)
    indices = torch.tensor([item.index for item in items])
    tensors = (tensor.to(device) for tensor in (target_positions, targets, sequence_ids, indices))
    return Batch(*layout, *tensors)


def group_packed(
    items: list[list[list[int]]], budget: int, prompt_lengths: Sequence[int] = ()
) -> list[list[int]]:
    """Groups of indices that pack into about `budget` tokens. An item is a list of sequences.

    A long prompt that items share is allowed on top of the budget, or each group would repeat it.
    """

    def new_tokens(previous: list[int], sequences: list[list[int]]) -> int:
        return sum(len(b) - shared_length(a, b) for a, b in pairwise([previous, *sequences]))

    order = sorted(range(len(items)), key=lambda i: items[i][0])
    costs, shares = [], []  # an item's new tokens, and how much of its prompt is already there
    previous: list[int] = []
    for i in order:
        sequences = sorted(items[i])
        costs.append(new_tokens(previous, sequences))
        prompt_length = prompt_lengths[i] if prompt_lengths else 0
        shares.append(min(shared_length(previous, sequences[0]), prompt_length))
        previous = sequences[-1]

    # Items with one prompt, such as GRPO's replies, begin a new group unless they all fit.
    needs = list(costs)
    following = 0
    for n in reversed(range(len(order))):
        if prompt_lengths and shares[n] == prompt_lengths[order[n]] > 0:
            following += costs[n]
        else:
            needs[n] += following
            following = 0

    groups: list[list[int]] = []
    sizes: list[int] = []
    for i, cost, need, shared in zip(order, costs, needs, shares, strict=True):
        allowance = shared if shared > budget // 4 else 0
        if not groups or sizes[-1] + need > budget + allowance:
            groups.append([])
            sizes.append(new_tokens([], sorted(items[i])))
        else:
            sizes[-1] += cost
        groups[-1].append(i)
    return join_small(groups, sizes, budget)


def join_small(groups: list[list[int]], sizes: list[int], budget: int) -> list[list[int]]:
    """Each pass has a fixed cost, so the smallest groups join the largest that have room."""
    # A long item has already set the peak of memory, so the others may come closer to it.
    room = max(budget, min(max(sizes, default=0), 1.5 * budget))
    waiting = deque(sorted(zip(sizes, groups, strict=True)))
    joined = []
    while waiting:
        size, group = waiting.pop()
        while waiting and size + waiting[0][0] <= room:
            more, other = waiting.popleft()
            size += more
            group += other
        joined.append(group)
    return joined


def group_padded(items: Sequence[Item], budget: int) -> list[list[int]]:
    lengths = [max(len(sequence.input_ids) for sequence in item.sequences) for item in items]
    groups: list[list[int]] = []
    for i in sorted(range(len(items)), key=lambda i: -lengths[i]):  # a group's first is its longest
        rows = (len(groups[-1]) + 1) * len(items[i].sequences) if groups else 0
        if not groups or rows * lengths[groups[-1][0]] > budget:
            groups.append([])
        groups[-1].append(i)
    return groups


def micro_batches(
    items: Sequence[Item], budget: int, device: torch.device, packed: bool
) -> Iterator[Batch]:
    """Batches of at most about `budget` tokens, but for an item that is longer by itself."""
    if packed:
        ids = [[sequence.input_ids.tolist() for sequence in item.sequences] for item in items]
        first_targets = [int(item.sequences[0].loss_mask.numpy().argmax()) for item in items]
        groups = group_packed(ids, budget, prompt_lengths=first_targets)
    else:
        groups = group_padded(items, budget)
    for group in groups:
        yield collate([items[i] for i in group], device, packed)
