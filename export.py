"""Write a model as a GGUF file for llama.cpp, with a Modelfile for Ollama beside it."""

import json
import re
from dataclasses import replace
from pathlib import Path

import gguf
from torch import Tensor

import checkpoint
import cli
import files
import runs
from chat import ChatTokenizer
from model import ModelConfig, rope_frequencies
from tokenizer import PATTERN

ARCHITECTURES = {"llama": "LLAMA", "qwen2": "QWEN2", "qwen3": "QWEN3", "qwen3_moe": "QWEN3MOE"}
# llama.cpp does not read a tokenizer's splitting rules: it knows a few by name.
SPLITTERS = {
    (PATTERN,): "qwen2",
    (PATTERN.replace(r"|\p{N}|", r"|\p{N}{1,3}|"), "ignore_merges"): "llama-bpe",
    (PATTERN.replace(r"|\p{N}|", r"|\p{N}{1,3}|"),): "smaug-bpe",
    ("digits", "gpt2"): "smollm",
    ("gpt2",): "gpt-2",
}


def splitter(spec: dict) -> str:
    first = spec["pre_tokenizer"] or {}
    steps, rules = first.get("pretokenizers", [first]), []
    for step in steps:
        if step.get("type") == "ByteLevel" and not step["add_prefix_space"]:
            rules += ["gpt2"] * step.get("use_regex", True)
        else:
            rules.append("digits" if step.get("individual_digits") else step.get("pattern", {}).get("Regex"))
    key = (*rules, *["ignore_merges"] * bool(spec["model"].get("ignore_merges")))
    plain = spec["model"]["type"] == "BPE" and (spec["normalizer"] or {"type": "NFC"})["type"] == "NFC"
    known = plain and steps[-1].get("type") == "ByteLevel" and key in SPLITTERS
    cli.require(
        known, "llama.cpp would split text differently: only GPT-2, SmolLM, Qwen and Llama 3 style tokenizers export"
    )
    return SPLITTERS[key]


def write_shape(writer: gguf.GGUFWriter, c: ModelConfig) -> None:
    writer.add_block_count(c.num_hidden_layers)
    writer.add_context_length(c.max_position_embeddings)
    writer.add_embedding_length(c.hidden_size)
    writer.add_feed_forward_length(c.intermediate_size)
    writer.add_head_count(c.num_attention_heads)
    writer.add_head_count_kv(c.num_key_value_heads)
    writer.add_key_length(c.head_dim)
    writer.add_value_length(c.head_dim)
    writer.add_layer_norm_rms_eps(c.rms_norm_eps)
    writer.add_rope_freq_base(checkpoint.config_json(c)["rope_theta"])
    if c.rope_scaling in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(c.rope_scaling))
        writer.add_rope_scaling_factor(c.rope_factor)
        writer.add_rope_scaling_orig_ctx_len(c.rope_original_context)
    if c.num_experts:
        writer.add_expert_count(c.num_experts)
        writer.add_expert_used_count(c.num_experts_per_tok)
        writer.add_expert_feed_forward_length(c.moe_intermediate_size)


def write_tokenizer(writer: gguf.GGUFWriter, tokenizer: ChatTokenizer, rows: int) -> None:
    spec, kind = json.loads(tokenizer.json), gguf.TokenType
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(splitter(spec))
    added = {token["id"]: kind.CONTROL if token["special"] else kind.USER_DEFINED for token in spec["added_tokens"]}
    writer.add_token_list([tokenizer.bpe.id_to_token(i) if i < tokenizer.size else f"[PAD{i}]" for i in range(rows)])
    writer.add_token_types([added.get(i, kind.NORMAL if i < tokenizer.size else kind.UNUSED) for i in range(rows)])
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in spec["model"]["merges"]]
    cli.require(merges, "llama.cpp cannot load a tokenizer without merges: train with a larger tokenizer.vocab_size")
    writer.add_token_merges(merges)
    bos = tokenizer.encode("")
    writer.add_add_bos_token(bool(bos))
    writer.add_bos_token_id(
        bos[0] if bos else tokenizer.control.get(tokenizer.names.get("bos_token", ""), tokenizer.eos)
    )
    first, *others = sorted(
        tokenizer.stop_ids, key=lambda i: i != (tokenizer.turn_end if tokenizer.has_template else tokenizer.eos)
    )
    for add, token in zip(
        [writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id], [first, *others], strict=False
    ):
        add(token)
    if tokenizer.has_template:
        writer.add_chat_template(tokenizer.template)


