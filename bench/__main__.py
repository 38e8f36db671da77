"""Run each benchmark for llamalet and its peers, one process at a time, and print the ratios."""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from bench import commands, decoding, grpo, limits, pretraining, quantized, scaling, text, tuning
from bench.common import SHAPES, Row, random_model

ROWS: dict[str, Row] = (
    tuning.ROWS
    | grpo.ROWS
    | pretraining.ROWS
    | decoding.ROWS
    | quantized.ROWS
    | commands.ROWS
    | text.ROWS
    | scaling.ROWS
)


def measure(row: str, side: str, args: argparse.Namespace) -> dict:
    """In a process of its own, so that peak memory is its own too."""
    flags = [*sys.argv[1:], "--model", args.model, "--work", args.work, "--side", row, side]
    command = [sys.executable, "-m", "bench", *flags]
    with tempfile.TemporaryFile("w+") as output:
        status = subprocess.call(
            command,
            stdout=output,
            stderr=output,
            env=os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1"},
        )
        output.seek(0)
        lines = output.read().splitlines()
    if status:
        reason = lines[-1][:90] if status > 0 else "killed, perhaps for lack of memory"
        return {"note": f"did not run: {reason}"}
    return json.loads(next(line for line in reversed(lines) if line.startswith("result "))[7:])


def show(name: str, args: argparse.Namespace) -> None:
    row, results = ROWS[name], {}
    print(
        f"\n{name}: {row.about}\n{'':30}{row.unit:>12}{'ours is':>9}{'peak GB':>9}{'of limit':>10}",
        flush=True,
    )
    for side in (side for i, side in enumerate(row.sides) if i == 0 or re.search(args.peers, side)):
        results[side] = result = measure(name, side, args)
        value, ours = result.get("value"), next(iter(results.values())).get("value")
        if args.save:
            with args.save.open("a") as file:
                print(json.dumps({"row": name, "side": side} | result), file=file)
        cells = ""
        if value and ours:
            share = f"{result['share']:.0%}" if "share" in result else ""
            ratio = ours / value if row.unit.endswith("/s") else value / ours
            memory = f"{result['gigabytes']:.2f}" if result["gigabytes"] else ""
            cells = f"{value:12.{0 if value > 1000 else 2}f}{ratio:8.2f}x{memory:>9}{share:>10}"
        print(f"  {side:28}{cells}  {result.get('note', '')}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--rows", nargs="+", choices=ROWS, default=list(ROWS), metavar="ROW", help=", ".join(ROWS)
    )
    parser.add_argument(
        "--peers", default="", help="run only the other sides that match this pattern"
    )
    parser.add_argument(
        "--data", type=Path, required=True, help="the folder of data that docs/performance.md lists"
    )
    parser.add_argument(
        "--model",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help="`random` has its shape and needs no network, and `random1b` has 1.07B parameters",
    )
    parser.add_argument("--nanogpt", help="a checkout of nanoGPT, for the shakespeare row")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="auto", help="precision of training, on both sides")
    parser.add_argument(
        "--compile", action="store_true", default=None, help="compile our side's training"
    )
    parser.add_argument(
        "--scale", type=int, default=1, help="train on this many times more examples"
    )
    parser.add_argument("--save", type=Path, help="add each result to this JSONL file")
    parser.add_argument("--work", help=argparse.SUPPRESS)
    parser.add_argument("--side", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    args.data = args.data.resolve()
    if args.side:
        result = ROWS[args.side[0]].sides[args.side[1]](args)
        print("\nresult", json.dumps({"gigabytes": limits.peak_memory(args.device)} | result))
        return
    with tempfile.TemporaryDirectory() as args.work:
        args.model = random_model(args) if args.model in SHAPES else args.model
        print(limits.measure(args))
        for name in args.rows:
            show(name, args)


main()
