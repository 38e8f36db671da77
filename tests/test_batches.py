"""Packed, shared and accumulated computation equals doing each sequence alone."""

import random
from collections import Counter

import numpy as np
import pytest
import torch
from conftest import CPU, RUN, close, jsonl, load, metrics, random_model, script

from llamalet import pretrain, scoring, tokenizer_files, train_sft
from llamalet.batches import Chat, Pair, collate, micro_batches
from llamalet.data.settings import Part
from llamalet.dataset import Dataset, Windows
from llamalet.fast.layers import speed_up


def chats(seed, n=7):
    """From three tokens, so that they share prefixes, contain one another and repeat."""
    rng = random.Random(seed)
    made = [rng.choices(range(3), k=rng.choice([2, 3, 5, 40, 150])) for _ in range(n)]
    return [(ids, [False, *(rng.random() < 0.6 for _ in ids[2:]), True]) for ids in made]


def example(ids, is_answer):
    return train_sft.make_example(Chat.from_flags(ids, is_answer))


def alone(model, ids, is_answer):
    log_probs = model(torch.tensor([ids]))[0].log_softmax(-1)
    return -sum(log_probs[t - 1, ids[t]] for t in range(1, len(ids)) if is_answer[t])


def together(model, batch):
    losses = train_sft.token_losses(model, batch)
    return torch.zeros(batch.num_sequences).index_add(0, batch.sequence_ids, losses)


@pytest.mark.parametrize("kernel", ["plain", "sdpa", "eager"])
@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize("seed", range(3))
def test_packed_scores_and_gradients_equal_separate_ones(seed, packed, kernel):
    model, rows = random_model(), chats(seed, 9)
    separate = torch.stack([alone(model, *row) for row in rows])
    expected = torch.autograd.grad(separate.mean(), list(model.parameters()))
    if kernel != "plain":
        speed_up(model, kernel)
    scores = together(model, collate([example(*row) for row in rows], CPU, packed))
    close(scores, separate)
    close(torch.autograd.grad(scores.mean(), list(model.parameters())), expected, 1e-3)


def test_a_pairs_prompt_is_computed_once():
    prompt, model = list(range(100)), random_model()
    rows = [(prompt + a, [False] * 100 + [True] * len(a)) for a in ([7] * 9, [8, 9, 7])]
    (batch,) = micro_batches([Pair(*(example(*row) for row in rows))], 64, CPU, packed=True)
    assert batch.input_ids.shape == (1, 112)
    close(together(model, batch), torch.stack([alone(model, *row) for row in rows]))


@pytest.mark.parametrize("packed", [True, False])
def test_micro_batches_keep_to_their_budget_when_a_prefix_is_shared(packed):
    examples = [example([5] * 200 + [i] * 17, [True] * 217) for i in range(16)]
    batches = list(micro_batches(examples, 256, CPU, packed))
    assert max(batch.input_ids.numel() for batch in batches) <= 256
    assert sum(len(batch.targets) for batch in batches) == 16 * 216


@pytest.mark.parametrize(
    "flags", [[], ["--model.num_experts", 4, "--model.router_aux_loss_coef", 1]]
)
def test_accumulated_gradients_equal_the_whole_batchs(flags, project):
    """And with every shortcut off, all three stages learn the same."""
    flags = [*RUN, *flags, "--model.hidden_size", 96, "--sft.lora.dropout", 0, "--dtype", "float32"]
    flags += ["--pretrain.steps", 2, "--sft.steps", 2, "--dpo.steps", 2]
    ways = {"whole": [], "plain": ["--fast", "false"]}
    ways["split"] = [f"--{stage}.micro_tokens=1" for stage in ("pretrain", "sft", "dpo")]
    for out, more in ways.items():
        script("train_dpo", *flags, *more, "--out", out)
        for stage in ("base", "sft", "dpo"):
            for ours, whole in zip(
                metrics(f"{out}/{stage}"), metrics(f"whole/{stage}"), strict=True
            ):
                for key in whole.keys() & {"loss", "aux_loss", "grad_norm", "val_loss"}:
                    assert ours[key] == pytest.approx(whole[key], rel=2e-3)


def test_a_steps_loss_and_gradient_are_the_mean_over_its_answer_tokens(project):
    texts = [("Hi", "Hello there, little fox."), ("Where is the hat?", "Home."), ("Why?", "No")]
    jsonl("three.jsonl", [{"prompt": prompt, "answer": answer} for prompt, answer in texts])
    flags = "--sft.data three.jsonl --sft.val_fraction 0 --sft.epochs 1 --sft.lora.r 0"
    script("train_sft", *RUN, *flags.split(), "--overwrite", "--sft.micro_tokens", 1)
    model, tokenizer = (
        load("out/run/base"),
        tokenizer_files.load_tokenizer(project / "out/run/base"),
    )
    total, count = 0, 0
    for prompt, answer in texts:
        before = tokenizer.prompt([{"role": "user", "content": prompt}])
        after = [*tokenizer.encode(answer), tokenizer.turn_end]
        total += alone(model, before + after, [False] * len(before) + [True] * len(after))
        count += len(after)
    gradients = torch.autograd.grad(total / count, list(model.parameters()))
    norm = torch.cat([gradient.flatten() for gradient in gradients]).norm().item()
    step = metrics("out/run/sft")[1]
    assert [step["loss"], step["grad_norm"]] == pytest.approx(
        [total.item() / count, norm], rel=1e-4
    )


def test_validation_windows_score_every_token_but_the_first_once():
    model = random_model()
    data = Dataset([Part("a", [], Windows(np.arange(100), 30))], False, "")
    items = data.map(pretrain.make_example).validation(99)["a"]
    assert torch.cat([item.targets for item in items]).tolist() == list(range(1, 100))
    batches = micro_batches(items, 70, CPU, packed=False)
    scores = scoring.score(model, pretrain.token_losses, items, batches, np.ones(600))
    assert scores["count"].tolist() == [30, 30, 30, 9]
    close(scores["loss"][-1].float(), alone(model, list(range(90, 100)), [True] * 10))


def test_each_source_gives_its_repeat_to_an_epoch_and_a_fraction_takes_turns():
    sizes = {"once": (10, 1), "thrice": (4, 3), "fifth": (50, 0.2)}
    parts = [Part(k, [f"{k} {i}" for i in range(n)], [], r) for k, (n, r) in sizes.items()]
    data = Dataset(parts, True, "").map(lambda row: Pair(row, row))
    drawn = [data.draw(number, seed=3).chosen for number in range(5 * 32)]
    assert Counter(row.split()[0] for row in drawn[:32]) == {"once": 10, "thrice": 12, "fifth": 10}
    counts = {(row.split()[0], count) for row, count in Counter(drawn).items()}
    assert counts == {("once", 5), ("thrice", 15), ("fifth", 1)}
