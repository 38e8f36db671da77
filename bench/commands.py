"""Whole commands, start-up included."""

import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
from argparse import Namespace
from contextlib import chdir
from functools import partial
from pathlib import Path

from bench import limits, tuning
from bench.common import MALLOC, ROOT, Row, timed
from llamalet import hub

TEXT = "text/tinyshakespeare.txt"
MINIMAL = """
import sys
from transformers import AutoModelForCausalLM, AutoTokenizer
tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
model = AutoModelForCausalLM.from_pretrained(sys.argv[1])
chat = [{"role": "user", "content": "Hi"}]
inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
ids = model.to(sys.argv[2]).generate(**inputs.to(sys.argv[2]), max_new_tokens=1)
print(tokenizer.decode(ids[0, -1]))
"""
TRL = """
import sys
import datasets, peft, transformers, trl
name, data, out, device, dtype = sys.argv[1:]
config = trl.SFTConfig(
    out, use_cpu=device == "cpu", bf16=dtype == "bfloat16", activation_checkpointing=False,
    packing=True, max_length=512, per_device_train_batch_size=1, num_train_epochs=1,
    learning_rate=3e-4, report_to="none", save_strategy="no",
)
trainer = trl.SFTTrainer(
    transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype),
    args=config,
    train_dataset=datasets.load_dataset("json", data_files=data, split="train", cache_dir=out),
    peft_config=peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"),
)
trainer.train()
trainer.model.merge_and_unload().save_pretrained(out)
"""
SFT_ROWS = 320


def python(*words: object) -> float:
    return timed(partial(subprocess.run, [sys.executable, *map(str, words)], check=True))


def first_token(ours: bool, args: Namespace) -> dict:
    folder = hub.find(args.model)  # a local path, so that the peer does not wait for the Hub
    flags = ["--model", folder, "--device", args.device, "--prompt", "Hi", "--max_new_tokens", 1]
    command = [ROOT / "generate.py", *flags] if ours else ["-c", MINIMAL, folder, args.device]
    return {"gigabytes": 0, "value": min(python(*command) for _ in range(4))}


def sft(ours: bool, args: Namespace) -> dict:
    """TRL is packed, which is its quickest on such rows. Both sides save a merged model."""
    rows, _ = tuning.select(args, "chat/instruction-data.json", SFT_ROWS, pair=False)
    data, folder = Path(args.work, "rows.jsonl"), hub.find(args.model)
    data.write_text("".join(json.dumps(tuning.as_row(row, False)) + "\n" for row in rows[:-16]))
    out = tempfile.mkdtemp(dir=args.work)
    if ours:
        flags = ["--init", folder, "--out", out, "--device", args.device, "--sft.data", data]
        flags += ["--sft.epochs", 1, "--sft.val_fraction", 0, "--sft.lr", 3e-4]
        return {"gigabytes": 0, "value": python(ROOT / "train_sft.py", *flags)}
    dtype = str(limits.precision(args)).removeprefix("torch.")
    os.environ.update(MALLOC)
    return {"gigabytes": 0, "value": python("-c", TRL, folder, data, out, args.device, dtype)}


def shakespeare(args: Namespace) -> dict:
    flags = [
        "--config",
        "shakespeare",
        "--pretrain.data",
        args.data / TEXT,
        "--device",
        args.device,
    ]
    folders = [tempfile.mkdtemp(dir=args.work) for _ in range(3)]
    seconds = min(python(ROOT / "pretrain.py", *flags, "--out", out) for out in folders)
    last = json.loads(Path(folders[0], "base/metrics.jsonl").read_text().splitlines()[-1])
    return {
        "gigabytes": 0,
        "value": seconds,
        "note": f"{last['val_bpb'] * math.log(2):.3f} nats per character",
    }


def nanogpt(args: Namespace) -> dict:
    """The CPU recipe in its README, in a copy of your checkout. Preparing its data is not timed."""
    if not args.nanogpt:
        return {"note": "give --nanogpt CHECKOUT"}
    folder = Path(shutil.copytree(args.nanogpt, Path(args.work, "nanogpt")))
    shutil.copy(args.data / TEXT, folder / "data/shakespeare_char/input.txt")
    settings = "device=cpu compile=False eval_iters=20 log_interval=1 block_size=64 batch_size=12"
    settings += " n_layer=4 n_head=4 n_embd=128 max_iters=2000 lr_decay_iters=2000 dropout=0.0"
    with chdir(folder):
        python("data/shakespeare_char/prepare.py")
        seconds = python(
            "train.py", "config/train_shakespeare_char.py", *(f"--{s}" for s in settings.split())
        )
    return {"gigabytes": 0, "value": seconds}


STARTS: dict = {"llamalet": partial(first_token, True), "transformers": partial(first_token, False)}
SFTS: dict = {"llamalet": partial(sft, True), "TRL, packed": partial(sft, False)}
ROWS = {
    "sft_command": Row(f"LoRA SFT on {SFT_ROWS} rows, from start to saved model", "seconds", SFTS),
    "start": Row("from the command to the first token", "seconds", STARTS),
    "shakespeare": Row(
        "to 1.88 nats per character", "seconds", {"llamalet": shakespeare, "nanoGPT": nanogpt}
    ),
}
