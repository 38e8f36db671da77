import json
import math
from pathlib import Path

import pytest
import torch
import transformers
from conftest import (
    CPU,
    RUN,
    chat,
    close,
    history,
    interrupted,
    jsonl,
    load,
    metrics,
    printed,
    random_model,
    refusal,
    script,
    weights,
)
from test_runs import posix, two_ranks

import llamalet
from llamalet import checkpoint, hardware, lora, rollouts, train_grpo
from llamalet.batches import collate, group_packed
from llamalet.data import records
from llamalet.data.answers import gives
from llamalet.engine import Engine
from llamalet.fast.layers import speed_up
from llamalet.generate import Sampling, generate
from llamalet.run import Run

REWARDS = """
import os
def letters(reply, row):
    return reply.count(row["letter"]) / (len(reply) + 1)
def fragile(reply, row):
    calls.append(reply)
    if len(calls) == int(os.environ.get("FAIL_AT", 0)):
        return eval(os.environ["FAILURE"])
    return letters(reply, row)
def flat(reply, row):
    return 0
calls = []
"""
SMALL = "--grpo.data prompts.jsonl --grpo.max_new_tokens 8 --grpo.group_size 4 --grpo.batch_size 3"
SMALL += " --grpo.steps 4 --grpo.val_fraction 0.1 --grpo.lr 0.01"
GRPO = [*RUN, *SMALL.split()]
LETTERS = [*GRPO, "--grpo.reward", "rewards.py:letters"]


@pytest.fixture
def task(project):
    jsonl("prompts.jsonl", [{"question": f"Say {i}.", "letter": "e"} for i in range(40)])
    Path("rewards.py").write_text(REWARDS)


@pytest.mark.parametrize(
    "answer, right, wrong",
    [
        (
            "72",
            ["#### 72", r"\boxed{72}", "so 72.0 in all", "8*9=72.", "$72", "７２"],
            ["720", "7.2"],
        ),
        ("48+24 = <<48+24=72>>72\n#### 72!!!", ["72 clips", "一共72个"], ["72, or 73", "", "-72"]),
        ("1200", ["1,200", r"\boxed{1{,}200}", "It costs $1,200.00."], ["1,20", "1, 200"]),
        ("$1,200.", ["1200"], ["200"]),
        ("3", ["5-3", "1,2,3", r"\boxed{3}, as 1+2", "#### 3\nQuestion 4"], ["it is -3", "1/3"]),
        ("-3", ["2-5 = -3", "\N{MINUS SIGN}3", "是-3"], ["5-3"]),
        (r"So \boxed{\frac{1}{2}}.", ["0.5", "1/2", "about .5"], ["2", "1/0"]),
        ("12345678901234567890", ["12345678901234567890"], ["12345678901234567891", "9" * 5000]),
        ("Paris", ["paris.", "I think. The answer is **Paris**", "#### Paris"], ["Not Paris"]),
        ("Paris, in 1889", ["Paris, in 1889"], ["1889"]),
    ],
)
def test_the_default_reward_reads_final_answers(answer, right, wrong):
    assert [reply for reply in right + wrong if gives(reply, answer)] == right


def test_prompts_are_read_with_or_without_an_answer(tmp_path):
    rows = [{"question": "a", "answer": 72}, {"prompt": "b", "label": 0}]
    rows += [{"messages": chat("c", "d")}, {"messages": chat("e", "f", "g")}]
    rows += [{"prompt": chat("h"), "answer": "i"}, {"prompt": "j", "chosen": "k", "rejected": "l"}]
    found = list(records.read(jsonl(tmp_path / "a.jsonl", rows), "prompt"))
    assert ["".join(turn["content"] for turn in r.prompt) for r in found] == "a b c efg h j".split()
    assert [r.right_answers for r in found] == [["72"], [], ["d"], [], ["i"], ["k"]]
    assert [r.row for r in found] == rows


