"""Pretraining one architecture, with AdamW on both sides: 15M parameters, or 124M on a GPU."""

from argparse import Namespace
from functools import partial
from unittest import mock

import torch

from bench import limits
from bench.common import PLAIN, Enough, Row, timed, train
from llamalet import hf_config
from llamalet.model import ModelConfig, Transformer
from llamalet.run import Run

WARM_UP, STEPS = 3, 12
PLANNED = 1000  # those are the first steps of a run so long, whose defaults they then have


def shape(args: Namespace, experts: int) -> tuple[dict, int, int]:
    """The model's settings, the batch size and the length."""
    vocab, width, layers, heads, batch, length = (
        (8192, 384, 5, 6, 16, 256) if args.device == "cpu" else (50304, 768, 12, 12, 64, 1024)
    )
    settings = {
        "vocab_size": vocab,
        "hidden_size": width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
    }
    return (
        settings
        | {
            "num_experts": experts,
            "tie_word_embeddings": args.device != "cpu",
            "max_position_embeddings": length,
        },
        batch,
        length,
    )


def rate(args: Namespace, experts: int, seconds: float) -> dict:
    settings, batch, length = shape(args, experts)
    c = ModelConfig(**settings)
    active = (
        c.num_hidden_layers * c.hidden_size * (4 * c.hidden_size + 3 * c.intermediate_size)
        + c.vocab_size * c.hidden_size
    )
    flops = (
        6 * active + 6 * c.num_hidden_layers * c.hidden_size * length
    )  # per token; causal attention is half a square
    speed, total = (
        STEPS * batch * length / seconds,
        sum(weight.numel() for weight in Transformer(c).parameters()),
    )
    return {
        "value": speed,
        "share": limits.share(args, flops=speed * flops),
        "note": f"{total / 1e6:.0f}M parameters",
    }


def ours(experts: int, args: Namespace) -> dict:
    settings, batch, _ = shape(args, experts)
    stage = {
        "data": args.data / "text/tinystories_lowercase.txt",
        "val_fraction": 0,
        "optimizer": "adamw",
        "lr": 1e-3,
    }
    stage |= {"batch_size": batch, "steps": PLANNED}
    flags = {f"model.{k}": v for k, v in settings.items()}
    flags |= {f"pretrain.{k}": v for k, v in stage.items()}
    examples_of = Run.examples_of

    def only_the_first(run: Run, step: int) -> list:
        if step > WARM_UP + STEPS:
            raise Enough
        return examples_of(run, step)

    with mock.patch.object(Run, "examples_of", only_the_first):
        log = train("pretrain.py", flags, args)
    return rate(args, experts, log[-1]["elapsed"] - log[WARM_UP]["elapsed"])


def peer(experts: int, library: str, args: Namespace) -> dict:
    settings, batch, length = shape(args, experts)
    c, dtype = ModelConfig(**settings), limits.precision(args)
    if library == "litgpt":
        import litgpt

        sizes = {
            "n_layer": c.num_hidden_layers,
            "n_head": c.num_attention_heads,
            "n_query_groups": c.num_attention_heads,
            "n_embd": c.hidden_size,
        }
        sizes |= {
            "padded_vocab_size": c.vocab_size,
            "intermediate_size": c.intermediate_size,
            "block_size": length,
        }
        model = litgpt.GPT(litgpt.Config.from_name("tiny-llama-1.1b", **sizes))
    else:
        import transformers

        config = transformers.AutoConfig.for_model(**hf_config.to_json(c), use_cache=False)
        model = transformers.AutoModelForCausalLM.from_config(config)
    optimizer = torch.optim.AdamW(model.to(args.device).parameters(), 1e-3, fused=True)

    def steps(n: int, parts: int) -> None:
        for _ in range(n):
            for ids in torch.randint(c.vocab_size, (batch, length + 1), device=args.device).chunk(
                parts
            ):
                with torch.autocast(args.device, dtype, enabled=dtype != torch.float32):
                    output = model(ids[:, :-1])
                    logits = getattr(output, "logits", output).flatten(0, 1)
                (
                    torch.nn.functional.cross_entropy(logits.float(), ids[:, 1:].flatten()) / parts
                ).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()

    best = min(
        [8, 4, 2, 1], key=lambda parts: min(timed(partial(steps, 1, parts)) for _ in range(WARM_UP))
    )  # micro-batches
    return rate(args, experts, timed(partial(steps, STEPS, best)))


ROWS = {
    "pretrain": Row(
        "a dense model",
        "tokens/s",
        {name: partial(ours, 0) for name in ("llamalet", PLAIN)}
        | {name: partial(peer, 0, name) for name in ("transformers", "litgpt")},
    ),
    "pretrain_moe": Row(
        "8 experts, top 2",
        "tokens/s",
        {"llamalet": partial(ours, 8), "transformers": partial(peer, 8, "transformers")},
    ),
}
