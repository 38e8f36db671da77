"""Hugging Face model folders and PEFT adapter folders, in and out. There is no other format."""

import math
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

import files
import hf_config
import lora
from chat import ChatTokenizer
from cli import UserError, note, require
from files import read_json
from hardware import narrow
from model import ModelConfig, Transformer

TOKENIZER_FILES = ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "generation_config.json"]
MODEL_FILES = ["config.json", "model.safetensors", *TOKENIZER_FILES]
ADAPTER_FILES = ["adapter_config.json", "adapter_model.safetensors", *TOKENIZER_FILES]
NOT_PLAIN_LORA = ["use_dora", "rank_pattern", "alpha_pattern", "layer_replication", "alora_invocation_tokens"]
EMBEDDING, HEAD = "embed_tokens.weight", "lm_head.weight"


def weight_files(folder: Path) -> list[Path]:
    if (folder / "adapter_config.json").exists():
        return [folder / "adapter_model.safetensors"]
    shards = read_json(folder / "model.safetensors.index.json").get("weight_map", {}).values()
    single = folder / "model.safetensors"
    return [single] if single.exists() or not shards else [folder / Path(name).name for name in sorted(set(shards))]


def download(name: str) -> Path:
    """A model that is already in the Hub's cache is used without going online."""
    import huggingface_hub.constants

    cache = Path(huggingface_hub.constants.HF_HUB_CACHE, "models--" + name.replace("/", "--"))
    for folder in (cache / "snapshots" / ref.read_text() for ref in cache.glob("refs/main")):
        if all(path.exists() for path in [*weight_files(folder), *(folder / file for file in TOKENIZER_FILES[:2])]):
            return folder
    try:
        wanted = [*MODEL_FILES, *ADAPTER_FILES, "model*.safetensors*"]
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=wanted))
    except Exception as error:  # the Hub's client raises many kinds
        raise UserError(f"{name} is not a folder, and the Hub did not supply it: {str(error)[:200]}") from None


def find(name: str) -> Path:
    """The folder of a model or adapter. Only an OWNER/NAME that cannot be a local path is sought on the Hub."""
    folder = Path(name).expanduser()
    if re.fullmatch(r"(?!out/)\w[\w.-]*/\w[\w.-]*", name, re.ASCII) and not folder.parent.exists():
        folder = download(name)
    described = (folder / "config.json").exists() or (folder / "adapter_config.json").exists()
    require(described, f"there is no model in {name}: give a folder with a config.json, or a Hub id")
    for path in weight_files(folder):
        require(path.exists(), f"{name} has no {path.name}: only safetensors weights are read")
    return folder


def base_of(folder: Path) -> Path | None:
    """The model under an adapter."""
    if not (settings := read_json(folder / "adapter_config.json")):
        return None
    name = settings.get("base_model_name_or_path") or ""
    require(name, f"{folder}/adapter_config.json must name its base_model_name_or_path")
    sibling = folder.resolve().parent.parent / Path(name).name  # in case a run's folder was moved as a whole
    base = find(str(sibling) if Path(name).is_absolute() and not Path(name).exists() and sibling.exists() else name)
    require(base.resolve() != folder.resolve(), f"{folder} names itself as its base")
    return base


def identity(folder: Path) -> str:
    """Changes whenever the weights do. The Hub's folders are named after their commit."""
    return folder.name if folder.parent.name == "snapshots" else files.digest(weight_files(folder))


def read_config(folder: Path, changes: dict[str, Any] | None = None) -> ModelConfig:
    if base := base_of(folder):
        return read_config(base, changes)
    path = folder / "config.json"
    return hf_config.adjusted(hf_config.from_json(read_json(path), str(path)), changes or {}, str(folder))


