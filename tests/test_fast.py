"""Each shortcut in llamalet/fast equals the part of the top-level files that it stands in for."""

import json
import shutil

import pytest
import torch
import torch.nn.functional as F
from conftest import CPU, RUN, close, greedy, logits, metrics, printed, random_model, script
from test_batches import chats, example, together

import llamalet
from llamalet import architecture, checkpoint, hardware, lora, stock
from llamalet.batches import collate, group_packed
from llamalet.engine import Engine
from llamalet.fast import attention, compiled_layers, loss, tiles
from llamalet.fast.block import groups_of
from llamalet.fast.blockwise import Attend, blocks_of
from llamalet.fast.compiling import compile_blocks
from llamalet.fast.experts import SortedMoE
from llamalet.fast.layers import speed_up
from llamalet.fast.norm import FusedRMSNorm
from llamalet.fast.products import READY
from llamalet.fast.tiles import Tiles
from llamalet.generate import Sampling
from llamalet.model import RMSNorm
from llamalet.quantize import QuantizedLinear
from llamalet.train_sft import token_losses

IDS = torch.randint(590, (2, 300), generator=torch.Generator().manual_seed(0))
GREEDY = Sampling(temperature=0, max_new_tokens=24)
needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")


def test_stock_json_describes_the_top_level_files():
    """If you changed them to ship, mend the shortcuts and run `python -m llamalet.architecture`."""
    now, recorded = json.loads(json.dumps(architecture.stock_record())), stock.recorded()
    assert (now["parts"], now["settings"]) == (recorded["parts"], recorded["settings"])
    assert all(architecture.agree(now["probes"][v], recorded["probes"][v]) for v in now["probes"])


@pytest.mark.parametrize("kernel", ["sdpa", "eager"])
@pytest.mark.parametrize("kv_heads", [1, 2, 6])
def test_fused_attention_equals_the_formula(kernel, kv_heads):
    formula = random_model().layers[0].self_attn.attend
    q, k, v = (torch.randn(2, n, 300, 8, requires_grad=True) for n in (6, kv_heads, kv_heads))
    causal = torch.ones(1, 1, 300, 300, dtype=torch.bool).tril()
    for mask in (causal, causal.triu(-40)):
        ours = attention.FusedAttention(formula.config, kernel)(q, k, v, mask)
        expected = formula(q, k, v, mask)
        close(ours, expected)
        close(*(torch.autograd.grad(y.square().sum(), [q, k, v]) for y in (ours, expected)), 1e-3)


@pytest.mark.parametrize("dtype, tolerance", [(torch.float32, 1e-5), (torch.bfloat16, 0.03)])
def test_attention_for_one_query_a_row_equals_the_formula(dtype, tolerance):
    formula = random_model().layers[0].self_attn.attend
    q, k, v = (torch.randn(5, n, time, 8).to(dtype) for n, time in [(6, 1), (2, 16), (2, 16)])
    mask = torch.arange(16) <= torch.tensor([0, 3, 7, 8, 15]).view(5, 1, 1, 1)
    expected = formula(q.float(), k.float(), v.float(), mask)
    close(attention.decode(q, k, v, mask).float(), expected, tolerance)


@pytest.mark.parametrize("dtype, tolerance", [(torch.float32, 1e-5), (torch.bfloat16, 0.03)])
def test_the_fused_norm_equals_rmsnorm(dtype, tolerance):
    torch.manual_seed(0)
    plain = RMSNorm(24, eps=0.3)
    plain.weight.data.normal_(1, 0.5)
    x = (torch.randn(3, 7, 5, 24) + 1).to(dtype).requires_grad_()  # its mean is not 0
    slope = torch.randn(3, 5, 7, 24).to(dtype)
    outputs = [norm(x.transpose(1, 2)) for norm in (FusedRMSNorm(plain), plain)]
    close(*outputs, tolerance)
    ours, theirs = (torch.autograd.grad(y, [x, plain.weight], slope) for y in outputs)
    close(ours[0], theirs[0], tolerance)
    close(ours[1], theirs[1], 10 * tolerance)


def relative_error(ours, theirs):
    pairs = zip(ours, theirs, strict=True)
    return max(float((a.float() - b).norm().detach() / b.norm().detach()) for a, b in pairs)


