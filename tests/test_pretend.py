"""Every command under CUDA's and MPS's rules, on the pretend device. It must follow the CPU."""

import math
import random

import pytest
import torch
from conftest import RUN, close, interrupted, jsonl, logits, metrics, printed, random_model, script
from pretend import pretend

import llamalet
from llamalet import generate, lora, train_sft
from llamalet.batches import Example, collate
from llamalet.config import StageSettings
from llamalet.engine import Engine
from llamalet.fast import block
from llamalet.fast.layers import speed_up
from llamalet.fast.loss import training_forward
from llamalet.optim import Optimizer

KINDS = pytest.mark.parametrize("kind", ["cuda", "mps"])
SHORT = [f"--{stage}.steps=3" for stage in ("pretrain", "sft", "dpo")] + ["--sft.lora.dropout=0"]


def test_it_refuses_what_a_device_would():
    with pretend("mps") as counts:
        there = torch.ones(3, device="mps") * torch.tensor(2.0)
        assert there.is_mps and there[torch.tensor([0])].is_mps and there.cpu().is_cpu
        assert (counts.launched["mul"], counts.waits) == (1, 1)
        mistakes = [there.numpy, there.double, lambda: there + torch.ones(3)]
        mistakes += [lambda: torch.ones(3)[there > 0], lambda: there.to("cpu", non_blocking=True)]
        for mistake in mistakes:
            with pytest.raises(AssertionError):
                mistake()


@pytest.mark.parametrize(
    "kind, capability, flags",
    [
        ("cuda", (9, 0), ["--sft.activation_checkpointing", "--dpo.show_replies=2"]),
        ("cuda", (7, 5), ["--model.num_experts=4"]),  # fp16, with loss scaling
        ("mps", None, ["--model.num_experts=4", "--sft.sample_tokens=2"]),
        (
            "mps",
            None,
            ["--quantize=int4", "--model.hidden_size=96", "--pretrain.sampled_softmax=4"],
        ),
    ],
)
def test_all_stages_follow_the_cpu(kind, capability, flags, project, capsys):
    flags = [*RUN, *SHORT, *flags]
    script("train_dpo", *flags, "--out", "here")
    with pretend(kind, capability) as counts:
        interrupted(2, "train_sft", *flags, "--out", "there", "--device", kind)
        script("train_dpo", *flags, "--out", "there", "--device", kind)
    assert counts.launched["rms_norm"] and " are off" not in capsys.readouterr().err
    for stage in ("base", "sft", "dpo"):
        logs = [metrics(f"{out}/{stage}") for out in ("there", "here")]
        learned, expected = (log[0]["val_loss"] - log[-1]["val_loss"] for log in logs)
        assert learned == pytest.approx(expected, rel=0.2)
    assert metrics("there/dpo")[0]["loss"] == pytest.approx(math.log(2), abs=0.01)


@KINDS
def test_grpo_samples_and_learns_as_on_the_cpu(kind, project):
    settings = {"data": jsonl("p.jsonl", [{"prompt": "Hi"}]), "steps": 2, "beta": 0.1}
    settings |= {"max_new_tokens": 5, "reward": lambda reply, row: len(reply)}
    common = {"init": "out/run/sft", "grpo": settings, "dtype": "float32"}
    here = metrics(llamalet.train("grpo", out="here", device="cpu", **common))
    with pretend(kind):
        there = metrics(llamalet.train("grpo", out="there", device=kind, **common))
    for key in ("reward", "grad_norm", "kl"):
        assert there[-1][key] == pytest.approx(here[-1][key], rel=0.02)


@KINDS
def test_a_model_is_sized_for_the_device(kind, project, capsys):
    with pretend(kind):
        flags = ["--pretrain.data", "texts.jsonl", "--pretrain.minutes", 1, "--dry_run"]
        script("pretrain", *flags, "--device", kind, "--out", "sized")
    assert f"{kind}:0 trains at" in capsys.readouterr().err


