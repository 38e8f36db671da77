"""llamalet as a library."""

import copy
import os
from itertools import islice, zip_longest
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from conftest import ROOT, RUN, chat, close, greedy, load, metrics, printed, python, script, weights

import llamalet
from llamalet import agent
from llamalet.cli import UserError

GREEDY = {"temperature": 0, "max_new_tokens": 16}


@pytest.fixture
def llm(trained):
    return llamalet.load(trained / "out/run/dpo", device="cpu")


def test_it_answers_as_generate_py_does(llm, trained, capsys):
    flags = ["--model", trained / "out/run/dpo", "--prompt", "Hi", "--json", "--seed", 1]
    script("generate", *flags)
    script("generate", *flags, "--raw")
    answer, continuation = (reply["text"] for reply in printed(capsys))
    assert llm.chat("Hi", seed=1) == llm.chat(chat("Hi"), seed=1) == answer
    assert llm.generate("Hi", seed=1) == "".join(llm.stream("Hi", seed=1)) == continuation
    assert llm.generate(["Hi", "The fox"], **GREEDY) == [
        llm.generate(t, **GREEDY) for t in ("Hi", "The fox")
    ]
    assert llm.generate([]) == []
    assert (
        llm.generate("Hi", seed=1, stop=continuation[5:8])
        == continuation.split(continuation[5:8])[0]
    )


def test_its_model_is_an_ordinary_module(llm, trained):
    fired = []
    for name, module in llm.model.named_modules():
        module.register_forward_hook(lambda *_, name=name: fired.append(name))
    llm.generate("Hi", **GREEDY)
    assert {"layers.1.self_attn.k_proj", "layers.0.input_layernorm", "lm_head", ""} <= set(fired)
    close(copy.deepcopy(llm.model).state_dict(), load(trained / "out/run/dpo").state_dict(), 0)


def test_a_users_own_training_loop_works_and_the_next_reply_shows_it(llm):
    ids = torch.tensor([llm.tokenizer.encode("Zebras play chess at noon.")])
    before = llm.generate("Zebras", **GREEDY)
    optimizer = torch.optim.AdamW(llm.model.train().parameters(), 0.01, fused=True)
    for _ in range(40):
        optimizer.zero_grad()
        F.cross_entropy(llm.model(ids[:, :-1])[0], ids[0, 1:]).backward()
        optimizer.step()
    assert llm.generate("Zebras", **GREEDY).startswith(" play chess at noon.")
    assert "chess" not in before and llm.model.training


def test_a_change_through_data_is_seen_too(llm):
    ids = llm.encode("Once upon a time")
    before = llm.replies([ids], **GREEDY)[0].ids
    llm.model.layers[0].self_attn.v_proj.weight.data.normal_(std=3)
    assert (
        llm.replies([ids], **GREEDY)[0].ids == greedy(llm.model, llm.tokenizer, ids, 16) != before
    )


def test_a_streams_cache_does_not_outlive_a_weight_update(llm):
    stream = llm.engine.stream([llm.encode("Once upon a time")], llm.sampling(**GREEDY))
    *_, (reply, _) = islice(stream, 5)
    so_far = list(reply.tokens)
    optimizer = torch.optim.AdamW(llm.model.parameters(), 0.3, fused=True)
    llm.model(torch.tensor([so_far])).square().mean().backward()
    optimizer.step()
    list(stream)
    assert reply.ids[5:] == greedy(llm.model, llm.tokenizer, so_far, 11)


def test_interleaved_streams_do_not_disturb_each_other(llm):
    prompts, options = ["Once upon a time", "Once upon a fox"], {"seed": 0, "max_new_tokens": 30}
    pieces = list(zip_longest(*(llm.stream(prompt, **options) for prompt in prompts), fillvalue=""))
    assert torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
    texts = ["".join(column) for column in zip(*pieces, strict=True)]
    assert texts == [llm.generate(prompt, **options) for prompt in prompts]


def test_train_does_what_the_script_does(project):
    folder = llamalet.train("sft", config="run.yaml", out=Path("api"), sft={"lora": {"r": 2}})
    script("train_sft", *RUN, "--out", "script", "--sft.lora.r", 2)
    assert folder == Path("api/sft") and weights(folder) == weights("script/sft")
    assert len(metrics(folder)) == 13
    with pytest.raises(UserError, match="sft.lrr"):
        llamalet.train("sft", config="run.yaml", sft={"lrr": 1})


def test_the_agent_takes_llm_chat(llm, monkeypatch):
    monkeypatch.setattr(llm.model.config, "max_position_embeddings", 999)
    assert (
        agent.run("What is 17 * 23?", llm.chat, [agent.calculator], max_steps=1).reason
        == "step limit"
    )


UNTOUCHED = """
import ctypes, importlib, os, pkgutil, signal, torch
def state():
    return dict(os.environ), [signal.getsignal(s) for s in (2, 13, 15)], torch.get_num_threads()
before, real = state(), ctypes.CDLL
ctypes.CDLL = lambda name, *args, **options: real(name, *args, **options) if name else 1 / 0
import llamalet
for module in pkgutil.iter_modules(llamalet.__path__):
    if module.name not in ("bench", "tests"):
        importlib.import_module("llamalet." + module.name)
llamalet.load("out/run/dpo", device="cpu").chat("Hi", max_new_tokens=2)
assert state() == before
"""


def test_importing_and_loading_change_nothing_in_the_process(project):
    (project / "model.py").write_text("raise SystemExit('the user has a model.py of their own')")
    clean = {k: v for k, v in os.environ.items() if "CACHE_CAPACITY" not in k}
    done = python("-c", UNTOUCHED, env=clean | {"PYTHONPATH": str(ROOT)})
    assert done.returncode == 0, done.stderr


def test_a_program_may_end_with_a_stream_unfinished(trained):
    program = "import llamalet, sys; stream = llamalet.load(sys.argv[1]).stream('Hi'); next(stream)"
    result = python("-c", program, trained / "out/run/base", cwd=ROOT)
    assert result.returncode == 0 and "Exception" not in result.stderr
