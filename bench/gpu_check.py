"""Is this machine's accelerator right, and how quick is it? One table, in under 8 minutes.

    python -m bench.gpu_check

It needs no network and no data: the texts are generated, and SmolLM2's shape gets random weights.
"""

import argparse
import json
import os
import random
import re
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path

from bench.common import ROOT
from llamalet import cli, hardware
from llamalet.builtin import stories
from llamalet.resuming import read_metrics

CHECKS_END, BENCHMARKS_END = 220, 460  # seconds from the start; what is not done by then is stopped
ROWS = ["decode", "sft_short", "pretrain"]
PEERS = "transformers$|transformers, bf16|TRL, p(lain|acked)"
Line = tuple[str, bool, str]  # what was run, whether it went well, and the figures


def python(folder: Path, deadline: float, *words: object) -> tuple[bool, str]:
    """Whether the command succeeded, and what it printed."""
    env = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen(
        [sys.executable, *map(str, words)],
        cwd=folder,
        env=env,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,  # so that its own children can be stopped with it
    ) as process:
        try:
            output, _ = process.communicate(timeout=max(deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            return False, "it ran out of time"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
    if process.returncode:
        cli.note(output)
    return process.returncode == 0, output.strip()


def last_line(output: str) -> str:
    return output.rsplit("\n", 1)[-1][:100]


def tests(name: str, selection: str, deadline: float) -> Line:
    files = ["tests/test_gpu.py", "tests/test_graphs.py"]
    only = f"{selection} and not pretend"
    passed, output = python(ROOT, deadline, "-m", "pytest", "-q", *files, "-k", only)
    return name, passed, last_line(output)


def demo(device: str, work: Path, deadline: float) -> Line:
    started = time.monotonic()
    for script, *flags in [("train_dpo.py", "--config", "tiny"), ("generate.py", "--top_p", 0.9)]:
        passed, output = python(work, deadline, ROOT / str(script), *flags, "--device", device)
        if not passed:
            return "demo", False, last_line(output)
    bpb = read_metrics(work / "out/tiny/base")[-1]["val_bpb"]
    accuracy = read_metrics(work / "out/tiny/dpo")[-1]["val_accuracy"]
    figures = f"val_bpb {bpb:.3f}, DPO's val_accuracy {accuracy:.2f}"
    return "demo", bpb < 0.15 and accuracy > 0.9, f"{figures}, {time.monotonic() - started:.0f} s"


def write_data(folder: Path) -> None:
    """Under the names that the benchmarks read."""
    documents = islice(stories.documents(random.Random(0), False), 5000)
    text = "\n\n".join(row["text"] for row in documents)
    chats = json.dumps(list(islice(stories.chats(random.Random(0), False), 2000)))
    contents = {"text/books/stories.txt": text, "text/tinystories_lowercase.txt": text}
    for name, content in (contents | {"chat/instruction-data.json": chats}).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content, "utf-8")


def benchmarks(device: str, work: Path, deadline: float) -> list[Line]:
    write_data(work / "data")
    saved = work / "results.jsonl"
    saved.touch()
    flags = ["--data", work / "data", "--model", "random", "--device", device, "--save", saved]
    flags += ["--peers", PEERS, "--scale", 4 if device == "cuda" else 1]
    _, output = python(ROOT, deadline, "-m", "bench", *flags, "--rows", *ROWS)
    results = [json.loads(line) for line in saved.read_text().splitlines()]
    lines = []
    for row in ROWS:
        ours, *peers = [r for r in results if r["row"] == row] or [{"note": last_line(output)}]
        if "value" not in ours:
            lines.append((row, False, ours["note"]))
            continue
        cells = [f"{ours['value']:,.0f} tokens/s, {ours['share']:.0%} of the limit"]
        for peer in peers:
            if "value" in peer:
                cells.append(f"{ours['value'] / peer['value']:.1f}x {peer['side']}")
            elif not re.search("No module named", peer["note"]):
                cells.append(f"{peer['side']} {peer['note']}")
        lines.append((row, True, "; ".join(cells)))
    return lines


def main() -> None:
    started = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto", help="cpu tries out this command itself")
    asked = parser.parse_args().device
    device = hardware.pick_device(asked).type
    cli.require(device != "cpu" or asked == "cpu", "torch sees no GPU on this machine")
    deadline = started + CHECKS_END
    with tempfile.TemporaryDirectory() as work:
        with ThreadPoolExecutor() as pool:  # these are not timed, so they can share the device
            checks = [
                pool.submit(tests, "tests", "not compile", deadline),
                pool.submit(tests, "tests, compiled", "compile", deadline),
                pool.submit(demo, device, Path(work), deadline),
            ]
        lines = [check.result() for check in checks]
        lines += benchmarks(device, Path(work), started + BENCHMARKS_END)
    print(f"on {device}, in {time.monotonic() - started:.0f} s")
    for name, passed, figures in lines:
        print(f"{name:17}{'ok' if passed else 'FAILED':8}{figures}")
    sys.exit(not all(passed for _, passed, _ in lines))


if __name__ == "__main__":
    cli.run(main)
