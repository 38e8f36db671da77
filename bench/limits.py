"""The hardware's limits: its fastest matrix product, and how fast it reads memory."""

import json
from argparse import Namespace
from functools import partial
from pathlib import Path

import torch

from bench.common import timed
from llamalet import hardware
from llamalet.fast.products import convolved
from llamalet.model import ModelConfig


def precision(args: Namespace) -> torch.dtype:
    hardware.keep_memory()  # the peers that train get the same malloc settings as we do
    return hardware.pick_dtype(
        args.dtype, hardware.pick_device(args.device), ModelConfig(hidden_size=576)
    )


@torch.no_grad()
def measure(args: Namespace) -> str:
    device, dtype = hardware.pick_device(args.device), precision(args)
    n = 8192 if device.type == "cuda" else 1536
    layer, x = (
        torch.nn.Linear(n, n, bias=False).to(device, dtype),
        torch.randn(n, n, device=device, dtype=dtype),
    )
    ways: list = [layer, partial(convolved, weight=layer.weight, bias=None)]
    flops = 2 * n**3 / min(timed(partial(way, x)) for way in ways * 10)
    block = torch.ones(2**27, device=device)
    bandwidth = block.nbytes / min(timed(block.sum) for _ in range(10))
    Path(args.work, "limits.json").write_text(json.dumps({"flops": flops, "bytes": bandwidth}))
    setup = f"{device}, {torch.get_num_threads()} threads, torch {torch.__version__}"
    return f"{setup}: {flops / 1e9:.0f} GFLOP/s in {dtype}, {bandwidth / 1e9:.0f} GB/s"


def share(args: Namespace, **per_second: float) -> float:
    """Of whichever limit is nearer, given `flops` or `bytes`."""
    limits = json.loads(Path(args.work, "limits.json").read_text())
    return max(value / limits[key] for key, value in per_second.items())


def peak_memory(device: str) -> float:
    """Gigabytes on the GPU, or else this process's on Linux; 0 where that is not known."""
    if device.startswith("cuda"):
        return torch.cuda.max_memory_allocated() / 1e9
    status = Path("/proc/self/status")
    return (
        int(status.read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e9 if status.exists() else 0
    )
