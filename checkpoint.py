"""Hugging Face model folders and PEFT adapter folders, in and out. There is no other format."""

import json
import math
import re
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

import files
import lora
from chat import ChatTokenizer
from cli import UserError, note, require
from model import ModelConfig, Transformer

FAMILIES = {"llama": "Llama", "qwen2": "Qwen2", "qwen3": "Qwen3", "qwen3_moe": "Qwen3Moe"}
# What transformers assumes when config.json is silent, where we would assume otherwise.
DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "qwen2": {"num_key_value_heads": 32, "qkv_bias": True},
    "qwen3": {"num_key_value_heads": 32, "qk_norm": True, "head_dim": 128},
    "qwen3_moe": {"num_key_value_heads": 4, "qk_norm": True, "num_experts": 128, "num_experts_per_tok": 8}
    | {"moe_intermediate_size": 768, "norm_topk_prob": False, "router_aux_loss_coef": 0.001},
}
OURS = ("qk_norm", "qkv_bias", "attention", "residual_dropout", "capacity_factor", "rope_")  # not HF's keys
EXPERT_KEYS = ("num_experts", "moe_", "mlp_only", "norm_topk", "router_")
UNSUPPORTED = ["attention_bias", "mlp_bias", "use_sliding_window", "quantization_config", "rope_interleaved"]
UNSUPPORTED_IN_ADAPTERS = ["use_dora", "rank_pattern", "alpha_pattern", "layer_replication", "alora_invocation_tokens"]
ADJUSTABLE = ("attention", "rope_", "max_position", "residual_dropout", "capacity_factor", "router_")
TURNS = {"yarn": ("beta_slow", "beta_fast"), "llama3": ("low_freq_factor", "high_freq_factor")}
TOKENIZER_FILES = ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "generation_config.json"]
MODEL_FILES = ["config.json", "model.safetensors", *TOKENIZER_FILES]
ADAPTER_FILES = ["adapter_config.json", "adapter_model.safetensors", *TOKENIZER_FILES]


def read_json(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_text("utf-8-sig")) if path.exists() else {}
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}") from None


def weight_files(folder: Path) -> list[Path]:
    shards = read_json(folder / "model.safetensors.index.json").get("weight_map", {}).values()
    single = folder / (
        "adapter_model.safetensors" if (folder / "adapter_config.json").exists() else "model.safetensors"
    )
    return [single] if single.exists() or not shards else [folder / Path(name).name for name in sorted(set(shards))]


def find(name: str) -> Path:
    """The folder of a model or adapter. Only OWNER/NAME that cannot be a local path is sought on the Hub."""
    folder = Path(name).expanduser()
    if not folder.exists() and re.fullmatch(r"(?!out/)\w[\w.-]*/\w[\w.-]*", name) and not folder.parent.exists():
        import huggingface_hub.constants

        cached = Path(huggingface_hub.constants.HF_HUB_CACHE, "models--" + name.replace("/", "--"))
        folder = cached / "snapshots" / "".join(ref.read_text() for ref in cached.glob("refs/main"))
        if not all(
            path.exists()
            for path in [*weight_files(folder), folder / "tokenizer.json", folder / "tokenizer_config.json"]
        ):
            try:
                wanted = [*MODEL_FILES, *ADAPTER_FILES, "model*.safetensors*"]
                folder = Path(huggingface_hub.snapshot_download(name, allow_patterns=wanted))
            except Exception as error:  # the Hub's client raises many kinds
                raise UserError(f"{name} is not a folder, and the Hub did not supply it: {str(error)[:200]}") from None
    described = (folder / "config.json").exists() or (folder / "adapter_config.json").exists()
    require(described, f"there is no model in {name}: give a folder with a config.json, or a Hub id")
    for path in weight_files(folder):
        require(path.exists(), f"{name} has no {path.name}: only safetensors weights are read")
    return folder


def base_of(folder: Path) -> Path | None:
    """The model under an adapter."""
    if not (settings := read_json(folder / "adapter_config.json")):
        return None
    name = settings.get("base_model_name_or_path")
    require(name, f"{folder}/adapter_config.json must name its base_model_name_or_path")
    moved = folder.resolve().parent.parent / Path(str(name)).name  # a run's folder was moved as a whole
    base = find(
        str(moved if Path(str(name)).is_absolute() and not Path(str(name)).exists() and moved.exists() else name)
    )
    require(base.resolve() != folder.resolve(), f"{folder} names itself as its base")
    return base