@pytest.mark.parametrize("beta, temperature", [(0.0, 1.0), (0.3, 0.7)])
def test_grpo_loss_and_gradients_equal_trls(beta, temperature, tokenizer, tmp_path):
    """TRL samples, and both sides work out the advantages, the loss and the gradients."""
    import datasets
    import trl

    for seed in (0, 1):
        checkpoint.save_model(tmp_path / str(seed), random_model(seed), tokenizer)
    rewards = torch.tensor([[0.0, 1.0, 0.25, 3.0], [0.5, 0.5, 0.5, 0.5]])
    table = [{"prompt": chat(text)} for text in ("Who?", "Where did it go?")]
    options = {"use_cpu": True, "bf16": False, "report_to": "none", "num_generations": 4}
    options |= {"per_device_train_batch_size": 8, "max_completion_length": 9}
    options |= {"beta": beta, "temperature": temperature, "activation_checkpointing": False}
    trainer = trl.GRPOTrainer(
        str(tmp_path / "0"),
        lambda **_: rewards.flatten().tolist(),
        trl.GRPOConfig(str(tmp_path), **options),
        datasets.Dataset.from_list(table),
    )
    if beta > 0:
        other = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "1")
        trainer.ref_model.load_state_dict(other.state_dict())
    trainer.model.train()
    trainer.current_gradient_accumulation_steps = 1
    sampled = trainer._generate_and_score_completions([row for row in table for _ in range(4)])
    sampled["completion_mask"][1, 4:] = 0  # replies of unequal length
    sampled["num_items_in_batch"] = sampled["completion_mask"].sum()
    expected = trainer.compute_loss(trainer.model, sampled)
    expected.backward()

    def unpadded(side):
        pairs = zip(sampled[f"{side}_ids"], sampled[f"{side}_mask"], strict=True)
        return [ids[mask.bool()].tolist() for ids, mask in pairs]

    examples = map(train_grpo.reply_example, unpadded("prompt"), unpadded("completion"), range(8))
    batch, model = collate(list(examples), CPU, packed=True), random_model(0)
    logps = train_grpo.token_log_probs(model, batch, temperature)
    kl = train_grpo.kl_estimate(
        logps, train_grpo.token_log_probs(random_model(1), batch, temperature)
    )
    advantages = train_grpo.group_advantages(rewards).flatten()
    close(advantages, sampled["advantages"])
    loss = train_grpo.grpo_loss(logps, advantages[batch.sequence_ids], kl, beta).mean()
    loss.backward()
    close(loss, expected)
    theirs = dict(trainer.model.named_parameters())
    for name, weight in checkpoint.with_hf_names(dict(model.named_parameters())).items():
        close(weight.grad, theirs[name].grad)


def test_a_step_averages_over_all_reply_tokens_however_it_is_split(task, monkeypatch):
    """Groups without a signal are skipped, and their tokens still count."""
    seen = {}
    sample, step = rollouts.Rollouts.sample, Run.optimizer_step

    def sampling(self, prompts):
        seen["prompts"], seen["groups"] = prompts, sample(self, prompts)
        return seen["groups"]

    def stepping(run):
        seen["grad"] = run.model.lm_head.weight.grad.clone()
        step(run)

    table = torch.tensor([[0.0, 1, 2, 5], [1, 1, 1, 1], [3, 0, 0, 0]])
    values = iter(table.flatten().tolist())
    monkeypatch.setattr(rollouts.Rollouts, "sample", sampling)
    monkeypatch.setattr(Run, "optimizer_step", stepping)
    settings = {"data": "prompts.jsonl", "steps": 1, "batch_size": 3, "group_size": 4}
    settings |= {"max_new_tokens": 6, "micro_tokens": 30, "lora": {"r": 0}}
    llamalet.train("grpo", "run.yaml", grpo=settings | {"reward": lambda *_: next(values)})

    model, terms = load("out/run/dpo"), []
    for prompt, group, rewards in zip(seen["prompts"], seen["groups"], table, strict=True):
        for reply, reward in zip(group, rewards, strict=True):
            logps = model(torch.tensor([prompt.ids + reply.ids]))[0].log_softmax(dim=-1)
            advantage = (reward - rewards.mean()) / (rewards.std() + 1e-4)
            terms += [
                -advantage * logps[i, t] for i, t in enumerate(reply.ids, len(prompt.ids) - 1)
            ]
    torch.stack(terms).mean().backward()
    close(seen["grad"], model.lm_head.weight.grad)
    assert metrics("out/run/grpo")[-1]["no_signal"] == pytest.approx(1 / 3)


