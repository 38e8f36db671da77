"""Hugging Face model folders and PEFT adapter folders, in and out. There is no other format."""

import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from llamalet import SCRIPTS, architecture, files, hf_config, lora, stock
from llamalet.chat import ChatTokenizer
from llamalet.cli import note, require
from llamalet.files import read_json
from llamalet.hardware import narrow, total_memory, trim_memory
from llamalet.hub import base_of, find, identity, weight_files
from llamalet.model import ModelConfig, Transformer
from llamalet.quantize import Bits, Quantizer
from llamalet.tensor_files import (
    Stream,
    open_tensors,
    read_tensors,
    stream_tensors,
    write_stream,
    write_tensors,
)
from llamalet.tokenizer_files import save_tokenizer

EMBEDDING, HEAD = "embed_tokens.weight", "lm_head.weight"
OUR_ROWS, PEFT_ROWS = ".parametrizations.weight.0.rows", ".token_adapter.trainable_tokens_delta"
NOT_PLAIN_LORA = "use_dora rank_pattern alpha_pattern layer_replication alora_invocation_tokens"
PLAIN_INITS = [None, True, False, "gaussian", "eva"]  # other initialisations change the base
EDITED_COPY = "edited_model.py"  # for the reader; it is never run


def settings_of(folder: Path) -> dict[str, Any]:
    return read_json(folder / "adapter_config.json") or read_json(folder / "config.json")


def require_stock(folder: Path) -> None:
    reason = "was trained under an edited model.py, and llama.cpp would run it as a stock model"
    require(not settings_of(folder).get("fingerprint"), f"{folder} {reason}")
    if base := base_of(folder):
        require_stock(base)


def read_config(folder: Path, changes: dict[str, Any] | None = None) -> ModelConfig:
    if base := base_of(folder):  # an adapter keeps the settings that its stage changed
        return read_config(base, settings_of(folder).get("added_settings", {}) | (changes or {}))
    path = folder / "config.json"
    config = hf_config.from_json(read_json(path), str(path))
    known = {key: value for key, value in (changes or {}).items() if hasattr(config, key)}
    return hf_config.adjusted(config, known, str(folder))


def stream_weights(folder: Path, dtype: torch.dtype) -> Stream:
    """A model's tensors; for an adapter, its base's with the adapter merged in."""
    base = base_of(folder)
    if not base:
        yield from stream_tensors(weight_files(folder), dtype)
        return
    settings = settings_of(folder)
    refused = [key for key in NOT_PLAIN_LORA.split() if settings.get(key)]
    if settings.get("peft_type") not in ("LORA", hf_config.EDITED):
        refused.append("peft_type")
    if settings.get("init_lora_weights") not in PLAIN_INITS:
        refused.append("init_lora_weights")
    require(not refused, f"{folder}: this value of {', '.join(refused)} is not supported")
    (path,) = weight_files(folder)
    trained_on = (open_tensors(path).metadata() or {}).get("base")
    unchanged = not trained_on or trained_on == identity(base)
    require(unchanged, f"{base} has changed since the adapter {folder} was trained on it")

    adapter = read_tensors([path], torch.float32)
    weights = {}  # the embedding and the head, which wait until it is known if they are tied
    for name, weight in stream_weights(base, dtype):
        if name in (EMBEDDING, HEAD):
            weights[name] = weight
        else:
            merge_adapter({name: weight}, adapter, settings)
            yield name, weight
    if HEAD in weights and read_config(base).tie_word_embeddings:
        embedding = weights.setdefault(EMBEDDING, weights[HEAD])
        if torch.equal(embedding, weights[HEAD]):  # some files store the one matrix twice
            del weights[HEAD]
    if HEAD not in weights:  # PEFT repeats a tied embedding's rows, or unties the head to train it
        adapter.pop("lm_head" + PEFT_ROWS, None)
        if any(name.startswith(("lm_head", EMBEDDING)) for name in adapter):
            weights[HEAD] = weights[EMBEDDING].clone()
    merge_adapter(weights, adapter, settings)
    require(not adapter, f"{path} has tensors that fit no layer of {base}: {list(adapter)[:3]}")
    yield from weights.items()


def read_weights(folder: Path, dtype: torch.dtype) -> dict[str, Tensor]:
    return dict(stream_weights(folder, dtype))


