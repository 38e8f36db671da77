"""Try pretrain.py's own plan for a text and a time, and then settings on each side of it.

    python -m bench.sweep --data input.txt --minutes 1 --tries wider narrower

Each run adds a row to the CSV file. `python -m bench.fit` draws those rows beside the rule.
"""

import argparse
import csv
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import yaml

from bench.common import ROOT
from llamalet import changes, checkpoint, scaling
from llamalet.config import Settings, resolve
from llamalet.resuming import read_metrics
from llamalet.sizing import survey

WIDTH, VOCABULARY = "model.hidden_size", "tokenizer.vocab_size"
# Each multiplies some of the plan's settings. The others are chosen anew around them.
TRIES: dict[str, dict[str, float]] = {
    "wider": {WIDTH: 1.5, "model.num_hidden_layers": 1},
    "narrower": {WIDTH: 2 / 3, "model.num_hidden_layers": 1},
    "deeper": {WIDTH: 1, "model.num_hidden_layers": 1.6},
    "more_tokens": {VOCABULARY: 1.7},
    "fewer_tokens": {VOCABULARY: 0.7},
    "longer": {"pretrain.max_len": 2},
    "gentler": {"pretrain.lr": 0.5, "pretrain.batch_size": 0.6},
    "freer": {"pretrain.weight_decay": 0.5, "model.residual_dropout": 0.6},
    "stricter": {"pretrain.weight_decay": 2},
}


def scaled(key: str, value: float, factor: float) -> float:
    if isinstance(value, int):
        return scaling.nearest(value * factor, 32 if key == WIDTH else 1)
    return float(f"{value * factor:.3g}")


def trial(data: Path, minutes: float, name: str, settings: Settings, table: Path) -> Settings:
    """Train through the real command, and score all the held-out text. Returns the settings."""
    settings = settings | {"pretrain.data": str(data), "pretrain.minutes": minutes}
    with tempfile.TemporaryDirectory() as out:
        flags = [f"--{key}={value}" for key, value in settings.items()]
        started = time.monotonic()
        subprocess.run([sys.executable, ROOT / "pretrain.py", "--out", out, *flags], check=True)
        seconds = time.monotonic() - started
        folder = Path(out, "base")
        flags = ["--model", str(folder), "--data", str(data), "--held_out", "--json"]
        scores = json.loads(subprocess.check_output([sys.executable, ROOT / "eval.py", *flags]))
        recipe = yaml.safe_load((folder / "config.yaml").read_text("utf-8"))
        model = checkpoint.read_config(folder)
        last = read_metrics(folder)[-1]

    used: Settings = {}
    for section in ("tokenizer", "model", "pretrain"):
        used |= changes.flatten(recipe[section], section)
    num_bytes = survey(resolve(settings).pretrain).num_bytes
    bytes_per_token = scores["loss"] / scores["bits_per_byte"] / 0.6931
    row = {"use": "check", "text": data.name, "bytes": num_bytes, "minutes": minutes, "try": name}
    row |= {"seconds": round(seconds, 1), "bpb": round(scores["bits_per_byte"], 4)}
    row["flops"] = f"{last['tokens'] * scaling.flops_per_token(model):.3g}"
    row["steps"] = last["step"]
    row["epochs"] = round(last["tokens"] * bytes_per_token / num_bytes, 2)
    row |= {"vocab": model.vocab_size, "width": model.hidden_size, "depth": model.num_hidden_layers}
    row["dropout"] = used["model.residual_dropout"]
    names = ["max_len", "batch_size", "lr", "weight_decay", "sampled_softmax"]
    row |= {name: used[f"pretrain.{name}"] for name in names}
    is_new = not table.exists()
    with table.open("a", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([row] * is_new + [row.values()])
    print(*(f"{key}={value}" for key, value in row.items()), flush=True)
    return used


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a text file, or a folder of them")
    parser.add_argument("--minutes", type=float, default=1)
    parser.add_argument("--tries", nargs="*", choices=TRIES, default=list(TRIES))
    parser.add_argument("--csv", type=Path, default=ROOT / "bench/sweep.csv")
    args = parser.parse_args()
    plan = trial(args.data, args.minutes, "rule", {}, args.csv)
    for name in args.tries:
        settings = {key: scaled(key, plan[key], factor) for key, factor in TRIES[name].items()}
        trial(args.data, args.minutes, name, settings, args.csv)


if __name__ == "__main__":
    main()
