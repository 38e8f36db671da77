"""One token's products on a CPU, written so that torch.compile makes them loops of C++.

Each takes x as (in,), and returns (out,) in fp32. Quantized weights are read as 32-bit words, since
the compiler has quick vector code for those and not for bytes.
"""

from functools import reduce
from operator import add

import torch
from torch import Tensor

LANES = 16  # two of AVX2's vectors


def materialised(x: Tensor) -> Tensor:
    """Makes torch.compile store x, and not compute it again inside each loop that reads it."""
    return x.as_strided(x.shape, x.stride())


def vector_product(x: Tensor, weight: Tensor) -> Tensor:
    x = materialised(x.float())
    # Four rows share a loop. With one, each addition would wait for the one before.
    return torch.cat([(rows * x).sum(dim=1) for rows in weight.chunk(4)])


class Int8Loop:
    def __init__(self, weight: Tensor, scales: Tensor) -> None:
        self.words = weight.view(torch.int32)  # (out, in / 4)
        self.scales = scales

    def __call__(self, x: Tensor) -> Tensor:
        columns = materialised(x.float().view(-1, 4).T.contiguous())  # one for each byte of a word
        sums = []
        for half in self.words.chunk(2):
            # Each byte moves to the top of its word, so that it keeps its sign.
            a, b, c, d = (((half << (24 - 8 * i)) & -(2**24)) * columns[i] for i in range(4))
            sums.append(((a + b) + (c + d)).sum(dim=1))
        return torch.cat(sums) * self.scales / 2**24


class Int4Loop:
    """A word holds 8 columns of one row, and the words of LANES rows lie side by side."""

    def __init__(self, weight: Tensor, scales: Tensor) -> None:
        """From quantize.to_int4's layout. This one takes as much memory again."""
        groups = len(scales)
        q = torch.cat([weight & 15, weight >> 4], dim=2).mT.flatten(0, 1)  # (out, in)
        words = (q[:, ::2] | (q[:, 1::2] << 4)).contiguous().view(torch.int32)
        self.words = words.view(-1, LANES, groups, 4).movedim(1, 3).contiguous()
        self.scales = scales.reshape(groups, -1, LANES, 2).permute(1, 0, 3, 2).contiguous()

    def __call__(self, x: Tensor) -> Tensor:
        x = x.float().view(-1, 32)  # (groups, columns)
        # Nibble i stays in its place, where it is worth 16 ** i, so its column is divided by that.
        # Only the last must move down, off the sign bit.
        places = (torch.arange(32) % 8).clamp(max=6)
        columns = materialised(x / (1 << (4 * places)))
        by_word = []
        for w, words in enumerate(self.words.unbind(2)):  # (out / LANES, groups, LANES)
            nibbles = [words & (15 << (4 * i)) for i in range(7)]
            nibbles.append((words >> 4) & (15 << 24))
            terms = [q * columns[:, 8 * w + i, None] for i, q in enumerate(nibbles)]
            by_word.append(reduce(add, terms))
        total = x.sum(dim=1, keepdim=True)
        scale, zero = self.scales.unbind(2)
        by_group = (reduce(add, by_word) - 8 * total) * scale + total * zero
        return by_group.sum(dim=1).flatten()
