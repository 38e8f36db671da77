import json
from pathlib import Path

import pytest
import torch
import transformers
from conftest import (
    RUN,
    close,
    interrupted,
    jsonl,
    load,
    logits,
    metrics,
    printed,
    random_model,
    refusal,
    script,
    weights,
)

import llamalet
from llamalet import checkpoint, quantize, tensor_files
from llamalet.quantize import QuantizedLinear

BITS = pytest.mark.parametrize("bits", ["int8", "int4"])
IDS = [list(range(5, 45))]


@BITS
@pytest.mark.parametrize("shape", [(128, 64), (70, 96), (2100, 1024), (9, 50)])
def test_weights_stay_within_half_a_level_and_the_kernels_multiply_by_them(bits, shape):
    torch.manual_seed(0)
    weight = torch.randn(shape) * torch.logspace(-3, 1, shape[0])[:, None]
    weight[1] = 0
    layer = QuantizedLinear(weight.shape, bits).fill(weight)
    error = (layer.restored(torch.float32).T - weight).abs()
    if bits == "int4" and shape[1] % 32 == 0:
        groups = weight.view(shape[0], -1, 32)
        level = (groups.amax(dim=2) - groups.amin(dim=2)).repeat_interleave(32, dim=1) / 15
        assert layer.weight.nbytes <= (shape[0] + 63) * shape[1] / 2
    else:
        level = weight.abs().amax(dim=1, keepdim=True) / 127
    assert (error <= 0.56 * level + 1e-20).all()

    x = torch.randn(2, 3, shape[1]).bfloat16()  # few rows, so torch's kernel runs
    expected = x.float() @ layer.restored(torch.float32)
    assert (layer(x) - expected).norm() < 0.01 * expected.norm()
    x, slope = x.float().requires_grad_(), torch.randn_like(expected)
    plain = x @ layer.restored(torch.float32)
    close(*(torch.autograd.grad(y, x, slope) for y in (layer(x), plain)))


def test_an_int4_kernel_with_another_layout_is_not_used(monkeypatch):
    monkeypatch.setattr(quantize, "BLOCK", 16)
    assert not quantize.int4_kernel_works.__wrapped__()


@BITS
@pytest.mark.parametrize(
    "settings", [{"tie_word_embeddings": True}, {"qkv_bias": True}, {"num_experts": 4}]
)
def test_a_quantized_model_is_the_plain_one_with_rounded_weights(
    bits, settings, tokenizer, tmp_path
):
    plain = random_model(hidden_size=96, **settings)
    checkpoint.save_model(tmp_path, plain, tokenizer)
    llm = llamalet.load(tmp_path, quantize=bits, dtype="float32", device="cpu")
    for name, weight in plain.named_parameters():
        if weight.dim() == 2 and not name.endswith("gate.weight"):
            layer = QuantizedLinear(weight.shape, bits if "_proj" in name else "int8").fill(
                weight.data
            )
            weight.data = layer.restored(torch.float32).T
    close(logits(llm.model, IDS), logits(plain, IDS), 1e-3)
    sizes = [sum(t.nbytes for t in [*m.parameters(), *m.buffers()]) for m in (llm.model, plain)]
    assert sizes[0] < (0.28 if bits == "int8" else 0.24) * sizes[1]
    texts = llm.generate(["The", "A fox"], temperature=0, max_new_tokens=6)
    assert texts[1] == llm.generate("A fox", temperature=0, max_new_tokens=6)


def test_commands_take_quantize_and_an_adapter_is_merged_first(project, capsys):
    flags = ["--model", "out/run/sft", "out/run/sft/adapter", "--data", "chats.jsonl", "--json"]
    script("eval", *flags)
    script("eval", *flags, "--quantize", "int8")
    exact, _, merged, adapter = (scores["loss"] for scores in printed(capsys))
    assert exact != merged == adapter == pytest.approx(exact, rel=0.01)
    script("generate", "--quantize", "int4", "--json", "--max_new_tokens", 4)
    assert printed(capsys)[0]["ids"]


@BITS
def test_qlora_follows_lora_and_merges_into_the_original_weights(bits, project):
    flags = [*RUN, "--overwrite", "--quantize", bits]
    plain = metrics("out/run/sft")
    script("train_sft", *flags)
    ours, whole = metrics("out/run/sft"), weights("out/run/sft")
    assert ours[0]["loss"] != plain[0]["loss"]
    assert ours[-1]["val_loss"] == pytest.approx(plain[-1]["val_loss"], rel=0.02)
    close(load("out/run/sft").state_dict(), load("out/run/sft/adapter").state_dict(), 0)
    theirs = transformers.AutoModelForCausalLM.from_pretrained("out/run/sft")
    close(theirs(torch.tensor(IDS)).logits, logits(load("out/run/sft"), IDS))
    assert f"quantize: {bits}" in Path("out/run/sft/config.yaml").read_text()
    assert "quantize was" in refusal("train_sft", *RUN)
    interrupted(5, "train_sft", *flags)
    script("train_sft", *flags)
    assert weights("out/run/sft") == whole


def test_dpo_and_grpo_take_their_reference_from_the_quantized_model(project):
    script("train_dpo", *RUN, "--overwrite", "--quantize", "int4")
    assert metrics("out/run/dpo")[0]["loss"] == pytest.approx(0.6931, abs=1e-3)
    settings = {"data": jsonl("p.jsonl", [{"prompt": "Hi"}]), "steps": 2, "beta": 0.1}
    settings |= {"max_new_tokens": 5, "reward": lambda reply, row: len(reply)}
    first, _, last = metrics(llamalet.train("grpo", "run.yaml", quantize="int4", grpo=settings))
    assert first["kl"] == pytest.approx(0, abs=1e-7) and last["kl"] > 0
    flags = [*RUN, "--overwrite", "--quantize", "int4", "--sft.lora.r", 0]
    assert "needs LoRA" in refusal("train_sft", *flags)
    assert json.loads(Path("out/run/sft/run.json").read_text())["finished"]


def test_a_streamed_file_is_what_the_library_reads(tmp_path):
    tensors = {"b": torch.randn(3, 5).T, "a": torch.randn(7)}
    shapes = {name: tensors[name].shape for name in "ab"}
    tensor_files.write_stream(tmp_path / "t", shapes, tensors.items())
    close(tensor_files.read_tensors([tmp_path / "t"], torch.float32), tensors, 0)


def test_merging_keeps_the_trained_rows_of_a_tied_matrix_that_was_stored_twice(project, tokenizer):
    base = random_model(tie_word_embeddings=True)
    checkpoint.save_model(Path("tied"), base, tokenizer, chat=False)
    both = {name: tensor.clone() for name, tensor in base.state_dict().items()}
    tensor_files.write_tensors(Path("tied/model.safetensors"), checkpoint.with_hf_names(both))
    script(
        "train_sft", "--init", "tied", "--sft.data", "chats.jsonl", "--sft.steps", 2, "--out", "a"
    )
    merged = load("a/sft")
    assert merged.lm_head.weight is merged.embed_tokens.weight
    assert not torch.equal(merged.lm_head.weight, base.lm_head.weight)
    close(merged.state_dict(), load("a/sft/adapter").state_dict(), 0)