def merge_adapter(weights: dict[str, Tensor], adapter: dict[str, Tensor], settings: dict) -> None:
    """The adapter is used up as it goes, so it cannot be applied twice."""
    r = settings["r"]
    scale = settings["lora_alpha"] / (math.sqrt(r) if settings.get("use_rslora") else r)
    rows = settings.get("trainable_token_indices") or {}
    rows = rows if isinstance(rows, dict) else {"embed_tokens": rows}
    for name, weight in weights.items():
        layer = name.removesuffix(".weight")
        if name in adapter:  # PEFT may store a layer whole
            advice = "an adapter that adds tokens must be merged by PEFT first (merge_and_unload)"
            require(adapter[name].shape == weight.shape, f"{name} has another size: {advice}")
            weight.copy_(adapter.pop(name))
        if f"{layer}.lora_A.weight" in adapter and f"{layer}.lora_B.weight" in adapter:
            a = adapter.pop(f"{layer}.lora_A.weight")
            b = adapter.pop(f"{layer}.lora_B.weight")
            require((len(b), a.size(1)) == weight.shape, f"the adapter does not fit {name}")
            weight.copy_(narrow(lora.merge(weight, a, b, scale), weight.dtype))
        if layer + PEFT_ROWS in adapter:
            require(max(rows[layer]) < len(weight), f"the adapter has tokens that {layer} lacks")
            weight[rows[layer]] = adapter.pop(layer + PEFT_ROWS).type_as(weight)


