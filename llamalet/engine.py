"""Run generate.py's loop for many prompts, and turn its tokens into text as they come."""

import contextvars
import math
import random
import weakref
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from llamalet import generate, hardware, stock
from llamalet.chat import ChatTokenizer
from llamalet.cli import MAX_COUNT, require
from llamalet.fast.batching import BatchDecoder
from llamalet.fast.products import READY
from llamalet.fast.speculation import Speculator
from llamalet.fast.tiles import Tiles
from llamalet.generate import Sampling
from llamalet.model import Transformer

LOOP_PARTS = ["generate.prefill", "generate.decode_one_token", "generate.generate"]


def check(s: Sampling) -> None:
    require(0 <= s.temperature < math.inf, "--temperature must be 0 (greedy) or more")
    require(s.top_k >= 0, "--top_k must be 0 (off) or more")
    require(0 <= s.top_p <= 1, "--top_p must be from 0 to 1")
    require(0 < s.repetition_penalty < math.inf, "--repetition_penalty must be above 0; 1 is off")
    require(1 <= s.max_new_tokens <= MAX_COUNT, f"--max_new_tokens must be from 1 to {MAX_COUNT:,}")
    require(all(s.stop), "--stop must not be empty")


@contextmanager
def watch_weights(model: Transformer) -> Iterator[Callable[[], bool]]:
    """torch counts a tensor's changes, except those that a fused optimizer makes."""
    weights = list(model.parameters())
    versions = [weight._version for weight in weights]
    steps: list[object] = []
    with register_optimizer_step_post_hook(lambda optimizer, *_: steps.append(optimizer)):
        yield lambda: bool(steps) or versions != [weight._version for weight in weights]


class Reply:
    """A reply as it grows. It finishes with "stop" at EOS or a stop string, or else "length"."""

    def __init__(
        self,
        prompt: list[int],
        number: int,
        sampling: Sampling,
        context: int,
        tokenizer: ChatTokenizer,
    ) -> None:
        self.tokens = list(prompt)  # and then the reply's
        self.ids: list[int] = []  # the reply's alone
        self.text = ""
        self.finish_reason = ""
        self.limit = min(sampling.max_new_tokens, context - len(prompt))
        # Its own random numbers, whatever else is in the batch, and unrelated to any other seed's.
        self.rng = random.Random(None if sampling.seed is None else f"{sampling.seed}/{number}")
        self.stop = sampling.stop
        self.tokenizer = tokenizer
        self.window: list[int] = []  # the last token that was decoded, and any that were not yet
        self.window_text = ""  # that first token's
        self.held = ""  # text that may be the start of a stop string

    def push(self, token: int) -> str:
        """Add a token, and return the text that is now certain."""
        self.tokens.append(token)
        self.ids.append(token)
        if token in self.tokenizer.stop_ids:
            self.finish_reason = "stop"
        else:
            self.finish_reason = "length" if len(self.ids) == self.limit else ""
            if token not in self.tokenizer.special:
                self.window.append(token)

        # A token is decoded after the one before it, which can decide if it starts with a space.
        text = self.tokenizer.decode(self.window)
        if self.finish_reason or not text.endswith("\ufffd"):  # else a character is incomplete
            self.held += text[len(self.window_text) :]
            self.window = self.window[-1:]
            self.window_text = self.tokenizer.decode(self.window)
            if self.window_text.startswith("\ufffd"):  # it is only the end of a character
                self.window, self.window_text = self.anchor()

        end = len(self.held)
        if found := [self.held.index(stop) for stop in self.stop if stop in self.held]:
            end = min(found)
            self.finish_reason = "stop"
        elif not self.finish_reason:
            starts = [i for i in range(end) if any(s.startswith(self.held[i:]) for s in self.stop)]
            end = min(starts, default=end)
        certain, self.held = self.held[:end], self.held[end:]
        self.text += certain
        return certain

    def anchor(self) -> tuple[list[int], str]:
        window = self.tokenizer.encode(".", start=False)
        return window, self.tokenizer.decode(window)