@pytest.mark.parametrize("rank", [0, 8])
def test_sampling_uses_the_current_weights_at_every_step(rank, task, monkeypatch):
    import random

    sample, firsts = rollouts.Rollouts.sample, []

    def checked(self, prompts):
        groups, run = sample(self, prompts), self.run
        seed, plain = hash((0, run.progress.step)), Sampling(1.0, max_new_tokens=8)
        for number, reply in enumerate(reply for group in groups for reply in group):
            rng = random.Random(f"{seed}/{number}")
            ids = generate(run.model, run.tokenizer, prompts[number // 4].ids, plain, rng)
            firsts.append(reply.ids == list(ids))
        return groups

    monkeypatch.setattr(rollouts.Rollouts, "sample", checked)
    script("train_grpo", *LETTERS, "--grpo.lora.r", rank)
    assert len(firsts) == 48 and sum(firsts) >= 46  # rounding may tip a rare draw


@pytest.mark.skipif(not hardware.CPU_BF16, reason="needs bf16 instructions")
@pytest.mark.parametrize("with_lora", [False, True])
def test_tiles_follow_a_model_that_trains_in_bf16(with_lora, tokenizer):
    from llamalet.fast.products import READY

    model, ids = random_model(), torch.arange(20)[None]
    if with_lora:
        lora.add_lora(
            model.bfloat16(), lora.LoraSettings(r=4, targets="q_proj up_proj gate_proj"), []
        )
    speed_up(model)
    engine = Engine(model, tokenizer, autocast=torch.bfloat16)
    for _ in range(2):
        for weight in filter(lambda weight: weight.requires_grad, model.parameters()):
            weight.data.add_(0.1 * torch.randn_like(weight))
        with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
            expected = model(ids).float()
            token = READY.set(engine.tile())
            tiled = model(ids).float()
            READY.reset(token)
        assert (tiled - expected).norm() < 0.05 * expected.norm()


def test_it_learns_and_writes_what_other_stages_do(task, capsys):
    script("train_grpo", *LETTERS, "--dry_run")
    assert "Say " in capsys.readouterr().out and not Path("out/run/grpo").exists()
    script("train_grpo", *LETTERS, "--grpo.steps", 40, "--grpo.beta", 0.001, "--grpo.group_size", 8)
    said, log = capsys.readouterr().err, metrics("out/run/grpo")
    assert "from out/run/dpo" in said and "> Say" in said and "not used" not in said
    early, late = (sum(line["reward"] for line in lines) for lines in (log[1:6], log[-5:]))
    assert late > 1.2 * early and "val_reward" in log[0]
    assert log[1]["kl"] == pytest.approx(0, abs=1e-6) and log[-1]["kl"] > 0.01
    close(load("out/run/grpo").state_dict(), load("out/run/grpo/adapter").state_dict())
    assert Path("out/run/grpo/loss.png").exists()


def test_eval_reports_the_reward_that_validation_does(project, capsys):
    prompts = [f"Say {i}." for i in range(10)]
    llm = llamalet.load("out/run/dpo")
    replies = [llm.chat(prompt, temperature=0, max_new_tokens=8) for prompt in prompts]
    rows = [
        {"prompt": p, "answer": a if p < "Say 4" else "7"}
        for p, a in zip(prompts, replies, strict=True)
    ]
    flags = ["--grpo.val_data", jsonl("val.jsonl", rows), "--grpo.steps", 1]
    jsonl("prompts.jsonl", [{"prompt": "Other", "answer": 3}, {"prompt": "No answer"}])
    script("train_grpo", *GRPO, *flags)
    assert "1 skipped (no answer to check" in capsys.readouterr().err
    script(
        "eval",
        *"--model out/run/dpo --data val.jsonl --generate --json".split(),
        "--max_new_tokens",
        8,
    )
    assert printed(capsys)[0]["correct"] == metrics("out/run/grpo")[0]["val_reward"] == 0.4


@pytest.mark.parametrize("more", [[], ["--grpo.beta", 0.1, "--grpo.lora.r", 0]])
def test_resuming_is_exact(more, task):
    flags = [*LETTERS, *more, "--init", "out/run/dpo", "--config", "run.yaml"]
    Path("run.yaml").write_text("device: cpu")
    script("train_grpo", *flags, "--out", "whole")
    interrupted(2, "train_grpo", *flags, "--out", "parts")
    script("train_grpo", *flags, "--out", "parts")
    assert weights("whole/grpo") == weights("parts/grpo") != weights("out/run/dpo")
    assert history("whole/grpo") == history("parts/grpo")


@pytest.mark.parametrize(
    "call, failure, kept", [(40, "1/0", 2), (34, "float('nan')", 2), (3, "None", 0)]
)
def test_a_failing_reward_names_the_row_and_loses_no_step(
    call, failure, kept, task, monkeypatch, capsys
):
    """Validation makes 4 calls, and a step 12. So these fail in step 3 and in two validations."""
    flags = [*GRPO, "--grpo.reward", "rewards.py:fragile"]
    script("train_grpo", *flags)
    expected = weights("out/run/grpo")
    monkeypatch.setenv("FAIL_AT", str(call))
    monkeypatch.setenv("FAILURE", failure)
    message = refusal("train_grpo", *flags, "--overwrite")
    assert "prompts.jsonl:" in message and "'letter': 'e'" in message and "the reply" in message
    monkeypatch.delenv("FAIL_AT")
    script("train_grpo", *flags, "--overwrite")
    assert (f"resuming after step {kept}" in capsys.readouterr().err) == (kept > 0)
    assert weights("out/run/grpo") == expected
    assert [line["step"] for line in metrics("out/run/grpo")] == [0, 1, 2, 3, 4]


def test_no_file_can_make_a_reward_run(task):
    script("train_grpo", *LETTERS)
    Path("rewards.py").write_text("open('ran', 'w')\n" + REWARDS)
    shared = ["--config", "out/run/grpo/config.yaml", "--out", "again"]
    for more in ([], ["--dry_run"]):
        assert "add --grpo.reward rewards.py:letters" in refusal("train_grpo", *shared, *more)
    assert "grpo.reward was" in refusal("train_grpo", *GRPO)
    assert not Path("ran").exists()
    script("train_grpo", *shared, "--grpo.reward", "rewards.py:letters")
    assert weights("again/grpo") == weights("out/run/grpo")
    for name, cause in [
        ("rewards.py", "FILE.py"),
        ("no.py:f", "no file"),
        ("rewards.py:f", "no func"),
    ]:
        assert cause in refusal("train_grpo", *GRPO, "--grpo.reward", name)


def test_it_says_why_nothing_is_learned(task, capsys):
    script("train_grpo", *GRPO, "--grpo.reward", "rewards.py:flat", "--grpo.steps", 5)
    said = capsys.readouterr().err
    assert "nothing is being learned" in said and "raise grpo.max_new_tokens" in said
    assert "validation reward went from 0.0000 to 0.0000" in said


def test_the_step_with_the_best_reward_is_kept(task, capsys):
    calls = []

    def falling(reply, row):
        calls.append(reply)
        return -len(calls)

    settings = {"data": "prompts.jsonl", "steps": 4, "val_fraction": 0.1, "max_new_tokens": 2}
    folder = llamalet.train("grpo", "run.yaml", grpo=settings | {"reward": falling})
    assert json.loads((folder / "run.json").read_text())["stages"][-1]["kept"] == 1


@posix
def test_two_ranks_with_experts_match_one_process(task):
    Path("run.yaml").write_text("device: cpu\ninit: moe")
    tokenizer = llamalet.load("out/run/dpo").tokenizer
    checkpoint.save_model(Path("moe"), random_model(num_experts=4), tokenizer)
    script("train_grpo", *LETTERS, "--out", "one")
    two_ranks(*LETTERS, "--out", "two", name="train_grpo").check_returncode()
    for one, two in zip(metrics("one/grpo")[:3], metrics("two/grpo"), strict=False):
        assert math.isclose(one["reward"], two["reward"])
        assert two["grad_norm"] == pytest.approx(one["grad_norm"], rel=1e-3)


def test_a_long_prompt_is_packed_once_with_its_group():
    groups = [[[prompt] * 90 + [reply] * 5] for prompt in (1, 2) for reply in range(3, 11)]
    assert sorted(group_packed(groups, 100, [90] * 16)) == [list(range(8)), list(range(8, 16))]
