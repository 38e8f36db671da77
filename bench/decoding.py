"""Decoding beside transformers and llama.cpp: warmed up, then timed from prefill to last token."""

import re
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from bench import limits
from bench.common import PLAIN, Row, gguf_file, timed, weight_counts
from llamalet import api, hardware, hub, tokenizer_files

NEW = 128
Generate = Callable[
    [list[list[int]], float], object
]  # prompts and temperature; EOS does not stop it


def prompts(args: Namespace, work: str) -> list[list[int]]:
    tokenizer = tokenizer_files.load_tokenizer(hub.find(args.model))
    words = (args.data / "text/tinystories_lowercase.txt").read_text("utf-8").split()[:9999]
    texts = {
        "one": ["Write a long story about a dragon."],
        "batch": [
            "Continue this story: " + " ".join(words[500 * i : 500 * i + 5 + 6 * i])
            for i in range(16)
        ],
        "repeat": ["Repeat the following text exactly, word for word:\n\n" + " ".join(words[:130])],
    }
    return [tokenizer.prompt([{"role": "user", "content": text}]) for text in texts[work]]


def ours(args: Namespace, rows: int, as_library: bool = False, **options: Any) -> Generate:
    if as_library:
        llm = api.load(args.model, device=args.device)
    else:
        hardware.keep_memory()
        loading = api.Loading(args.device, **options)
        llm = api.open_model(args.model, loading, exclusive=True, alone=rows == 1)
    llm.tokenizer.stop_ids = []

    def generate(batch: list[list[int]], temperature: float) -> None:
        llm.engine.last = None  # no cache is kept from the last run
        llm.replies(batch, temperature=temperature, top_p=0.9, max_new_tokens=NEW, seed=0)

    return generate


def transformers_side(args: Namespace, rows: int, dtype: str) -> Generate:
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype).to(
        args.device
    )

    def generate(batch: list[list[int]], temperature: float) -> None:
        width = max(map(len, batch))
        ids = torch.tensor(
            [[-1] * (width - len(prompt)) + prompt for prompt in batch], device=args.device
        )
        sampling = (
            {"do_sample": True, "temperature": temperature, "top_p": 0.9}
            if temperature
            else {"do_sample": False}
        )
        model.generate(
            ids.clamp(min=0),
            attention_mask=ids >= 0,
            max_new_tokens=NEW,
            min_new_tokens=NEW,
            **sampling,
        )

    return generate


def llama_cpp_side(args: Namespace, rows: int, kind: str) -> Generate:
    """Through its C interface. Its default top-k of 40 before top-p spares it a full sort."""
    import llama_cpp as c

    path = gguf_file(args, kind)
    c.llama_backend_init()
    options = c.llama_context_default_params()
    options.n_ctx, options.n_batch, options.n_seq_max = 512 * rows, 4096, rows
    options.n_threads = options.n_threads_batch = torch.get_num_threads()
    context = c.llama_init_from_model(
        c.llama_model_load_from_file(bytes(path), c.llama_model_default_params()), options
    )
    slots = c.llama_batch_init(4096, 0, 1)

    def generate(batch: list[list[int]], temperature: float) -> None:
        c.llama_memory_clear(c.llama_get_memory(context), False)
        chain = c.llama_sampler_chain_init(c.llama_sampler_chain_default_params())
        steps = [
            c.llama_sampler_init_top_k(40),
            c.llama_sampler_init_temp(temperature),
            c.llama_sampler_init_top_p(0.9, 1),
        ]
        for step in [*steps, c.llama_sampler_init_dist(0)]:
            c.llama_sampler_chain_add(chain, step)
        feed = [
            (row, at, token, at == len(ids) - 1)
            for row, ids in enumerate(batch)
            for at, token in enumerate(ids)
        ]
        for _ in range(NEW):
            slots.n_tokens = len(feed)
            for i, (row, at, token, last) in enumerate(feed):
                slots.token[i], slots.pos[i], slots.logits[i] = token, at, last
                slots.n_seq_id[i], slots.seq_id[i][0] = 1, row
            assert c.llama_decode(context, slots) == 0
            ends = [(i, row, at) for i, (row, at, _, last) in enumerate(feed) if last]
            feed = [
                (row, at + 1, c.llama_sampler_sample(chain, context, i), True)
                for i, row, at in ends
            ]

    return generate


def measure(work: str, side: Callable[[Namespace, int], Generate], args: Namespace) -> dict:
    batch = prompts(args, work)
    generate = partial(side(args, len(batch)), batch, 0 if work == "repeat" else 0.8)
    first, *later = (timed(generate) for _ in range(4 if len(batch) == 1 else 3))
    seconds = min(later)
    blocks, head = weight_counts(args)
    flops = 2 * (blocks * sum(map(len, batch)) + (blocks + head) * NEW * len(batch))
    read = NEW * 2 * (blocks + head)  # the 16-bit weights, once a step
    share = limits.share(args, bytes=read / seconds, flops=flops / seconds)
    return {
        "value": NEW * len(batch) / seconds,
        "share": share,
        "note": f"first run {first:.0f} s" * (first > 2 * seconds + 2),
    }


def row(about: str, work: str, names: str) -> Row:
    sides: dict[str, Callable[[Namespace, int], Generate]] = {
        "llamalet": ours,
        "llamalet.load()": partial(ours, as_library=True),
        "llamalet --dtype float32": partial(ours, dtype="float32"),
        PLAIN: partial(ours, dtype="float32", fast=False),
        "llamalet --compile": partial(ours, compile=True),
        "llamalet --speculate false": partial(ours, speculate=False),
        "llamalet --quantize int8": partial(ours, quantize="int8"),
        "llamalet --quantize int4": partial(ours, quantize="int4"),
        "llamalet --compile, int8": partial(ours, compile=True, quantize="int8"),
        "llamalet --compile, int4": partial(ours, compile=True, quantize="int4"),
        "transformers, bf16": partial(transformers_side, dtype="bfloat16"),
        "transformers, fp16": partial(transformers_side, dtype="float16"),
        "transformers, fp32": partial(transformers_side, dtype="float32"),
    }
    for kind in ("F16", "Q8_0", "Q4_0"):
        sides[f"llama.cpp, {kind}"] = partial(llama_cpp_side, kind=kind)
    return Row(
        about,
        "tokens/s",
        {
            name: partial(measure, work, side)
            for name, side in sides.items()
            if re.search(names, name)
        },
    )


ROWS = {
    "decode": row(f"one prompt, {NEW} tokens, top-p 0.9", "one", "."),
    "decode_batch": row("16 unequal prompts", "batch", "llamalet$|float32|plain|transformers|F16"),
    "decode_repeat": row(
        "a greedy reply that repeats its prompt", "repeat", "llamalet$|speculate|F16"
    ),
}
