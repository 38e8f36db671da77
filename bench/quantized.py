"""What 8- and 4-bit weights cost in perplexity, beside llama.cpp's Q4_0, and what QLoRA saves."""

from argparse import Namespace
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import llamalet
from bench import limits
from bench.common import Row, gguf_file, train
from llamalet import hub, tokenizer_files

WINDOWS, LENGTH = 8, 256


def perplexity(args: Namespace, logits_of: Callable[[Tensor], Tensor]) -> dict:
    tokenizer = tokenizer_files.load_tokenizer(hub.find(args.model))
    text = (args.data / "text/books/the_time_machine.txt").read_text("utf-8")
    ids = torch.tensor(tokenizer.encode(" ".join(text.split())))
    windows = [part[:LENGTH] for part in ids.chunk(WINDOWS)]
    with torch.no_grad():
        losses = [F.cross_entropy(logits_of(w)[:-1].float().cpu(), w[1:]) for w in windows]
    return {"value": float(torch.stack(losses).mean().exp())}


def ours(bits: str | None, args: Namespace) -> dict:
    dtype = "auto" if bits else "float32"
    model = llamalet.load(args.model, device=args.device, dtype=dtype, quantize=bits).model
    return perplexity(args, lambda ids: model(ids[None].to(args.device))[0])


def llama_cpp_side(args: Namespace) -> dict:
    import llama_cpp

    path = gguf_file(args, "Q4_0")
    model = llama_cpp.Llama(str(path), n_ctx=LENGTH, logits_all=True, verbose=False)

    def logits_of(ids: Tensor) -> Tensor:
        model.reset()
        model.eval(ids.tolist())
        return torch.tensor(model.scores[: len(ids)])

    return perplexity(args, logits_of)


def qlora(bits: str | None, args: Namespace) -> dict:
    settings = {"init": args.model, "sft.data": args.data / "chat/instruction-data.json"}
    settings |= {"sft.steps": 3, "sft.val_fraction": 0} | ({"quantize": bits} if bits else {})
    last = train("train_sft.py", settings, args)[-1]
    note = f"{last['tokens'] / last['elapsed']:.0f} tokens/s"
    return {"value": limits.peak_memory(args.device), "note": note}


SIDES: dict[str, Callable[[Namespace], dict]] = {"llamalet, fp32": partial(ours, None)}
SIDES |= {f"llamalet, {bits}": partial(ours, bits) for bits in ("int8", "int4")}
SIDES["llama.cpp, Q4_0"] = llama_cpp_side
ROWS = {"quantized": Row(f"{WINDOWS} windows of {LENGTH} tokens of a novel", "perplexity", SIDES)}
SIDES = {"llamalet, int4": partial(qlora, "int4"), "llamalet, bf16": partial(qlora, None)}
ROWS["qlora"] = Row("a whole SFT command of 3 steps", "peak GB", SIDES)