@pytest.mark.parametrize("spread", [1, 15])  # at 15, exp overflows unless the maximum is taken off
@pytest.mark.parametrize("kv_heads", [2, 6])
def test_blockwise_attention_equals_the_formula(spread, kv_heads):
    torch.manual_seed(0)
    formula = random_model().layers[0].self_attn.attend
    q, k, v = (torch.randn(2, n, 300, 8).double() for n in (6, kv_heads, kv_heads))
    inputs = [x.requires_grad_() for x in (q * spread, k * spread, v)]
    causal = torch.ones(1, 1, 300, 300, dtype=torch.bool).tril()
    shared_start = causal & (causal.triu(-40) | (torch.arange(300) < 20))  # its keys are scattered
    for mask in (causal, causal.triu(-40), shared_start, torch.cat([causal, shared_start])):
        outputs = [Attend.apply(*inputs, blocks_of(mask, q.dtype)), formula(*inputs, mask)]
        close(*([y, *torch.autograd.grad(y, inputs, q)] for y in outputs), 1e-8)


def tuned(targets, **settings):
    model = random_model(**settings)
    if targets:
        lora.add_lora(model, lora.LoraSettings(r=4, alpha=6.0, targets=targets), [])
        for name, weight in model.named_parameters():
            if "lora_B" in name:
                weight.data.normal_(std=0.1)
    return model


@pytest.mark.parametrize("targets", [None, "all-linear", "q_proj v_proj up_proj"])
@pytest.mark.parametrize(
    "settings", [{}, {"qkv_bias": True, "hidden_size": 72}, {"qk_norm": True}, {"num_experts": 2}]
)
@pytest.mark.parametrize("dtype, tolerance", [(torch.float32, 1e-4), (torch.bfloat16, 0.1)])
def test_the_fused_block_equals_the_block(targets, settings, dtype, tolerance):
    plain, fast = tuned(targets, **settings), tuned(targets, **settings)
    speed_up(fast)
    assert all(groups_of(block) for block in fast.layers)
    batch = collate([example(*row) for row in chats(0, 40)], CPU, packed=True)
    results = []
    for model, arithmetic in [(fast, dtype), (plain, torch.float32)]:
        with loss.training_forward(model, arithmetic, fast=model is fast):
            losses = token_losses(model, batch)
        trained = [weight for weight in model.parameters() if weight.requires_grad]
        results.append([losses, *torch.autograd.grad(losses.sum(), trained)])
    assert relative_error(*results) < tolerance
    with torch.inference_mode():
        close(fast(IDS[:, :9]), plain(IDS[:, :9]))


def test_the_fused_block_steps_aside_for_a_hook_or_a_replaced_part(tokenizer):
    def silence(module, inputs, output):
        return 0 * output

    changes = [
        lambda block: block.self_attn.v_proj.register_forward_hook(silence),
        lambda block: block.self_attn.attend.register_forward_hook(silence),
        lambda block: setattr(block.mlp, "up_proj", torch.nn.Sequential(block.mlp.gate_proj)),
        lambda block: setattr(block.mlp, "forward", torch.sin),
        lambda block: setattr(block, "input_layernorm", torch.nn.Identity()),
        lambda block: setattr(block.mlp.up_proj.weight, "data", block.mlp.up_proj.weight * 3),
    ]
    prompt, before = IDS[0, :9].tolist(), logits(random_model(), IDS[:, :9])
    for change in changes:
        plain, fast = random_model(), random_model()
        speed_up(fast)
        for model in (plain, fast):
            change(model.layers[1])
        assert not torch.allclose(logits(plain, IDS[:, :9]), before, atol=0.01)
        close(logits(fast, IDS[:, :9]), logits(plain, IDS[:, :9]))
        (reply,) = Engine(fast, tokenizer).generate([prompt], GREEDY)
        assert reply.ids == greedy(plain, tokenizer, prompt)


def test_a_hook_that_is_added_during_a_stream_fires(tokenizer):
    model, fired = random_model(), []
    speed_up(model)
    stream = Engine(model, tokenizer).stream([[5, 6]], GREEDY)
    next(stream)
    model.layers[0].mlp.down_proj.register_forward_hook(lambda *_: fired.append(1))
    next(stream)
    assert fired


@pytest.mark.parametrize("tokens", [70, 606])  # the larger is padded
def test_sorted_experts_equal_the_loop(tokens):
    moe, x = random_model(num_experts=4).layers[0].mlp, torch.randn(2, tokens, 48).requires_grad_()
    ours, plain = SortedMoE(moe)(x), moe(x)
    close(ours, plain)
    close(*(torch.autograd.grad(y.square().mean(), [x, *moe.parameters()]) for y in (ours, plain)))