def load_tokenizer(folder: Path) -> ChatTokenizer:
    base = base_of(folder)
    if base and not (folder / "tokenizer.json").exists():
        return load_tokenizer(base)
    settings, stop_ids = read_json(folder / "tokenizer_config.json"), list[int]()
    if (template := folder / "chat_template.jinja").exists():
        settings["chat_template"] = template.read_text("utf-8-sig")
    for source in filter(None, [folder, base]):
        for name in ("config.json", "generation_config.json"):
            listed = read_json(source / name).get("eos_token_id")
            stop_ids += [listed] if isinstance(listed, int) else listed or []
    return ChatTokenizer((folder / "tokenizer.json").read_text("utf-8-sig"), settings, stop_ids)


def read_tensors(paths: list[Path], dtype: torch.dtype) -> dict[str, Tensor]:
    """With our names: no `model.` in front, and each layer's experts stacked. Only matrices take `dtype`."""
    tensors: dict[str, Tensor] = {}
    for path in paths:
        try:
            with safetensors.safe_open(path, "pt", backend="pread") as file:
                for name in file.offset_keys():
                    ours = re.sub(r"^(base_model\.)?(model\.)*|base_layer\.", "", name)
                    if not name.endswith("rotary_emb.inv_freq"):  # old files store this constant
                        tensor = file.get_tensor(name)
                        tensors[ours] = narrow(tensor, dtype if tensor.dim() > 1 else torch.float32)
        except safetensors.SafetensorError as error:
            raise UserError(f"{path} is damaged: {error}") from None
    for name in [name for name in tensors if ".experts.0." in name]:
        experts: list[Tensor] = []
        while (expert := name.replace(".experts.0.", f".experts.{len(experts)}.")) in tensors:
            experts.append(tensors.pop(expert))
        tensors[name.replace(".experts.0.", ".experts.")] = torch.stack(experts)
    for layer in [name.removesuffix("gate_up_proj") for name in tensors if name.endswith("experts.gate_up_proj")]:
        parts = [*tensors.pop(layer + "gate_up_proj").chunk(2, 1), tensors.pop(layer + "down_proj")]
        tensors |= {f"{layer}{name}_proj.weight": t for name, t in zip(["gate", "up", "down"], parts, strict=True)}
    return tensors


def read_weights(folder: Path, dtype: torch.dtype) -> dict[str, Tensor]:
    """A model's tensors; for an adapter, its base's with the adapter merged in."""
    if not (base := base_of(folder)):
        return read_tensors(weight_files(folder), dtype)
    s, (path,) = read_json(folder / "adapter_config.json"), weight_files(folder)
    refused = [key for key in NOT_PLAIN_LORA if s.get(key)]
    allowed: dict[str, list] = {"peft_type": ["LORA"], "init_lora_weights": [None, True, False, "gaussian", "eva"]}
    refused += [key for key, values in allowed.items() if s.get(key) not in values]
    require(not refused, f"{folder}/adapter_config.json: this value of {', '.join(refused)} is not supported")
    adapter, weights = read_tensors([path], torch.float32), read_weights(base, dtype)
    known = (safetensors.safe_open(path, "pt").metadata() or {}).get("base")
    require(not known or known == identity(base), f"{base} has changed since the adapter {folder} was trained on it")
    if HEAD not in weights:  # PEFT repeats a tied embedding's rows, or unties the head to train it
        adapter.pop("lm_head" + lora.ROWS, None)
        if any(name.startswith(("lm_head", EMBEDDING)) for name in adapter):
            weights[HEAD] = weights[EMBEDDING].clone()
    rows = s.get("trainable_token_indices") or {}
    scale = s["lora_alpha"] / (math.sqrt(s["r"]) if s.get("use_rslora") else s["r"])
    lora.merge(weights, adapter, scale, rows if isinstance(rows, dict) else {"embed_tokens": rows})
    require(not adapter, f"{path} has tensors that fit no layer of {base}: {', '.join(list(adapter)[:3])}")
    return weights