def write_weights(writer: gguf.GGUFWriter, weights: dict[str, Tensor], c: ModelConfig, family: str, dtype: str) -> None:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[ARCHITECTURES[family]], c.num_hidden_layers)
    if c.rope_scaling == "llama3":
        writer.add_tensor(
            "rope_freqs.weight", (rope_frequencies(replace(c, rope_scaling="none")) / rope_frequencies(c)).numpy()
        )
    for name in list(weights):
        weight = weights.pop(name)
        if family == "llama" and name.endswith(("q_proj.weight", "k_proj.weight")):  # its RoPE pairs neighbours
            weight = weight.view(-1, 2, c.head_dim // 2, c.hidden_size).transpose(1, 2).reshape(weight.shape)
        exact = weight.dim() == 1 or name.endswith("mlp.gate.weight")  # norms, biases and routers
        kind = gguf.GGMLQuantizationType[
            "F32" if exact else "F16" if dtype == "q8_0" and weight.size(-1) % 32 else dtype.upper()
        ]
        new_name = names.get_name(
            name if name.startswith("lm_head") else f"model.{name}", try_suffixes=(".weight", ".bias")
        )
        writer.add_tensor(str(new_name), gguf.quantize(weight.numpy(), kind), raw_dtype=kind)


def modelfile(gguf_name: str, tokenizer: ChatTokenizer, context: int) -> str:
    """Ollama wants a Go template. It is read off the model's own, by rendering chats with marks for content."""
    lines = [f"FROM ./{gguf_name}", f"PARAMETER num_ctx {min(context, 8192)}"]
    lines += [f'PARAMETER stop "{tokenizer.decode([token])}"' for token in tokenizer.stop_ids]
    if not tokenizer.has_template:
        return "\n".join([*lines, 'TEMPLATE """{{ .Prompt }}"""', ""])
    system, user, answer, again = (
        {"role": role, "content": f"\0{i}"} for i, role in enumerate(["system", "user", "assistant", "user"])
    )
    opening, rest = tokenizer.render([system, user, answer, again], [], True).split("\x001")
    asked, answered, prompt = re.split("\0[23]", rest)
    opening, bare = opening.replace("\x000", "{{ .System }}"), tokenizer.render([user], [], True).split("\x001")[0]
    opening, bare = (text.removeprefix(tokenizer.decode(tokenizer.encode(""))) for text in (opening, bare))
    template = (
        f"{{{{ if .System }}}}{opening}{{{{ else }}}}{bare}{{{{ end }}}}{{{{ range $i, $m := .Messages }}}}"
        f'{{{{ if eq .Role "user" }}}}{{{{ .Content }}}}{{{{ if eq (len (slice $.Messages $i)) 1 }}}}{prompt}{{{{ else }}}}{asked}{{{{ end }}}}'
        f'{{{{ else if eq .Role "assistant" }}}}{{{{ .Content }}}}{answered}{{{{ end }}}}{{{{ end }}}}'
    )
    return "\n".join([*lines, f'TEMPLATE """{template}"""', ""])


def export(name: str, path: Path, dtype: str) -> None:
    folder = checkpoint.find(name)
    c, tokenizer = checkpoint.read_config(folder), checkpoint.load_tokenizer(folder)
    family = checkpoint.config_json(c)["model_type"]
    obstacles = {
        "it needs experts in every layer or in none (mlp_only_layers)": c.num_experts and c.mlp_only_layers,
        "it always renormalises the experts' weights (norm_topk_prob)": c.num_experts and not c.norm_topk_prob,
        "it has llama3 RoPE scaling only for llama models": c.rope_scaling == "llama3" and family != "llama",
        "it has YaRN only with beta_slow 1 and beta_fast 32": c.rope_scaling == "yarn"
        and c.rope_turns not in (None, (1, 32)),
        "it needs Qwen2's heads to fill the width": family == "qwen2"
        and c.head_dim * c.num_attention_heads != c.hidden_size,
    }
    for reason, applies in obstacles.items():
        cli.require(not applies, f"llama.cpp cannot run {name} faithfully: {reason}")
    with files.replacing(path) as partial:
        writer = gguf.GGUFWriter(partial, gguf.MODEL_ARCH_NAMES[gguf.MODEL_ARCH[ARCHITECTURES[family]]])
        writer.add_name(path.stem)
        writer.add_file_type(gguf.LlamaFileType["ALL_F32" if dtype == "f32" else f"MOSTLY_{dtype.upper()}"])
        write_shape(writer, c)
        write_tokenizer(writer, tokenizer, c.vocab_size)
        write_weights(
            writer, {k: v.detach() for k, v in checkpoint.load_model(folder, c).named_parameters()}, c, family, dtype
        )
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
    files.write(path.with_suffix(".Modelfile"), modelfile(path.name, tokenizer, c.max_position_embeddings))
    cli.note(f"wrote {path} and {path.with_suffix('.Modelfile')}")


def main() -> None:
    parser = cli.Parser(__doc__)
    parser.add_argument(
        "--model", help="a model folder, adapter folder or Hub id; by default the newest stage under ./out"
    )
    parser.add_argument("--gguf", required=True, type=Path, help="the file to write")
    parser.add_argument(
        "--dtype", type=str.lower, choices=["f32", "f16", "q8_0"], default="f16", help="of the matrices"
    )
    args = parser.parse_args()
    cli.require(args.gguf.suffix.lower() == ".gguf", f"--gguf {args.gguf} must end in .gguf")
    export(args.model or runs.newest(), args.gguf, args.dtype)


if __name__ == "__main__":
    cli.run(main)
