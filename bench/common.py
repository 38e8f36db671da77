"""What the benchmarks share."""

import json
import runpy
import shutil
import sys
import time
from argparse import Namespace
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch

from llamalet import checkpoint, hub, new_tokenizer
from llamalet.chat import ChatTokenizer
from llamalet.model import ModelConfig, Transformer

ROOT = Path(__file__).parent.parent
MALLOC = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1)}  # as we have it
PLAIN = "llamalet, plain fp32"  # a side with no shortcut, which no default may be slower than
SHAPES = {
    "random": ModelConfig(49152, 576, 30, 9, 3, max_position_embeddings=8192),
    "random1b": ModelConfig(49152, 2048, 16, 32, 8, intermediate_size=8192),
}


class Row(NamedTuple):
    about: str
    unit: str
    # Ours comes first. Each returns a `value`, and perhaps `share` and `note`.
    sides: dict[str, Callable[[Namespace], dict]]


class Enough(Exception):
    """Ends a run that has been timed for long enough."""


def timed(work: Callable[[], object]) -> float:
    def now() -> float:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return time.perf_counter()

    start = now()
    work()
    return now() - start


def train(script: str, settings: dict, args: Namespace) -> list[dict]:
    """Run one of our training scripts, and return its metrics."""
    out = Path(args.work, args.side[0])
    shutil.rmtree(out, ignore_errors=True)  # of another side
    settings = settings | {"out": out, "device": args.device, "dtype": args.dtype}
    if args.side[1] == PLAIN:
        settings |= {"fast": False, "dtype": "float32"}
    elif args.compile is not None:
        settings["compile"] = args.compile
    sys.argv = [script, *(f"--{key}={value}" for key, value in settings.items())]
    with suppress(Enough):
        runpy.run_path(str(ROOT / script), run_name="__main__")
    return [json.loads(line) for line in next(out.glob("*/metrics.jsonl")).read_text().splitlines()]


def random_model(args: Namespace) -> str:
    texts = [path.read_text("utf-8") for path in sorted((args.data / "text/books").iterdir())]
    model = Transformer(replace(SHAPES[args.model], tie_word_embeddings=True))
    for weight in model.parameters():
        if not weight.any():  # or the blocks would add nothing
            torch.nn.init.normal_(weight, std=0.01)
    own = ChatTokenizer(new_tokenizer.train(texts, 49152), {"eos_token": "<|im_end|>"}, [])
    checkpoint.save_model(Path(args.work, "random"), model, own, chat=True)
    return str(Path(args.work, "random"))


def weight_counts(args: Namespace) -> tuple[int, int]:
    """Of the blocks, and of the head."""
    model = checkpoint.empty_model(checkpoint.read_config(hub.find(args.model)))
    return sum(w.numel() for w in model.layers.parameters()), model.lm_head.weight.numel()


def gguf_file(args: Namespace, kind: str) -> Path:
    """F16, or else quantized by llama.cpp itself, which keeps more bits for the head."""
    import llama_cpp

    from llamalet import export

    path = Path(args.work, f"{kind}.gguf")
    if not path.exists() and kind == "F16":
        export.export(args.model, path, "f16")
    elif not path.exists():
        options = llama_cpp.llama_model_quantize_default_params()
        options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
        whole = gguf_file(args, "F16")
        assert llama_cpp.llama_model_quantize(bytes(whole), bytes(path), options) == 0
    return path