def load_model(folder: Path, config: ModelConfig, dtype: torch.dtype = torch.float32) -> Transformer:
    weights = read_weights(folder, dtype)
    if config.tie_word_embeddings and (pair := [weights[name] for name in (EMBEDDING, HEAD) if name in weights]):
        weights[EMBEDDING], weights[HEAD] = pair[0], pair[-1]
        if len(pair) == 2 and not torch.equal(*pair):
            note(f"{folder} has a head that differs from its embedding, so they are not tied")
            config = replace(config, tie_word_embeddings=False)
    with torch.device("meta"):
        model = Transformer(config)
    wanted = model.state_dict()
    wrong = [f"{name} is missing" for name in wanted if name not in weights]
    wrong += [f"{name} is not expected" for name in weights if name not in wanted]
    wrong += [f"{name} has the wrong shape" for name, t in weights.items() if wanted.get(name, t).shape != t.shape]
    require(not wrong, f"{folder} does not match its config.json: {'; '.join(wrong[:3])}")
    model.load_state_dict(weights, assign=True)
    if config.tie_word_embeddings:
        model.lm_head.weight = model.embed_tokens.weight
    return model


def write_tensors(path: Path, tensors: dict[str, Tensor], **metadata: str) -> None:
    tensors = {name: tensor.detach().contiguous() for name, tensor in tensors.items()}
    with files.replacing(path) as partial:
        try:
            safetensors.torch.save_file(tensors, partial, {"format": "pt"} | metadata)
        except safetensors.SafetensorError as error:
            raise OSError(f"cannot write {path}: {error}") from None


def with_hf_names(tensors: dict[str, Tensor], prefix: str = "") -> dict[str, Tensor]:
    named: dict[str, Tensor] = {}
    for name, tensor in tensors.items():
        name = prefix + (name if name.startswith("lm_head") else "model." + name)
        if ".experts." in name:
            named |= {name.replace(".experts.", f".experts.{i}."): expert for i, expert in enumerate(tensor)}
        else:
            named[name] = tensor
    return named


def save_tokenizer(folder: Path, tokenizer: ChatTokenizer, chat: bool) -> dict[str, Any]:
    """A model that can `chat` ends on its turn's end token first. Returns the token ids for config.json."""
    stop_ids = tokenizer.stop_ids if chat or tokenizer.knows_chat else [tokenizer.eos]
    settings: dict[str, Any] = {"pad_token": tokenizer.decode([tokenizer.eos]), **tokenizer.names}
    settings |= {"eos_token": tokenizer.decode(stop_ids[:1]), "model_input_names": ["input_ids", "attention_mask"]}
    settings |= {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False}
    ids: dict = {f"{key}_id": tokenizer.bpe.token_to_id(settings.get(key, "")) for key in ("bos_token", "pad_token")}
    ids["eos_token_id"] = stop_ids if len(stop_ids) > 1 else stop_ids[0]
    files.write(folder / "tokenizer_config.json", settings)
    files.write(folder / "tokenizer.json", tokenizer.json)
    files.write(folder / "generation_config.json", ids)
    if chat or tokenizer.has_template:
        files.write(folder / "chat_template.jinja", tokenizer.template)
    return ids


def save_model(folder: Path, model: Transformer, tokenizer: ChatTokenizer, chat: bool = True) -> None:
    write_tensors(folder / "model.safetensors", with_hf_names(dict(model.named_parameters())))
    files.write(folder / "config.json", hf_config.to_json(model.config) | save_tokenizer(folder, tokenizer, chat))


def save_adapter(folder: Path, model: Transformer, tokenizer: ChatTokenizer, base: str, r: int, alpha: float) -> None:
    tensors, local = with_hf_names(lora.adapter(model), "base_model.model."), Path(base).expanduser()
    settings = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": r, "lora_alpha": alpha}
    settings["base_model_name_or_path"] = str(local.resolve()) if local.exists() else base
    settings["target_modules"] = sorted({name.split(".")[-3] for name in tensors if ".lora_" in name})
    if rows := [layer.ids.tolist() for layer in model.modules() if isinstance(layer, lora.TunedRows)]:
        settings["trainable_token_indices"] = dict(zip(["embed_tokens", "lm_head"], rows, strict=False))
    write_tensors(folder / "adapter_model.safetensors", tensors, base=identity(find(base)))
    save_tokenizer(folder, tokenizer, chat=True)
    files.write(folder / "adapter_config.json", settings)
