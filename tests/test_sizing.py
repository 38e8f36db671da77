"""With `minutes`, or no length, a new model's settings follow from the text and the device."""

import json
import math
import random
from pathlib import Path

import pytest
import torch
import yaml
from conftest import CPU, close, interrupted, metrics, refusal, rows, script, weights
from test_runs import posix, two_ranks

from llamalet import checkpoint, scaling, sizing
from llamalet.builtin import stories
from llamalet.config import Config, resolve
from llamalet.data import corpus
from llamalet.fast.layers import FastDropout
from llamalet.run import Run

TEXT = ["--pretrain.data", "text.txt"]
MINUTE = [*TEXT, "--pretrain.minutes", 1]


@pytest.fixture(autouse=True)
def text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("text.txt").write_text("\n".join(r["text"] for r in rows(stories.documents, 100)), "utf-8")


@pytest.fixture
def clock(monkeypatch):
    """Time moves only in a step, which takes pace(step) seconds. The planner is told of 1."""
    state = {"now": 1.0, "pace": lambda step: 1.0}
    step = Run.optimizer_step

    def now():
        state["now"] += 1e-6
        return state["now"]

    def slow_step(run):
        step(run)
        state["now"] += state["pace"](run.progress.step)

    monkeypatch.setattr("time.monotonic", now)
    monkeypatch.setattr(Run, "optimizer_step", slow_step)
    monkeypatch.setattr(sizing, "step_seconds", lambda *_: 1.0)
    return state


def recipe(out="out/run"):
    return yaml.safe_load(Path(out, "base/config.yaml").read_text())


def test_flops_count_the_weights_that_a_token_meets():
    plan = scaling.choose(1e15, 30, scaling.Corpus(10**8, 0), {"model.num_key_value_heads": 1})
    named = checkpoint.empty_model(plan.model).named_parameters()
    matrices = sum(w.numel() for name, w in named if w.dim() == 2 and "embed" not in name)
    assert scaling.flops_per_token(plan.model) == 6 * matrices


def test_any_plan_is_valid_keeps_what_was_set_and_stays_in_its_budget():
    rng = random.Random(0)
    options = {"model.hidden_size": [72, 256], "model.num_hidden_layers": [1, 12]}
    options |= {"model.num_key_value_heads": [1, 2], "model.num_attention_heads": [2, 6]}
    options |= {"model.num_experts": [4], "tokenizer.vocab_size": [259, 49152]}
    options |= {"pretrain.max_len": [7, 1024], "pretrain.batch_size": [1], "pretrain.lr": [0.1]}
    for _ in range(300):
        given = {key: rng.choice(values) for key, values in options.items() if rng.random() < 0.3}
        if given.get("model.hidden_size") == 256:
            given.pop("model.num_attention_heads", None)
        flops, text = 10 ** rng.uniform(10, 21), scaling.Corpus(int(10 ** rng.uniform(1, 12)), 0)
        plan = scaling.choose(flops, 30, text, given)
        assert plan.settings | given == plan.settings and plan.epochs <= 30.001
        tokens = plan.settings["pretrain.batch_size"] * plan.settings["pretrain.max_len"]
        assert (plan.steps - 1) * tokens * scaling.flops_per_token(plan.model) <= flops
        assert plan.settings["pretrain.lr"] * plan.settings["pretrain.weight_decay"] < 0.06


def test_a_night_on_a_gpu_lands_near_the_published_laws():
    flops = 1e19
    plan = scaling.choose(flops, 30, scaling.Corpus(10**11, 0), {})
    chinchilla = math.sqrt(flops / 120)  # 20 tokens a parameter
    assert 0.5 < scaling.flops_per_token(plan.model) / 6 / chinchilla < 2
    batch = plan.settings["pretrain.batch_size"] * plan.settings["pretrain.max_len"]
    assert plan.settings["pretrain.sampled_softmax"] == 0
    assert 0.4 < batch / (0.292 * flops**0.3271) < 2  # DeepSeek LLM's two laws
    assert 0.5 < plan.settings["pretrain.lr"] / (0.3118 * flops**-0.125) < 2


def test_less_text_gets_a_smaller_model_and_more_regularisation():
    plans = [scaling.choose(1e15, 30, scaling.Corpus(10**n, 0), {}) for n in (5, 6, 9)]
    widths = [plan.model.hidden_size for plan in plans]
    assert widths == sorted(set(widths))
    assert plans[0].model.residual_dropout > 0.1 and plans[2].model.residual_dropout == 0


def test_the_dry_run_times_the_device_and_prints_the_plan(capsys):
    script("pretrain", *MINUTE, "--model.num_hidden_layers", 1, "--dry_run")
    said = capsys.readouterr().err
    assert "GFLOP/s" in said and "hidden_size" in said and "num_hidden_layers" not in said
    assert not Path("out").exists()


def test_a_huge_batch_is_timed_from_a_part_of_it():
    given = {"pretrain.batch_size": 10**6, "pretrain.max_len": 2048}
    plan = scaling.choose(1e10, 30, scaling.Corpus(10**5, 0), given)
    assert sizing.step_seconds(plan, Config(), CPU) > 0  # drawn whole, it would take 16 GB


