"""LoRA SFT and DPO beside TRL: the same token ids, loss mask, precision, optimizer and rate."""

import json
import math
from argparse import Namespace
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

import torch

from bench import limits
from bench.common import PLAIN, Row, timed, train, weight_counts
from llamalet import checkpoint, hub, tokenizer_files
from llamalet.chat import Tokens
from llamalet.data import examples, records

BATCH, MAX_LEN, LR = 8, 1024, 3e-4
Example = list[Tokens]


def select(
    args: Namespace, path: str, n: int, pair: bool
) -> tuple[list[records.Record], list[Example]]:
    """The first rows that teach something: n to train on, then 16 to check the loss with."""
    tokenizer, kept = tokenizer_files.load_tokenizer(hub.find(args.model)), list[tuple]()
    for record in records.read(str(args.data / path), "pair" if pair else "chat"):
        if len(kept) < n * args.scale + 16 and (
            example := examples.encode(record, tokenizer, MAX_LEN, pair, Counter())
        ):
            kept.append((record, example))
    return [record for record, _ in kept], [example for _, example in kept]


def as_row(record: records.Record, pair: bool) -> dict:
    return {"prompt": record.prompt} | dict(
        zip(["chosen", "rejected"] if pair else ["completion"], record.answers, strict=False)
    )


def rate(args: Namespace, encoded: list[Example], seconds: float, pair: bool) -> dict:
    """The share counts the products of each example alone, so packing can take it past 100%."""
    rows = [row for example in encoded for row in example]
    tokens, trained = sum(len(row.ids) for row in rows), sum(sum(row.is_answer) for row in rows)
    blocks, head = weight_counts(args)
    passes = 3 if pair else 2  # forward, backward, and the reference's forward
    flops = 2 * passes * (blocks * tokens + head * trained)
    speed = (len(encoded) if pair else tokens) / seconds
    share = limits.share(args, flops=flops / seconds)
    return {"value": speed, "share": share, "gigabytes": limits.peak_memory(args.device)}


def ours(path: str, n: int, pair: bool, args: Namespace) -> dict:
    (rows, encoded), stage = select(args, path, n, pair), "dpo" if pair else "sft"
    data = Path(args.work, "rows.jsonl")
    data.write_text("".join(json.dumps(as_row(row, pair)) + "\n" for row in rows[:-16]))
    settings = {
        "data": data,
        "val_fraction": 0,
        "batch_size": BATCH,
        "max_len": MAX_LEN,
        "lr": LR,
        "epochs": 1,
        "warmup": 0,
        "decay": 1,
    }
    if pair:  # plain DPO, as on the other side
        settings |= {"nll_weight": 0, "show_replies": 0}
    log = train(
        f"train_{stage}.py",
        {"init": args.model} | {f"{stage}.{key}": value for key, value in settings.items()},
        args,
    )
    result, tuned = (
        rate(args, encoded[:-16], log[-1]["elapsed"], pair),
        Path(args.work, args.side[0], stage),
    )
    return (
        result
        if pair
        else result
        | held_out(checkpoint.load_model(tuned, checkpoint.read_config(tuned)), encoded[-16:])
    )


@torch.no_grad()
def held_out(model: Any, encoded: list[Example]) -> dict:
    losses = []
    for ((ids, trained),) in encoded:
        x = torch.tensor([ids], device=next(model.parameters()).device)
        output = model(x)
        logits = getattr(output, "logits", output)
        losses.append(
            torch.nn.functional.cross_entropy(logits[0, :-1].float(), x[0, 1:], reduction="none")[
                trained[1:]
            ]
        )
    return {"note": f"held-out loss {torch.cat(losses).mean():.3f}"}


def peer(path: str, n: int, pair: bool, options: dict, args: Namespace) -> dict:
    import datasets
    import peft
    import transformers
    import trl

    (rows, encoded), dtype = select(args, path, n, pair), limits.precision(args)
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype)
    adapter = peft.LoraConfig(
        r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"
    )
    settings = {
        "use_cpu": args.device == "cpu",
        "bf16": dtype == torch.bfloat16,
        "activation_checkpointing": False,
    }
    settings |= {
        "report_to": "none",
        "save_strategy": "no",
        "num_train_epochs": 1,
        "learning_rate": LR,
        "adam_beta2": 0.99,
    }
    settings |= {"per_device_train_batch_size": BATCH, "max_length": MAX_LEN} | options
    if options.get(
        "packing"
    ):  # the shortest rows that hold any example, one at a time, about 8 examples to a step
        lengths = [len(example[0].ids) for example in encoded[:-16]]
        length = max(512, *lengths)
        steps = math.ceil(BATCH * sum(lengths) / len(lengths) / length - 0.2)
        settings |= {
            "max_length": length,
            "per_device_train_batch_size": 1,
            "gradient_accumulation_steps": steps,
        }
    if pair:
        table = [as_row(row, pair) for row in rows[:-16]]
    else:
        table = [
            {"input_ids": ids, "labels": [i if t else -100 for i, t in zip(ids, on, strict=True)]}
            for ((ids, on),) in encoded[:-16]
        ]
    trainer_class, config = (
        (trl.DPOTrainer, trl.DPOConfig) if pair else (trl.SFTTrainer, trl.SFTConfig)
    )
    trainer = trainer_class(
        model,
        args=config(args.work, **settings),
        train_dataset=datasets.Dataset.from_list(table),
        peft_config=adapter,
    )
    result = rate(args, encoded[:-16], timed(trainer.train), pair)
    return result if pair else result | held_out(trainer.model.eval(), encoded[-16:])


def row(path: str, n: int, pair: bool) -> Row:
    split = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": BATCH}
    variants: dict[str, dict] = {"plain": {}, "one at a time": split}
    if not pair:
        variants |= {
            "grouped by length": {"train_sampling_strategy": "group_by_length"},
            "packed": {"packing": True},
        }
    sides = {
        f"TRL, {name}": partial(peer, path, n, pair, options) for name, options in variants.items()
    }
    about = f"LoRA {'DPO' if pair else 'SFT'} on {n} rows of {path}"
    return Row(
        about,
        "pairs/s" if pair else "tokens/s",
        {**dict.fromkeys(["llamalet", PLAIN], partial(ours, path, n, pair)), **sides},
    )


ROWS = {
    "sft_short": row("chat/instruction-data.json", 160, False),
    "sft_long": row("chat/dolly_hhrlhf_train_small.jsonl", 48, False),
    "dpo_short": row("preference/instruction-data-with-preference.json", 64, True),
    "dpo_long": row("preference/orca_dpo_openai_valid.jsonl", 16, True),
}