@pytest.mark.parametrize("dtype, tolerance", [(torch.float32, 1e-5), (torch.bfloat16, 0.01)])
@pytest.mark.parametrize("offset", [0, 100, -100])
def test_lean_cross_entropy_equals_torchs(dtype, tolerance, offset):
    torch.manual_seed(0)
    scores = torch.randn(4, 50) * 3
    scores[0, 0], scores[1, 1] = 18, -200  # an almost certain target, and one that underflows
    scores, targets, weights = (
        (scores + offset).to(dtype).requires_grad_(),
        torch.arange(4),
        torch.randn(4),
    )
    ours = F.cross_entropy(scores.as_subclass(loss.Logits), targets, reduction="none")
    theirs = F.cross_entropy(scores.double(), targets, reduction="none").float()
    assert "CrossEntropy" in ours.grad_fn.name()
    close(ours, theirs, tolerance)
    gradients = [torch.autograd.grad(losses @ weights, scores)[0] for losses in (ours, theirs)]
    torch.testing.assert_close(*gradients, atol=1e-30, rtol=2 * tolerance)


@pytest.mark.parametrize("options", [{"label_smoothing": 0.2}, {"ignore_index": 1}])
def test_any_other_cross_entropy_is_torchs_own(options):
    scores, targets = torch.randn(4, 50), torch.arange(4)
    both = [scores.as_subclass(loss.Logits), scores]
    close(*(F.cross_entropy(x, targets, reduction="none", **options) for x in both), 0)