class SkipInit(TorchFunctionMode):
    """Leaves out the random initialisation of weights that are about to be replaced."""

    def __torch_function__(self, func: Callable, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__module__", None) == "torch.nn.init":
            return kwargs["tensor"]
        return func(*args, **kwargs or {})


def empty_model(config: ModelConfig) -> Transformer:
    """Shapes without memory."""
    with torch.device("meta"), SkipInit():
        return Transformer(config)


def require_room_for(config: ModelConfig, device: torch.device) -> None:
    """Weights, gradients and two moments take 16 bytes a parameter."""
    count = sum(weight.numel() for weight in empty_model(config).parameters())
    advice = (
        f"{count:,} parameters need {16 * count / 1e9:,.0f} GB of memory: make the model smaller"
    )
    require(16 * count < total_memory(device), advice)


def load_model(
    folder: Path,
    config: ModelConfig | None = None,
    dtype: torch.dtype = torch.float32,
    quantize: Bits | None = None,
    keep_embedding: bool = False,  # unquantized, for LoRA to train some of its rows
) -> Transformer:
    config = config or read_config(folder)
    then = settings_of(folder).get("fingerprint")
    now = architecture.fingerprint(config)
    advice = f"put that edit back. A copy is in {folder / EDITED_COPY}"
    require(now or not then, f"{folder} was trained under an edited model.py: {advice}")
    if not architecture.same(then, now):
        stock.note_once(f"{folder} was trained under another model.py; it runs under today's")

    if quantize:
        quantizer = Quantizer(empty_model(config), quantize)
        weights = {name: quantizer.take(name, w) for name, w in stream_weights(folder, dtype)}
    else:
        weights = read_weights(folder, dtype)
    if config.tie_word_embeddings and (EMBEDDING in weights or HEAD in weights):
        embedding = weights.setdefault(EMBEDDING, weights.get(HEAD, Tensor()))
        head = weights.setdefault(HEAD, embedding)
        if head is not embedding and not torch.equal(embedding, head):
            note(f"{folder} has a head that differs from its embedding, so they are not tied")
            config = replace(config, tie_word_embeddings=False)
        del embedding, head

    # An edit may have added tensors, which need their own initial values.
    model = Transformer(config) if stock.edits("model") else empty_model(config)
    wanted = model.state_dict()
    missing = [name for name in wanted if name not in weights]
    if missing and now and not then:
        note(
            f"{folder} has no {missing[0]}: it and {len(missing) - 1} more keep their first values"
        )
        weights |= {k: wanted[k].to(dtype) for k in missing if wanted[k].is_floating_point()}
        missing = []
    wrong = [f"{name} is missing" for name in missing]
    for name in weights:
        if name not in wanted:
            wrong.append(f"{name} is not expected")
        elif wanted[name].shape != weights[name].shape:
            wrong.append(f"{name} has the wrong shape")
    require(not wrong, f"{folder} does not match its config.json: {'; '.join(wrong[:3])}")
    model.load_state_dict(weights, assign=True, strict=False)
    if config.tie_word_embeddings:
        model.lm_head.weight = model.embed_tokens.weight
    if quantize:
        quantizer.swap(model, keep_embedding)
        weights.clear()
        trim_memory()
    return model.eval()


def hf_name(name: str) -> str:
    return name if name.startswith("lm_head") else f"model.{name}"


def with_hf_names(tensors: dict[str, Tensor], prefix: str = "") -> dict[str, Tensor]:
    return {prefix + hf_name(name): tensor for name, tensor in tensors.items()}


def mark_if_edited(folder: Path, config: ModelConfig, settings: dict, type_key: str) -> None:
    """Give an edited architecture a type that transformers and PEFT refuse."""
    if fingerprint := architecture.fingerprint(config):
        settings |= {"edited_from": settings[type_key], type_key: hf_config.EDITED}
        settings |= {"added_settings": fingerprint["settings"], "fingerprint": fingerprint}
        settings.pop("architectures", None)
        files.write(folder / EDITED_COPY, (SCRIPTS / "model.py").read_text("utf-8"))


def save_model(
    folder: Path, model: Transformer, tokenizer: ChatTokenizer, chat: bool = True
) -> None:
    tensors = model.state_dict()
    if model.config.tie_word_embeddings:
        del tensors[HEAD]
    write_tensors(folder / "model.safetensors", with_hf_names(tensors))
    save_config(folder, model.config, tokenizer, chat)


def save_config(folder: Path, config: ModelConfig, tokenizer: ChatTokenizer, chat: bool) -> None:
    settings = hf_config.to_json(config) | save_tokenizer(folder, tokenizer, chat)
    mark_if_edited(folder, config, settings, "model_type")
    files.write(folder / "config.json", settings)


def save_merged(folder: Path, config: ModelConfig, tokenizer: ChatTokenizer) -> None:
    """Merge the folder's adapter into its base's exact weights, as any loader would.

    They go to the file one at a time, so a model that fits only when quantized can be saved.
    """
    if stock.edits("model"):  # it may have tensors that the base lacks
        return save_model(folder, load_model(folder / "adapter", config), tokenizer)
    shapes = {hf_name(name): w.shape for name, w in empty_model(config).state_dict().items()}
    if config.tie_word_embeddings:
        del shapes[HEAD]
    weights = stream_weights(folder / "adapter", torch.float32)
    renamed = ((hf_name(name), weight) for name, weight in weights)
    write_stream(folder / "model.safetensors", shapes, renamed)
    save_config(folder, config, tokenizer, chat=True)


def save_adapter(folder: Path, model: Transformer, tokenizer: ChatTokenizer, base: str) -> None:
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    tensors: dict[str, Tensor] = {k.replace(OUR_ROWS, PEFT_ROWS): v for k, v in trained.items()}
    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, lora.LoRA)}
    first = next(iter(layers.values()))
    r = first.lora_A.out_features
    local = Path(base).expanduser()
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "r": r,
        "lora_alpha": first.scale * r,
        "base_model_name_or_path": str(local.resolve()) if local.exists() else base,
        "target_modules": sorted({name.split(".")[-1] for name in layers}),
    }
    rows = [m.token_ids.tolist() for m in model.modules() if isinstance(m, lora.TrainableRows)]
    if rows:
        names = ["embed_tokens", "lm_head"]
        settings["trainable_token_indices"] = dict(zip(names, rows, strict=False))
    tensors = with_hf_names(tensors, "base_model.model.")
    write_tensors(folder / "adapter_model.safetensors", tensors, base=identity(find(base)))
    save_tokenizer(folder, tokenizer, chat=True)
    mark_if_edited(folder, model.config, settings, "peft_type")
    files.write(folder / "adapter_config.json", settings)


@torch.no_grad()
def require_mergeable() -> None:
    """Saving goes through lora.merge, so an edit to LoRA.forward needs its twin there."""
    layer = lora.LoRA(nn.Linear(8, 8, bias=False), lora.LoraSettings(r=4)).eval()
    nn.init.normal_(layer.lora_B.weight)
    merged = lora.merge(layer.base.weight, layer.lora_A.weight, layer.lora_B.weight, layer.scale)
    x = torch.randn(8, 8)
    agree = torch.allclose(layer(x), x @ merged.T, atol=1e-3)
    require(agree, "lora.py: merge() does not give what LoRA.forward does, so edit them together")
