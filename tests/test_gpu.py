"""An accelerator must agree with the CPU. These skip where there is none."""

import math

import pytest
import torch
from conftest import jsonl, metrics, printed, script

import llamalet

DEVICES = [
    pytest.param(name, marks=pytest.mark.skipif(not there, reason=f"no {name} device"))
    for name, there in [
        ("cuda", torch.cuda.is_available()),
        ("mps", torch.backends.mps.is_available()),
    ]
]
pytestmark = pytest.mark.parametrize("device", DEVICES)


@pytest.mark.parametrize("experts", [0, 4])
@pytest.mark.parametrize("flags", ["", "--dtype float16", "--quantize int4", "--compile"])
def test_all_stages_follow_the_cpu(device, experts, flags, project, capsys):
    common = ["--config", "run.yaml", "--model.num_experts", experts, "--sft.lora.dropout", 0]
    script("train_dpo", *common, "--out", "reference")
    script("train_dpo", *common, "--out", "there", "--device", device, *flags.split())
    assert " are off" not in capsys.readouterr().err
    for stage in ("base", "sft", "dpo"):
        logs = [metrics(f"{out}/{stage}") for out in ("there", "reference")]
        learned, expected = (log[0]["val_loss"] - log[-1]["val_loss"] for log in logs)
        assert learned == pytest.approx(expected, rel=0.2)
    assert metrics("there/dpo")[0]["loss"] == pytest.approx(math.log(2), abs=0.01)


@pytest.mark.parametrize("flags", ["", "--compile"])
@pytest.mark.parametrize("prompts", ["Hi", "Hi\nTell me a story about a fox."])
def test_decoding_gives_the_cpus_tokens(device, flags, prompts, project, capsys):
    (project / "prompts.txt").write_text(prompts)
    common = [
        "--prompts",
        "prompts.txt",
        "--temperature",
        0,
        "--max_new_tokens",
        20,
        "--dtype",
        "float32",
        "--json",
    ]
    script("generate", *common)
    expected = [reply["ids"] for reply in printed(capsys)]
    script("generate", *common, "--device", device, *flags.split())
    assert [reply["ids"] for reply in printed(capsys)] == expected


def test_scores_in_half_precision(device, project, capsys):
    script("eval", "--data", "pairs.jsonl", "--json")
    script("eval", "--data", "pairs.jsonl", "--json", "--device", device, "--dtype", "auto")
    cpu, there = printed(capsys)
    assert there["loss"] == pytest.approx(cpu["loss"], rel=0.01)


def test_grpo_samples_and_learns_as_on_the_cpu(device, project):
    settings = {"data": jsonl("p.jsonl", [{"prompt": "Hi"}]), "steps": 2, "beta": 0.1}
    settings |= {"max_new_tokens": 5, "reward": lambda reply, row: len(reply)}
    common = {"init": "out/run/sft", "grpo": settings, "dtype": "float32"}
    cpu, there = (llamalet.train("grpo", out=d, device=d, **common) for d in ("cpu", device))
    assert metrics(there)[-1]["grad_norm"] == pytest.approx(metrics(cpu)[-1]["grad_norm"], rel=0.02)


def test_long_pretraining_is_compiled_unasked_and_follows_the_cpu(
    device, project, monkeypatch, capsys
):
    monkeypatch.setattr("llamalet.fast.compiling.LEAST_FLOPS", 0)
    monkeypatch.setattr("llamalet.fast.replay.MOST_WORK", 0)
    monkeypatch.setattr("llamalet.fast.loss.LEAST_ON_CUDA", 0)
    script("pretrain", "--config", "run.yaml", "--out", "there", "--device", device)
    notes = capsys.readouterr().err
    assert ("compiling, which" in notes) == (device == "cuda") and " off, as" not in notes
    there, here = (metrics(f"{out}/base")[-1] for out in ("there", "out/run"))
    assert there["val_loss"] == pytest.approx(here["val_loss"], rel=0.02)