class Engine:
    def __init__(
        self,
        model: Transformer,
        tokenizer: ChatTokenizer,
        fast: bool = True,
        speculate: bool = True,
        compile: bool = False,
        tile: bool = True,
        exclusive: bool = False,  # nothing else uses or changes the model, as in a command
        autocast: torch.dtype = torch.float32,  # for a model in training, its arithmetic
    ) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self.fast = fast
        self.speculate = speculate
        self.compile = compile and fast
        self.exclusive = exclusive
        self.autocast = autocast
        self.tiles = Tiles() if fast and tile and not compile else None
        self.batch_decoder = BatchDecoder(model, tokenizer, self.compile)
        self.last: Speculator | None = None  # its cache serves a prompt that starts like its own

    @property
    def context(self) -> int:
        return self.model.config.max_position_embeddings

    def allows(self, shortcut: str) -> bool:
        return self.fast and stock.allows(shortcut, *stock.SEQUENCE_PARTS, *LOOP_PARTS)

    def tile(self) -> dict[torch.nn.Module, Any]:
        if not self.tiles:
            return {}
        embedding: Any = self.model.embed_tokens
        dtype = getattr(embedding, "dtype", embedding.weight.dtype)  # a quantized one has its own
        dtype = dtype if self.autocast == torch.float32 else self.autocast
        release = self.exclusive and not stock.edits("model") and not stock.edits("generate")
        return self.tiles.refresh(self.model, dtype, release)

    def require_room(self, prompt: list[int]) -> None:
        too_long = f"a prompt has {len(prompt)} tokens, but the model's context is {self.context}"
        require(max(len(prompt), 1) < self.context, f"{too_long}: shorten it")

    def stream(
        self,
        prompts: list[list[int]],
        sampling: Sampling,
        batch_size: int = 16,
        first_number: int = 0,
        watch: bool = True,  # whether the caller might change the weights between two tokens
    ) -> Iterator[tuple[Reply, str]]:
        """After each token, its reply and the new text. Replies begin in the prompts' order."""
        check(sampling)
        for prompt in prompts:
            self.require_room(prompt)
        replies = [
            Reply(prompt or [self.tokenizer.eos], number, sampling, self.context, self.tokenizer)
            for number, prompt in enumerate(prompts, first_number)
        ]
        while unfinished := [reply for reply in replies if not reply.finish_reason]:
            context = contextvars.copy_context()
            context.run(READY.set, self.tile())
            tokens = self.tokens(unfinished, sampling, batch_size)
            weakref.finalize(context, tokens.close)  # at exit too, while torch is still there
            with watch_weights(self.model) as weights_changed:
                while result := context.run(self.in_eval_mode, tokens):
                    yield result
                    if watch and not self.exclusive and weights_changed():
                        break  # so the KV cache is made again, from the tokens so far

    def in_eval_mode(self, tokens: Iterator[Any]) -> Any:
        """The next token, without dropout. A model that was in training goes back to it."""
        if not self.model.training:
            return next(tokens, None)
        try:
            self.model.eval()
            return next(tokens, None)
        finally:
            self.model.train()

    def tokens(
        self, replies: list[Reply], sampling: Sampling, batch_size: int
    ) -> Generator[tuple[Reply, str], None, None]:
        batched = min(len(replies), batch_size) > 1 or self.compile
        batched = batched or (self.fast and self.batch_decoder.can_replay())
        if batched and self.allows("batched and compiled decoding"):
            yield from self.batch_decoder.stream(replies, sampling, batch_size)
            return
        for reply in replies:
            model: Any = self.model
            if self.allows("speculation"):
                model = Speculator(self.model, self.speculate, self.last)
                self.last = model if self.exclusive else None
            rest = replace(sampling, max_new_tokens=reply.limit - len(reply.ids))
            for token in generate.generate(
                model, self.tokenizer, list(reply.tokens), rest, reply.rng
            ):
                yield reply, reply.push(token)
                if reply.finish_reason:
                    break
            if not reply.finish_reason:  # an edited loop has its own reasons to end
                reply.finish_reason = "stop"
                reply.text += reply.held
                yield reply, reply.held

    def generate(
        self,
        prompts: list[list[int]],
        sampling: Sampling,
        batch_size: int = 16,
        first_number: int = 0,
    ) -> list[Reply]:
        stream = self.stream(prompts, sampling, batch_size, first_number, watch=False)
        device = next(self.model.parameters()).device
        with hardware.autocast(device, self.autocast):
            return list(dict.fromkeys(reply for reply, _ in stream))