def read_config(folder: Path, changes: dict[str, Any] | None = None) -> ModelConfig:
    """`changes` may stretch the context or alter training, but not the shape."""
    if base := base_of(folder):
        return read_config(base, changes)
    where, hf = folder / "config.json", read_json(folder / "config.json")
    family = hf.get("model_type", "")
    require(family in FAMILIES, f"{where}: model_type {family!r} is not supported, only {', '.join(FAMILIES)}")
    rope = {
        key: value
        for key, value in (hf.get("rope_scaling") or hf.get("rope_parameters") or {}).items()
        if value is not None
    }
    kind = rope.pop("rope_type", rope.pop("type", "default"))
    require(kind in ("default", "linear", *TURNS), f"{where}: rope_type {kind!r} is not supported")
    known = ("rope_theta", "factor", "original_max_position_embeddings", *TURNS.get(kind, ()))
    refused = [key for key in UNSUPPORTED if hf.get(key)]
    refused += [
        key
        for key in rope
        if key not in known and (rope[key], key) not in [(True, "truncate"), (1, "partial_rotary_factor")]
    ]
    refused += [
        key for key, usual in [("hidden_act", "silu"), ("partial_rotary_factor", 1)] if hf.get(key, usual) != usual
    ]
    refused += ["layer_types"] * bool(set(hf.get("layer_types") or []) - {"full_attention"})
    require(not refused, f"{where}: this value of {', '.join(refused)} is not supported")

    names = [f.name for f in fields(ModelConfig) if f.name == "attention_dropout" or not f.name.startswith(OURS)]
    hf["num_experts"] = hf.get("num_experts", hf.get("num_local_experts"))
    s = {"rms_norm_eps": 1e-6, "max_position_embeddings": 32768} | DEFAULTS[family]
    s |= {name: hf[name] for name in names if hf.get(name) is not None}
    every = hf.get("decoder_sparse_step", 1)
    s["mlp_only_layers"] = [
        i for i in range(s.get("num_hidden_layers", 0)) if i in s.get("mlp_only_layers", []) or (i + 1) % every
    ]
    s["rope_theta"] = rope.get("rope_theta", hf.get("rope_theta", 10000.0))
    if kind != "default":
        original = hf.get("original_max_position_embeddings") or rope.get(
            "original_max_position_embeddings", s["max_position_embeddings"]
        )
        factor = rope.get("factor", s["max_position_embeddings"] / original)
        s |= {"rope_scaling": kind, "rope_factor": factor, "rope_original_context": original}
        s["rope_turns"] = tuple(map(rope.get, TURNS[kind], (1, 32))) if kind in TURNS else None
    config, changes = ModelConfig(**s), changes or {}
    for key, value in changes.items():
        same = key.startswith(ADJUSTABLE) or value == getattr(config, key)
        require(same, f"model.{key} is {value}, but {folder} has {getattr(config, key)}: remove the setting")
    if changes.keys() & {"rope_scaling", "rope_factor"}:
        require(kind == "default", f"{folder} already has {kind} RoPE scaling")
        require(changes.keys() >= {"rope_scaling", "rope_factor"}, "give rope_scaling and rope_factor together")
        changes = {"max_position_embeddings": round(config.max_position_embeddings * changes["rope_factor"])} | changes
    return replace(config, **changes)


def config_json(c: ModelConfig) -> dict[str, Any]:
    """In the style of transformers 4, which version 5 also reads."""
    family = "qwen3_moe" if c.num_experts else "qwen3" if c.qk_norm else "qwen2" if c.qkv_bias else "llama"
    hf = {k: v for k, v in asdict(c).items() if not k.startswith(OURS if c.num_experts else OURS + EXPERT_KEYS)}
    hf |= {"model_type": family, "architectures": [FAMILIES[family] + "ForCausalLM"], "hidden_act": "silu"}
    hf |= {
        "torch_dtype": "float32",
        "attention_dropout": c.attention_dropout,
        "rope_theta": float(c.rope_theta),
        "rope_scaling": None,
    }
    if c.rope_scaling == "ntk":  # nothing more than a larger theta
        hf["rope_theta"] *= c.rope_factor ** (c.head_dim / (c.head_dim - 2))
    elif c.rope_scaling != "none":
        hf["rope_scaling"] = {"rope_type": c.rope_scaling, "factor": float(c.rope_factor)}
    if c.rope_scaling in TURNS:
        turns = c.rope_turns or (1, 32 if c.rope_scaling == "yarn" else 4)
        hf["rope_scaling"] |= zip(TURNS[c.rope_scaling], map(float, turns), strict=True)
        hf["rope_scaling"]["original_max_position_embeddings"] = c.rope_original_context
    return hf