def test_an_edited_loss_keeps_the_whole_softmax(monkeypatch):
    config = resolve({"pretrain.data": "text.txt"})
    given = {"tokenizer.vocab_size": 4096}
    assert sizing.size(config, given, CPU).settings["pretrain.sampled_softmax"] == 20
    monkeypatch.setattr("llamalet.pretrain.token_losses", lambda *_: None)
    assert "pretrain.sampled_softmax" not in sizing.size(config, given, CPU).settings


def test_config_yaml_repeats_a_run_whose_steps_were_replanned(clock):
    clock["pace"] = lambda step: 0.7
    script("pretrain", *MINUTE, "--pretrain.batch_size", 3)
    log = metrics("out/run/base")
    assert [line["planned_steps"] for line in log if "planned_steps" in line][-1] == log[-1]["step"]
    assert 54 < clock["now"] < 60 and recipe()["pretrain"]["batch_size"] == 3
    script("pretrain", "--config", "out/run/base/config.yaml", "--out", "again")
    assert weights("again/base") == weights("out/run/base")


def test_a_machine_that_slows_still_ends_on_time(clock):
    clock["pace"] = lambda step: 0.5 if step < 70 else 1.5
    script("pretrain", *MINUTE)
    log = metrics("out/run/base")
    assert 54 < clock["now"] < 62 and log[-1]["lr"] < max(line["lr"] for line in log) / 10


def test_a_resumed_run_keeps_its_plan_on_another_device(clock, monkeypatch, capsys):
    script("pretrain", *MINUTE, "--out", "whole")
    interrupted(9, "pretrain", *MINUTE)
    monkeypatch.setattr(sizing, "step_seconds", lambda *_: 1e-3)
    assert "lr was" in refusal("pretrain", *MINUTE, "--pretrain.lr", 0.1)
    script("pretrain", *MINUTE)
    assert weights("whole/base") == weights("out/run/base")
    script("pretrain", *MINUTE)
    assert "already finished" in capsys.readouterr().err
    script("pretrain", *TEXT, "--pretrain.minutes", 1.5)
    assert recipe()["model"] == recipe("whole")["model"] and recipe()["pretrain"]["steps"] > 70


def test_a_small_text_ends_early_and_says_so(clock, capsys):
    Path("text.txt").write_text(Path("text.txt").read_text("utf-8")[:1500], "utf-8")
    script("pretrain", *TEXT, "--pretrain.minutes", 600)
    assert "it ended early" in capsys.readouterr().err and clock["now"] < 600


def test_with_no_length_the_text_sizes_the_model_and_a_later_stage_follows(capsys):
    Path("text.txt").write_text(Path("text.txt").read_text("utf-8")[:1500], "utf-8")
    Path("chats.jsonl").write_text(json.dumps({"prompt": "Hi", "answer": "Hello"}))
    flags = [*TEXT, "--sft.data", "chats.jsonl"]
    script("train_sft", *flags)
    assert recipe()["model"]["hidden_size"] <= 64 and recipe()["pretrain"]["max_len"] == 256
    script("train_sft", *flags)
    assert capsys.readouterr().err.count("already finished") == 2


def test_a_recipe_with_steps_keeps_the_plain_defaults():
    script("pretrain", *TEXT, "--pretrain.steps", 1)
    assert "model" not in recipe() and recipe()["pretrain"]["lr"] == 4e-3


def test_text_that_will_not_be_reached_is_not_tokenized():
    pieces = [corpus.Piece(str(i), i in (0, 90), i >= 90, "") for i in range(100)]
    assert list(corpus.thinned(iter(pieces), 1.0)) == pieces
    kept = list(corpus.thinned(iter(pieces), 0.25))
    assert [int(piece.text) for piece in kept] == [*range(0, 90, 4), 90, 94, 98]
    assert all(piece.first for piece in kept)


@posix
def test_ranks_agree_on_one_plan():
    Path("text.txt").write_text(Path("text.txt").read_text("utf-8")[:600], "utf-8")
    two_ranks(*MINUTE, "--device", "cpu", name="pretrain").check_returncode()
    assert metrics("out/run/base")[-1]["loss"] < metrics("out/run/base")[0]["loss"]


def test_fast_dropout_drops_its_share_and_follows_torchs_seed():
    layer, x = FastDropout(0.3), torch.ones(301, 333, requires_grad=True)
    torch.manual_seed(0)
    first, second = layer(x), layer(x)
    assert first.unique().tolist() == pytest.approx([0, 1 / 0.7])
    assert float((first == 0).float().mean()) == pytest.approx(0.3, abs=0.01)
    assert float(((first == 0) & (second == 0)).float().mean()) == pytest.approx(0.09, abs=0.01)
    close(torch.autograd.grad(first.sum(), x)[0], first)
    torch.manual_seed(0)
    assert torch.equal(layer(x), first) and torch.equal(layer.eval()(x), x)
