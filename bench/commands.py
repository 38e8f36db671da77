"""Whole commands, start-up included."""

import json
import subprocess
import sys
import tempfile
from argparse import Namespace
from functools import partial
from pathlib import Path

from bench.common import ROOT, Row, timed

MINIMAL = """
import sys
from transformers import AutoModelForCausalLM, AutoTokenizer
tokenizer, model = AutoTokenizer.from_pretrained(sys.argv[1]), AutoModelForCausalLM.from_pretrained(sys.argv[1])
chat = [{"role": "user", "content": "Hi"}]
inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
print(tokenizer.decode(model.to(sys.argv[2]).generate(**inputs.to(sys.argv[2]), max_new_tokens=1)[0, -1]))
"""


def python(*words: object) -> float:
    return timed(partial(subprocess.run, [sys.executable, *map(str, words)], check=True))


def first_token(ours: bool, args: Namespace) -> dict:
    import checkpoint

    folder = checkpoint.find(args.model)  # a local path, so that the peer does not wait for the Hub
    command = [
        ROOT / "generate.py",
        "--model",
        folder,
        "--device",
        args.device,
        "--prompt",
        "Hi",
        "--max_new_tokens",
        1,
    ]
    return {
        "gigabytes": 0,
        "value": min(python(*command if ours else ["-c", MINIMAL, folder, args.device]) for _ in range(4)),
    }


def shakespeare(args: Namespace) -> dict:
    data, seconds = args.data / "text/tinyshakespeare.txt", []
    for _ in range(3):
        out = tempfile.mkdtemp(dir=args.work)
        seconds.append(
            python(
                ROOT / "pretrain.py",
                "--config",
                "shakespeare",
                "--pretrain.data",
                data,
                "--out",
                out,
                "--device",
                args.device,
            )
        )
    last = json.loads(Path(out, "base/metrics.jsonl").read_text().splitlines()[-1])
    return {"gigabytes": 0, "value": min(seconds), "note": f"{last['val_bpb'] * 0.693147:.3f} nats per character"}


ROWS = {
    "start": Row(
        "from the command to the first token",
        "seconds",
        {"llamalet": partial(first_token, True), "transformers": partial(first_token, False)},
    ),
    "shakespeare": Row(
        "configs/shakespeare.yaml; run nanoGPT from its own checkout to compare", "seconds", {"llamalet": shakespeare}
    ),
}