def load_tokenizer(folder: Path) -> ChatTokenizer:
    if not (folder / "tokenizer.json").exists():
        base = base_of(folder)
        require(base, f"{folder} has no tokenizer.json")
        return load_tokenizer(base or folder)
    settings = read_json(folder / "tokenizer_config.json")
    if (template := folder / "chat_template.jinja").exists():
        settings["chat_template"] = template.read_text("utf-8-sig")
    listed = [
        read_json(source / name).get("eos_token_id")
        for source in (folder, base_of(folder))
        if source
        for name in ("config.json", "generation_config.json")
    ]
    stop_ids = [i for ids in listed for i in (ids if isinstance(ids, list) else [ids]) if i is not None]
    return ChatTokenizer((folder / "tokenizer.json").read_text("utf-8-sig"), settings, stop_ids)


def read_tensors(paths: list[Path], dtype: torch.dtype) -> dict[str, Tensor]:
    """With our names: no `model.` in front, and each layer's experts stacked. One tensor is converted at a time."""
    tensors: dict[str, Tensor] = {}
    for path in paths:
        try:
            with safetensors.safe_open(path, "pt", backend="pread") as file:
                for name in file.keys():  # noqa: SIM118
                    if not name.endswith("rotary_emb.inv_freq"):  # old files store this constant
                        tensors[re.sub(r"^(base_model\.)?(model\.)*|base_layer\.", "", name)] = file.get_tensor(
                            name
                        ).to(dtype)
        except safetensors.SafetensorError as error:
            raise UserError(f"{path} is damaged: {error}") from None
    for name in [name for name in tensors if ".experts.0." in name]:
        experts = []
        while (expert := name.replace(".experts.0.", f".experts.{len(experts)}.")) in tensors:
            experts.append(tensors.pop(expert))
        tensors[name.replace(".experts.0.", ".experts.")] = torch.stack(experts)
    for layer in [name.removesuffix("gate_up_proj") for name in tensors if name.endswith("experts.gate_up_proj")]:
        tensors[layer + "gate_proj.weight"], tensors[layer + "up_proj.weight"] = tensors.pop(
            layer + "gate_up_proj"
        ).chunk(2, 1)
        tensors[layer + "down_proj.weight"] = tensors.pop(layer + "down_proj")
    return tensors


def write_tensors(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str] | None = None) -> None:
    with files.replacing(path) as partial:
        try:
            safetensors.torch.save_file(
                {k: v.contiguous() for k, v in tensors.items()}, partial, {"format": "pt"} | (metadata or {})
            )
        except safetensors.SafetensorError as error:
            raise OSError(f"cannot write {path}: {error}") from None


def with_hf_names(tensors: dict[str, Tensor], prefix: str = "") -> dict[str, Tensor]:
    named = {}
    for name, tensor in tensors.items():
        name = prefix + (name if name.startswith("lm_head") else "model." + name)
        if ".experts." in name:
            named |= {name.replace(".experts.", f".experts.{i}."): expert for i, expert in enumerate(tensor)}
        else:
            named[name] = tensor
    return named


def identity(folder: Path) -> str:
    """Changes whenever the weights do. The Hub's folders are named after their commit."""
    return folder.name if folder.parent.name == "snapshots" else files.digest(weight_files(folder))


def read_weights(folder: Path, dtype: torch.dtype) -> dict[str, Tensor]:
    if not (base := base_of(folder)):
        return read_tensors(weight_files(folder), dtype)
    s, (path,) = read_json(folder / "adapter_config.json"), weight_files(folder)
    refused = ["peft_type"] * (s.get("peft_type") != "LORA") + [key for key in UNSUPPORTED_IN_ADAPTERS if s.get(key)]
    refused += ["init_lora_weights"] * (
        s.get("init_lora_weights", True) not in (True, False, "gaussian", "eva", "orthogonal")
    )
    require(not refused, f"{folder}/adapter_config.json: this value of {', '.join(refused)} is not supported")
    adapter, weights = read_tensors([path], torch.float32), read_weights(base, dtype)
    trained_on = (safetensors.safe_open(path, "pt").metadata() or {}).get("base")
    require(
        not trained_on or trained_on == identity(base),
        f"{base} has changed since the adapter {folder} was trained on it",
    )
    if "lm_head.weight" not in weights:  # PEFT repeats a tied embedding's rows, or unties the head to train it
        adapter.pop("lm_head" + lora.ROWS, None)
        if any(name.startswith(("lm_head", "embed_tokens.weight")) for name in adapter):
            weights["lm_head.weight"] = weights["embed_tokens.weight"]
    rows = s.get("trainable_token_indices") or {}
    scale = s["lora_alpha"] / (math.sqrt(s["r"]) if s.get("use_rslora") else s["r"])
    lora.merge(weights, adapter, scale, rows if isinstance(rows, dict) else {"embed_tokens": rows})
    require(not adapter, f"{path} has tensors that fit no layer of {base}: {', '.join(list(adapter)[:3])}")
    return weights