@KINDS
@pytest.mark.parametrize("prompts", ["Hi", "Hi\nTell me a story about a fox."])
@pytest.mark.parametrize("flags", [[], ["--quantize", "int8"]])
def test_generating_gives_the_cpus_tokens(kind, prompts, flags, project, capsys):
    (project / "prompts.txt").write_text(prompts)
    flags = [*flags, "--prompts", "prompts.txt", "--seed", 0, "--top_p", 0.9, "--json"]
    flags += ["--max_new_tokens", 8, "--dtype", "float32", "--repetition_penalty", 1.1]
    script("generate", *flags)
    expected = [reply["ids"] for reply in printed(capsys)]
    with pretend(kind):
        script("generate", *flags, "--device", kind)
    assert [reply["ids"] for reply in printed(capsys)] == expected


@KINDS
@pytest.mark.parametrize("data", ["pairs.jsonl", "texts.jsonl"])
def test_eval_gives_the_cpus_scores(kind, data, project, capsys):
    flags = ["--data", data, "--json", "--limit", 4]
    script("eval", *flags)
    with pretend(kind):
        script("eval", *flags, "--device", kind, "--dtype", "auto")
    here, there = printed(capsys)
    assert there["loss"] == pytest.approx(here["loss"], rel=0.01)


@pytest.mark.parametrize(
    "broken", [lambda y: y[:, : y.size(1) // 2] * 1, lambda y: y.chunk(2, 1)[0] * math.nan, None]
)
def test_a_shortcut_that_fails_on_the_device_is_not_used(broken, monkeypatch, capsys):
    expected = logits(random_model(), [[1, 2, 3]])
    monkeypatch.setattr(block, "gated", broken)
    with pretend("cuda"):
        model = random_model().to("cuda")
        speed_up(model)
        close(logits(model, torch.tensor([[1, 2, 3]], device="cuda")).cpu(), expected)
    assert "shortcuts are off" in capsys.readouterr().err


def smollm2_in_small():
    """Its 30 layers and its heads. The number of kernels does not depend on the width."""
    shape = {"num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True}
    model = random_model(hidden_size=72, num_hidden_layers=30, **shape)
    for weight in model.parameters():
        weight.data = weight.data.bfloat16() if weight.dim() == 2 else weight.data
    return model


def test_a_lora_step_launches_a_third_fewer_kernels_than_release_0_1():
    model = smollm2_in_small()
    lora.add_lora(model, lora.LoraSettings(), [])
    examples = [Example(ids, ids, ids > 0) for ids in torch.randint(600, (8, 30))]
    with pretend("cuda") as counts:
        speed_up(model.to("cuda").train(), dtype=torch.bfloat16)
        optimizer = Optimizer(model, StageSettings(), torch.bfloat16)
        for _ in range(2):  # the first makes the optimizer's state
            counts.launched.clear()
            counts.waits = 0
            batch = collate(examples, torch.device("cuda"), packed=True)
            with training_forward(model, torch.bfloat16, fast=True):
                loss = train_sft.token_losses(model, batch).mean()
            loss.backward()
            optimizer.step(1e-3)
    assert counts.launched.total() <= 6150 * 2 / 3 and counts.waits <= 4


@pytest.mark.parametrize("kind, most", [("mps", 1100 * 2 / 3), ("cuda", 40)])  # CUDA has a graph
def test_a_token_launches_a_third_fewer_kernels_than_release_0_1(kind, most, tokenizer):
    model = smollm2_in_small()
    with pretend(kind) as counts:
        speed_up(model.to(kind))
        prompt = random.Random(0).sample(range(500), 9)
        stream = Engine(model, tokenizer).stream([prompt], generate.Sampling(top_p=0.9, seed=0))
        next(stream)
        counts.launched.clear()
        counts.waits = 0
        next(stream)
    assert counts.launched.total() <= most and counts.waits <= 6
