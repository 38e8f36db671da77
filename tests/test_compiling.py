"""When pretraining on CUDA is compiled unasked, and the checks on that and on the lean loss."""

import pytest
import torch
from conftest import CPU, random_model
from pretend import pretend

from llamalet.config import StageSettings
from llamalet.fast import compiling, loss
from llamalet.fast.layers import speed_up


@pytest.mark.parametrize(
    "minutes, steps, batch_tokens, expected",
    [
        (None, 10**8, 2**24, True),
        (None, 10, 2**24, False),
        (10, 10, 2**24, True),
        (1, 10**8, 2**24, False),
        (None, 10**8, 2048, False),  # CUDA graphs serve it
    ],
)
def test_only_a_long_run_of_large_batches_is_compiled(minutes, steps, batch_tokens, expected):
    arguments = (StageSettings(max_len=256, minutes=minutes), steps, batch_tokens)
    assert not compiling.is_repaid(random_model(), *arguments)
    with pretend("cuda"):
        assert compiling.is_repaid(random_model().to("cuda"), *arguments) == expected


def no_compiler(graph):
    raise OSError("no compiler")


@pytest.mark.parametrize(
    "backend, works",
    [
        (lambda graph: graph, True),
        (lambda graph: lambda *inputs: [-y for y in graph(*inputs)], False),
        (no_compiler, False),
    ],
)
def test_it_is_tried_first_and_the_run_reuses_that_graph(backend, works, monkeypatch, capsys):
    graphs, model = [], random_model().train()
    monkeypatch.setattr(
        "torch._inductor.compile_fx.compile_fx", lambda g, *_, **__: graphs.append(1) or backend(g)
    )
    torch._dynamo.reset()
    speed_up(model)
    assert compiling.works(model, torch.float32, 2, 24) == works
    assert ("compiling is off" in capsys.readouterr().err) != works
    if works:
        compiling.compile_blocks(model, causal=True)
        model(torch.randint(600, (2, 24)))
        assert len(graphs) == 1
    torch._dynamo.reset()


def test_a_lean_loss_that_is_wrong_on_the_device_is_not_used(monkeypatch, capsys):
    assert loss.works_on.__wrapped__(CPU, torch.bfloat16)
    monkeypatch.setattr(loss.CrossEntropy, "backward", lambda ctx, _: (ctx.saved_tensors[0], None))
    assert not loss.works_on.__wrapped__(CPU, torch.bfloat16)
    assert "gradients differ" in capsys.readouterr().err
