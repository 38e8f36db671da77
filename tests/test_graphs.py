"""A CUDA graph must give what the calls that it recorded would, on the pretend device too."""

import copy
from contextlib import nullcontext

import pytest
import torch
from conftest import close, greedy, random_model
from pretend import pretend

from llamalet import hardware, lora, model, train_sft
from llamalet.batches import Example, collate
from llamalet.engine import Engine
from llamalet.fast import graphs, replay
from llamalet.fast.layers import speed_up
from llamalet.generate import Sampling

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no cuda device")


@pytest.fixture(params=["pretend", pytest.param("cuda", marks=needs_cuda)])
def replays(request, monkeypatch):
    """Grows by one with each graph that is run."""
    calls, call = [], graphs.Graph.__call__
    monkeypatch.setattr(graphs.Graph, "__call__", lambda *a: calls.append(1) or call(*a))
    with pretend("cuda") if request.param == "pretend" else nullcontext():
        hardware.pick_device("cuda")
        yield calls


def twins(adapters=None, **settings):
    """The first replays its passes, and the second never does."""
    first = random_model(**settings)
    if adapters:
        lora.add_lora(first, adapters, [5, 7])
    models = [first.to("cuda").train(), copy.deepcopy(first).to("cuda").train()]
    for each in models:
        speed_up(each)
    replay.replay_passes(models[0])
    return models


def losses(each, seed, packed=True):
    tokens = torch.randint(600, (3, 30), generator=torch.Generator().manual_seed(seed))
    examples = [Example(ids[:-1], ids[1:], ids[1:] > 100) for ids in tokens]
    torch.manual_seed(seed)
    return train_sft.token_losses(each, collate(examples, torch.device("cuda"), packed))


def step(each, seed, packed=True):
    """Two passes before one backward pass, and then one that adds to its gradients."""
    loss = losses(each, seed, packed).mean() + losses(each, seed + 100, packed).square().mean() / 9
    loss.backward()
    losses(each, seed + 200, packed).mean().backward()
    weights = [weight for weight in each.parameters() if weight.requires_grad]
    gradients = torch.cat([weight.grad.flatten() for weight in weights])
    for weight in weights:
        weight.data -= 0.02 * weight.grad
    each.zero_grad()
    return loss.cpu(), gradients.cpu()


@pytest.mark.parametrize(
    "packed, settings",
    [
        (True, {"adapters": lora.LoraSettings(r=4)}),
        (True, {"adapters": lora.LoraSettings(r=4, dropout=0.2), "qkv_bias": True}),
        (False, {"tie_word_embeddings": True, "qk_norm": True}),
        (False, {"residual_dropout": 0.2}),
    ],
)
def test_training_is_the_same(packed, settings, replays):
    replayed, plain = twins(**settings)
    for seed in range(3):
        close(step(replayed, seed, packed), step(plain, seed, packed), 1e-3)
    assert len(replays) >= 12
    with torch.no_grad():
        for seed in range(4):
            close(*(losses(each.eval(), seed, packed).cpu() for each in (replayed, plain)), 1e-3)


CHANGES = {
    "hook": lambda m: m.layers[0].mlp.register_forward_hook(lambda _, __, y: 2 * y),
    "layer": lambda m: setattr(m.layers[1], "post_attention_layernorm", torch.nn.Identity()),
    "setting": lambda m: setattr(m.norm, "eps", 1.0),
    "config": lambda m: setattr(m.config, "rope_theta", 3.0),
    "weight": lambda m: setattr(m.norm.weight, "data", 2 * m.norm.weight.data),
    "frozen": lambda m: m.layers[0].requires_grad_(False),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_after_recording_takes_effect(change, replays):
    replayed, plain = twins()
    for each in (replayed, plain):
        step(each, 0)
        CHANGES[change](each)
    assert replays
    close(step(replayed, 1), step(plain, 1), 1e-3)


def test_an_edited_model_is_never_recorded(replays, monkeypatch, tokenizer):
    calls, forward = [], model.SwiGLU.forward
    monkeypatch.setattr(model.SwiGLU, "forward", lambda *a: calls.append(1) or forward(*a))
    edited, _ = twins()
    for seed in range(2):
        step(edited, seed)
    calls.clear()
    Engine(edited, tokenizer).generate([[1, 2]], Sampling(temperature=0, max_new_tokens=9))
    assert not replays and len(calls) == 9 * len(edited.layers)


def test_a_failed_recording_falls_back(replays, monkeypatch, capsys):
    replayed, plain = twins()
    monkeypatch.setattr(replay, "known_to_be_causal", lambda _: nullcontext())  # so it waits
    for seed in range(2):
        close(step(replayed, seed), step(plain, seed), 1e-3)
    assert not replays and capsys.readouterr().err.count("CUDA graphs are off") == 1
    torch.rand(2, device="cuda")  # the generator is not left recording


@pytest.mark.parametrize("batch_size", [1, 2])
def test_decoding_gives_the_plain_loops_tokens(batch_size, replays, tokenizer):
    plain = random_model()
    there = copy.deepcopy(plain).to("cuda")
    speed_up(there)
    engine = Engine(there, tokenizer)
    for prompts in ([[3], [9, 8, 7, 6], [4] * 20], [[5, 6]]):
        replies = engine.generate(prompts, Sampling(temperature=0, max_new_tokens=12), batch_size)
        assert [r.ids for r in replies] == [greedy(plain, tokenizer, p, 12) for p in prompts]
        for each in (plain, there):
            each.norm.weight.data[::2] *= -1
    assert len(replays) >= 24


def test_a_graph_that_gives_another_result_is_not_used(replays, monkeypatch, tokenizer, capsys):
    call = graphs.Graph.__call__
    monkeypatch.setattr(graphs.Graph, "__call__", lambda *a: call(*a).roll(1))
    replayed, plain = twins()
    (reply,) = Engine(replayed, tokenizer).generate([[3]], Sampling(0, max_new_tokens=9))
    assert reply.ids == greedy(random_model(), tokenizer, [3], 9)
    for seed in range(2):
        close(step(replayed, seed), step(plain, seed), 1e-3)
    assert capsys.readouterr().err.count("CUDA graphs are off") == 2