@pytest.mark.parametrize("native", [hardware.CPU_BF16, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("length", [1, 20])
def test_cpu_kernels_equal_plain_layers(dtype, length, native, monkeypatch):
    monkeypatch.setattr(hardware, "CPU_BF16", native)
    monkeypatch.setattr(hardware, "FBGEMM", not native and hardware.has_fbgemm())
    model = random_model(qkv_bias=True, hidden_size=72).to(dtype)
    expected = logits(model.float(), IDS[:1, :length])
    speed_up(model.to(dtype))
    tolerance = {torch.float32: 1e-4, torch.float16: 0.05, torch.bfloat16: 0.4}[dtype]
    close(logits(model, IDS[:1, :length]).float(), expected, tolerance)
    token = READY.set(Tiles().refresh(model, dtype, release=True))
    tiled = logits(model, IDS[:1, :length]).float()
    READY.reset(token)
    close(tiled, expected, tolerance)


@pytest.mark.skipif(not hardware.has_fbgemm(), reason="this build of torch has no FBGEMM")
@pytest.mark.parametrize("change", [0.0, 1e-4, 1e5])
def test_fp16_tiles_are_used_only_where_they_lose_nothing(change, monkeypatch):
    monkeypatch.setattr(hardware, "FBGEMM", True)
    layer, x = torch.nn.Linear(64, 32).bfloat16().float(), torch.randn(3, 64)
    layer.weight.data += change
    assert tiles.fits_fp16(layer.weight.detach()) == (change == 0)
    with torch.no_grad():
        torch.testing.assert_close(
            tiles.tiled((layer,), torch.float32)(x), layer(x), rtol=1e-4, atol=2e-6
        )


@pytest.fixture
def graphs(monkeypatch):
    """Those that Dynamo finds. They run as they are, without Inductor."""
    found = []
    torch._dynamo.reset()
    monkeypatch.setattr(
        "torch._inductor.compile_fx.compile_fx", lambda graph, *_, **__: found.append(1) or graph
    )
    return found


def test_compiled_decoders_of_two_models_each_equal_their_own(tokenizer, graphs):
    """One graph serves a model's blocks, whatever the prompt's length, and one both heads."""
    for settings in ({}, {"rms_norm_eps": 3.0}):
        model = random_model(**settings)
        speed_up(model)
        engine = Engine(model, tokenizer, compile=True)
        for prompt in (IDS[0, :5].tolist(), IDS[0, :40].tolist()):
            expected = greedy(random_model(**settings), tokenizer, prompt)
            assert engine.generate([prompt], GREEDY)[0].ids == expected
        streams = [engine.stream([p], GREEDY) for p in (prompt, prompt[::-1])]
        assert list(zip(*streams, strict=False))[-1][0][0].ids == expected
    assert len(graphs) == 3


def test_only_a_replys_first_step_looks_for_its_compiled_code(tokenizer, graphs, monkeypatch):
    looks, find = [], compiled_layers.compiled_call
    monkeypatch.setattr(compiled_layers, "compiled_call", lambda: looks.append(1) or find())
    model = random_model()
    speed_up(model)
    (reply,) = Engine(model, tokenizer, compile=True).generate([[5, 6, 7]], GREEDY)
    assert len(reply.ids) > 1 and len(looks) == len(model.layers) + 1


LAST_BLOCK = {
    "hook": lambda block: block.mlp.register_forward_hook(lambda _, __, y: -y),
    "setting": lambda block: setattr(block.input_layernorm, "eps", 9.0),
    "layer": lambda block: setattr(block, "mlp", torch.nn.Tanh()),
}


@pytest.mark.parametrize("change", LAST_BLOCK)
def test_a_changed_block_does_not_share_compiled_code(change, tokenizer, graphs):
    plain, model = random_model(), random_model()
    speed_up(model)
    engine, prompts = Engine(model, tokenizer, compile=True), [[5, 6, 7], [8]]
    before = [reply.ids for reply in engine.generate(prompts, GREEDY)]
    for each in (plain, model):
        LAST_BLOCK[change](each.layers[-1])
    after = [reply.ids for reply in engine.generate(prompts, GREEDY)]
    assert before != after == [greedy(plain, tokenizer, prompt) for prompt in prompts]
    compile_blocks(model, causal=True)  # as for training
    close(model(IDS), plain(IDS))


@pytest.mark.parametrize("block", [32, 64])
@pytest.mark.parametrize("bits", ["int8", "int4"])
def test_a_loop_multiplies_by_the_restored_matrix(bits, block, monkeypatch):
    monkeypatch.setattr("llamalet.quantize.BLOCK", block)
    weight, x = torch.randn(75, 96), torch.randn(96)
    layer = QuantizedLinear(weight.shape, bits, has_kernel=True).fill(weight)
    layer.prepare_loop()
    close(layer.loop(x)[:75], x @ layer.restored(torch.float32))


@needs_compiler
@pytest.mark.parametrize("bits", ["int8", "int4"])
def test_a_quantized_model_decodes_the_same_compiled(bits, tokenizer, tmp_path, monkeypatch):
    checkpoint.save_model(tmp_path, random_model(hidden_size=96), tokenizer)
    seen = []
    monkeypatch.setattr("llamalet.generate.sample", lambda row, *_: seen.append(row.float()) or 99)
    for flag in (False, True):
        llm = llamalet.load(tmp_path, device="cpu", quantize=bits, compile=flag)
        llm.generate("Once", max_new_tokens=3)
    eager, compiled = torch.stack(seen).chunk(2)
    assert (compiled - eager).norm() < 0.1 * eager.norm()  # both round to bf16, at other points


@pytest.mark.parametrize("long, passes", [(90, 3), (150, 2), (900, 2)])
def test_short_examples_share_a_pass_though_a_long_one_lies_between(long, passes):
    lengths = [40, long, 70, 35]
    groups = group_packed([[[i] * n] for i, n in enumerate(lengths)], budget=100)
    assert sorted(sum(groups, [])) == [0, 1, 2, 3] and [1] in groups and len(groups) == passes


def test_packed_rows_of_any_length_compile_only_twice():
    graphs, model = [], random_model()
    speed_up(model)

    def record(graph, _):
        graphs.append(graph)
        return graph

    for block in model.layers:
        block.compile(backend=record, fullgraph=True)
    for seed, n in enumerate([9, 14, 20, 30]):
        batch = collate([example(*row) for row in chats(seed, n)], CPU, packed=True)
        close(together(model, batch), together(random_model(), batch))
    assert len(graphs) == 2


@needs_compiler
def test_inductor_trains_and_decodes_as_eager_code_does(project, capsys):
    from torch._inductor import metrics as inductor

    torch._dynamo.reset()
    flags = [*RUN, "--pretrain.steps", 3, "--pretrain.val_fraction", 0]
    prompt = ["--prompt", "Once", "--temperature", 0, "--max_new_tokens", 12, "--json"]
    for compiled in ("false", "true"):
        inductor.reset()
        script("pretrain", *flags, "--compile", compiled, "--out", compiled)
        script("generate", "--model", "out/run/base", *prompt, "--compile", compiled)
        assert (inductor.generated_kernel_count > 0) == (compiled == "true")
    eager, compiled = (metrics(f"{out}/base")[-1] for out in ("false", "true"))
    for key in ("loss", "grad_norm"):
        assert compiled[key] == pytest.approx(eager[key], rel=1e-3)
    first, second = printed(capsys)
    assert first["ids"] == second["ids"]
