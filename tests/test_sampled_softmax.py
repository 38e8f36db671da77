"""Training against a part of the vocabulary must learn what the whole softmax would."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from conftest import CPU, RUN, close, interrupted, metrics, random_model, script, weights

from llamalet import sampled_softmax
from llamalet.batches import collate
from llamalet.fast.layers import speed_up
from llamalet.fast.loss import training_forward
from llamalet.pretrain import make_example, token_losses


def zipf(size):
    return F.normalize(1 / torch.arange(1.0, size + 1), p=1, dim=0)


def windows(frequencies, rows, length):
    ids = torch.multinomial(frequencies, rows * (length + 1), replacement=True)
    return [make_example(window) for window in ids.view(rows, -1)]


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("one_in", [1, 8])
def test_it_equals_the_whole_logits_with_other_tokens_masked(tied, one_in):
    model = random_model(tie_word_embeddings=tied)
    frequencies = zipf(model.config.vocab_size)
    examples = windows(frequencies, 2, 10)
    batch = collate(examples, CPU, packed=False)
    candidates = sampled_softmax.pick(examples, frequencies, one_in, step=3)
    assert (len(candidates.ids) == len(frequencies)) == (one_in == 1)
    assert one_in > 1 or not candidates.log_chances.any()

    shifts = torch.full_like(frequencies, torch.inf)
    shifts[candidates.ids] = candidates.log_chances
    whole = model(batch.input_ids).flatten(0, 1)
    expected = F.cross_entropy(whole - shifts, batch.targets, reduction="none")
    gradients = torch.autograd.grad(expected.mean(), list(model.parameters()))
    speed_up(model)
    with training_forward(model, torch.float32, fast=True):
        losses = token_losses(model, batch, candidates)
    close(losses, expected)
    losses.mean().backward()
    for weight, gradient in zip(model.parameters(), gradients, strict=True):
        close(weight.grad, gradient)


def test_the_chances_are_how_often_tokens_are_candidates():
    torch.manual_seed(0)
    frequencies, steps = zipf(2000), 400
    weighted = torch.zeros(2000)
    for step in range(steps):
        ids, log_chances, _ = sampled_softmax.pick(
            windows(frequencies, 4, 64), frequencies, 20, step
        )
        assert len(ids) % sampled_softmax.MULTIPLE == 0
        weighted[ids] += (-log_chances).exp() / steps
    for part in weighted.split([20, 180, 1800]):  # so the softmax's divisor is right on average
        assert float(part.mean()) == pytest.approx(1, abs=0.03)


def test_a_run_resumes_exactly_and_its_micro_batches_make_no_difference(project):
    flags = [*RUN, "--pretrain.sampled_softmax", 20, "--pretrain.max_len", 32]
    script("pretrain", *flags, "--out", "whole")
    script("pretrain", *flags, "--out", "split", "--pretrain.micro_tokens", 32)
    script("pretrain", *flags, "--out", "usual", "--pretrain.sampled_softmax", 0)
    interrupted(5, "pretrain", *flags, "--out", "resumed")
    script("pretrain", *flags, "--out", "resumed")
    assert weights("resumed/base") == weights("whole/base") != weights("usual/base")
    whole, split, usual = (metrics(Path(out, "base"))[-1] for out in ("whole", "split", "usual"))
    assert split["val_loss"] == pytest.approx(whole["val_loss"], abs=1e-3)
    assert whole["val_loss"] == pytest.approx(usual["val_loss"], rel=0.03)
