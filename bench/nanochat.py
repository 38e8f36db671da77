"""nanochat, from a checkout of its own, on the text and the split that pretrain.py would use.

    python -m bench.nanochat --checkout nanochat --data books --depth 2 --batch 4096

It needs rustbpe and tiktoken. All of `--minutes` goes to its steps: its tokenizer, its compiling
and its validation are free. Its loader crops documents to one row, so it is given the text cut
into rows, shuffled, and cut elsewhere for each pass.
"""

import argparse
import importlib
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import pyarrow
import pyarrow.parquet

from bench.common import MALLOC
from llamalet import hardware
from llamalet.data import corpus
from llamalet.data.settings import DataSettings

PASSES = 4


def write(folder: Path, shard: int, texts: list[str]) -> None:
    """The last shard is for validation."""
    path = folder / f"base_data_climbmix/shard_{shard:05}.parquet"
    path.parent.mkdir(exist_ok=True)
    pyarrow.parquet.write_table(pyarrow.table({"text": texts}), path, row_group_size=1024)


def run(args: argparse.Namespace, script: str, **flags: object) -> str:
    words = [f"--{key.replace('_', '-')}={value}" for key, value in flags.items()]
    command = [sys.executable, "-m", f"scripts.{script}", *words]
    return subprocess.check_output(command, cwd=args.checkout, text=True)


def prepare(args: argparse.Namespace, folder: Path) -> int:
    """Returns the number of held-out tokens."""
    pieces = list(corpus.pieces(DataSettings(str(args.data))))
    train, val = ([piece.text for piece in pieces if piece.held_out == side] for side in (0, 1))
    write(folder, 0, train)
    write(folder, 1, val)
    run(args, "tok_train", vocab_size=args.vocab, doc_cap=10**6)
    sys.path.insert(0, str(args.checkout))
    tokenizer = importlib.import_module("nanochat.tokenizer").get_tokenizer()
    train_ids, val_ids = (tokenizer.encode("".join(side)) for side in (train, val))

    def rows(ids: list[int], offset: int) -> list[str]:
        starts = range(offset, len(ids) - args.context, args.context)
        texts = [tokenizer.decode(ids[start : start + args.context]) for start in starts]
        return random.Random(offset).sample(texts, len(texts))

    offsets = range(0, args.context, args.context // PASSES)
    write(folder, 0, [text for offset in offsets for text in rows(train_ids, offset)])
    write(folder, 1, rows(val_ids, 0))
    return len(val_ids)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkout", type=Path, required=True)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--depth", type=int, default=2)
    parser.add_argument("--batch", type=int, default=4096, help="tokens in a step")
    parser.add_argument("--context", type=int, default=256)
    parser.add_argument("--vocab", type=int, default=8192)
    parser.add_argument("--lr", type=float, default=1, help="multiplies its learning rates")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        dtype = "bfloat16" if hardware.CPU_BF16 else "float32"
        os.environ.update(MALLOC, NANOCHAT_BASE_DIR=folder, NANOCHAT_DTYPE=dtype)
        val_tokens = prepare(args, Path(folder))
        flags = {"depth": args.depth, "head_dim": 64, "window_pattern": "L", "sample_every": -1}
        flags |= {"max_seq_len": args.context, "device_batch_size": 2048 // args.context}
        flags |= {"total_batch_size": args.batch, "core_metric_every": -1}
        rates = {"embedding_lr": 0.3, "unembedding_lr": 0.008, "matrix_lr": 0.02}  # its defaults
        flags |= {key: value * args.lr for key, value in rates.items()}

        timing = run(args, "base_train", **flags, num_iterations=30, eval_every=-1)
        milliseconds = statistics.median(map(float, re.findall(r"dt: ([\d.]+)ms", timing)[10:]))
        steps = round(args.minutes * 60_000 / milliseconds)
        flags |= {"num_iterations": steps, "eval_every": steps, "eval_tokens": val_tokens}
        log = run(args, "base_train", **flags)
    minutes = re.findall(r"Total training time: ([\d.]+)m", log)[-1]
    bpb = re.findall(r"Validation bpb: ([\d.]+)", log)[-1]
    print(f"{vars(args)}: {steps} steps in {minutes} minutes, {bpb} bits per byte")


if __name__ == "__main__":
    main()