def load_model(folder: Path, config: ModelConfig, dtype: torch.dtype = torch.float32) -> Transformer:
    weights = read_weights(folder, dtype)
    if config.tie_word_embeddings and {"embed_tokens.weight", "lm_head.weight"} & weights.keys():
        embedding = weights.setdefault("embed_tokens.weight", weights.get("lm_head.weight", torch.empty(0)))
        head = weights.setdefault("lm_head.weight", embedding)
        if head is not embedding and not torch.equal(head, embedding):
            note(f"{folder} has a head that differs from its embedding, so they are not tied")
            config = replace(config, tie_word_embeddings=False)
    with torch.device("meta"):
        model = Transformer(config)
    wanted = model.state_dict()
    wrong = [f"{name} is missing" for name in wanted if name not in weights]
    wrong += [f"{name} is not expected" for name in weights if name not in wanted]
    wrong += [
        f"{name} has the wrong shape"
        for name in wanted
        if name in weights and weights[name].shape != wanted[name].shape
    ]
    require(not wrong, f"{folder} does not match its config.json: {'; '.join(wrong[:3])}")
    model.load_state_dict(weights, assign=True)
    if config.tie_word_embeddings:
        model.lm_head.weight = model.embed_tokens.weight
    return model


def save_tokenizer(folder: Path, tokenizer: ChatTokenizer, chat: bool) -> dict[str, Any]:
    """A model that has learned to `chat` ends on its turn's end token. Returns the ids for config.json."""
    stop_ids = sorted(tokenizer.stop_ids, key=lambda i: i != (tokenizer.turn_end if chat else tokenizer.eos))
    stop_ids = stop_ids if chat or tokenizer.knows_chat else [tokenizer.eos]
    settings = (
        {"pad_token": tokenizer.decode([tokenizer.eos])}
        | tokenizer.names
        | {"eos_token": tokenizer.decode(stop_ids[:1])}
    )
    ids = {f"{name}_token_id": tokenizer.bpe.token_to_id(settings.get(f"{name}_token", "")) for name in ("bos", "pad")}
    ids["eos_token_id"] = stop_ids if len(stop_ids) > 1 else stop_ids[0]
    settings |= {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False}
    files.write(folder / "tokenizer_config.json", settings | {"model_input_names": ["input_ids", "attention_mask"]})
    files.write(folder / "tokenizer.json", tokenizer.json)
    files.write(folder / "generation_config.json", ids)
    if chat or tokenizer.has_template:
        files.write(folder / "chat_template.jinja", tokenizer.template)
    return ids


def save_model(folder: Path, model: Transformer, tokenizer: ChatTokenizer, chat: bool) -> None:
    write_tensors(folder / "model.safetensors", with_hf_names({k: v.detach() for k, v in model.named_parameters()}))
    files.write(folder / "config.json", config_json(model.config) | save_tokenizer(folder, tokenizer, chat))


def save_adapter(folder: Path, model: Transformer, tokenizer: ChatTokenizer, base: str, r: int, alpha: float) -> None:
    tensors = lora.adapter(model)
    settings = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": r, "lora_alpha": alpha}
    settings["base_model_name_or_path"] = str(Path(base).resolve()) if Path(base).exists() else base
    settings["target_modules"] = sorted({name.split(".")[-3] for name in tensors if ".lora_" in name})
    if rows := [layer.ids.tolist() for layer in model.modules() if isinstance(layer, lora.TunedRows)]:
        settings["trainable_token_indices"] = dict(zip(["embed_tokens", "lm_head"], rows, strict=False))
    write_tensors(
        folder / "adapter_model.safetensors",
        with_hf_names(tensors, "base_model.model."),
        {"base": identity(find(base))},
    )
    save_tokenizer(folder, tokenizer, chat=True)
    files.write(folder / "adapter_config.json", settings)
