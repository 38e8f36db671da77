"""What a stage's script starts from: its data as tokens, and its model."""

import copy
from itertools import chain
from pathlib import Path

import torch

from llamalet import checkpoint, format1, new_tokenizer, ranks, stock
from llamalet.batches import Chat, Prompt
from llamalet.chat import ChatTokenizer
from llamalet.cli import note, require
from llamalet.config import new_model
from llamalet.data import corpus, examples, records
from llamalet.data.records import Record
from llamalet.data.settings import Part
from llamalet.data.split import text_key
from llamalet.data.summary import Summary
from llamalet.dataset import Dataset, Windows
from llamalet.fast.layers import speed_up
from llamalet.hardware import pick_dtype
from llamalet.hub import find
from llamalet.model import Transformer
from llamalet.run import Run
from llamalet.tokenizer_files import load_tokenizer


def make_tokenizer(run: Run) -> ChatTokenizer:
    """For a new model. A resumed run keeps the one that its weights were trained with."""
    config = run.config
    earlier = run.job.continues or run.job.folder
    if run.job.resumes or run.job.continues:
        if (earlier.path / "tokenizer.json").exists():
            return load_tokenizer(earlier.path)
        return new_tokenizer.from_json(format1.tokenizer_json(config, earlier.record))
    return new_tokenizer.obtain(run.settings, config.tokenizer, config.fast)


def shape_new_model(run: Run) -> None:
    settings, config = run.settings, run.config
    new_model(config.model)  # a mistake in the shape should not wait for the tokenizer
    run.tokenizer = new_tokenizer.follow_edits(make_tokenizer(run), config.fast)
    shape = {"vocab_size": run.tokenizer.size, "max_position_embeddings": settings.max_len}
    shape = {key: config.model.get(key) or value for key, value in shape.items()}
    run.model_config = new_model(config.model | shape)
    enough = run.model_config.vocab_size >= run.tokenizer.size
    require(enough, f"model.vocab_size is below the tokenizer's {run.tokenizer.size}")


def load_text(run: Run) -> Dataset:
    """Each row is a window of max_len + 1 tokens."""
    settings, config = run.settings, run.config
    cache = Path(config.out, "cache")
    with ranks.leader_first():
        if run.is_new_model:
            shape_new_model(run)
        if run.tokenizer.bpe_override:  # its tokens may differ with every edit
            cache /= text_key(str(stock.edits("tokenizer")))
        streams = corpus.load(settings, run.tokenizer, cache, config.pretrain.text_fraction)

    parts = []
    for stream in streams:
        sizes = f"{len(stream.train):,} tokens to train on, {len(stream.val):,} held out"
        note(f"{stream.name}: {sizes}, vocabulary {run.tokenizer.size:,}")
    longest = max(len(stream.train) for stream in streams)
    require(longest > 1, f"{settings.data} has no text to train on ({sizes})")
    length = min(settings.max_len or 0, longest - 1)
    for stream in streams:
        train = Windows(stream.train, length, ring=True)
        parts.append(Part(stream.name, train, Windows(stream.val, length), stream.repeat))
    opening = [
        token for token in streams[0].train[:8].tolist() if token not in run.tokenizer.special
    ]
    sample = run.tokenizer.decode(opening).strip("\ufffd").rsplit(" ", 1)[0]
    return Dataset(parts, packed=False, sample=sample, prompts=run.trained_prompts)


def load_chats(run: Run) -> Dataset:
    """Each row is a Chat. A template that rewrites earlier turns gives one for each answer."""
    return load_rows(run, "chat")


def load_pairs(run: Run) -> Dataset:
    """Each row is two Chats with the same prompt: the chosen and the rejected."""
    return load_rows(run, "pair")


def load_rows(run: Run, want: examples.Kind) -> Dataset:
    def encode(record: Record, summary: Summary) -> list:
        max_len = run.settings.max_len or 0
        tokens = examples.encode(record, run.tokenizer, max_len, want == "pair", summary.counts)
        chats = [Chat.from_flags(*sequence) for sequence in tokens]
        return [chats] if chats and want == "pair" else chats

    return load_dataset(run, want, encode)


def load_prompts(run: Run) -> Dataset:
    """Each row is a Prompt."""
    max_len = run.settings.max_len or 0

    def encode(record: Record, summary: Summary) -> list[Prompt]:
        if run.job.reward:  # it is given every column
            summary.unused.pop("columns", None)
        if not any(turn["role"] != "system" for turn in record.prompt):
            summary.counts["skipped (no prompt)"] += 1
            return []
        if not run.job.reward and not record.right_answers:
            summary.counts["skipped (no answer to check: give one, or --grpo.reward)"] += 1
            return []
        with records.at(record.where):
            ids = run.tokenizer.prompt(record.prompt, record.tools, record.template_kwargs)
        if len(ids) >= max_len:
            summary.counts[f"skipped (no room for a reply within max_len {max_len})"] += 1
            return []
        return [Prompt(ids, record)]

    return load_dataset(run, "prompt", encode)


def load_dataset(run: Run, want: examples.Kind, encode: examples.Encode) -> Dataset:
    """`encode` gives a list of the dataset's rows for each of the user's."""
    trained = run.trained_prompts
    if "inherited" in run.job.record:  # begun by release 0.1.0, which split the rows another way
        trained = trained | examples.trained_by_old_run(run.settings, want)
    split = examples.load(run.settings, want, encode, trained)
    parts = [Part(p.name, [*chain(*p.train)], [*chain(*p.val)], p.repeat) for p in split.parts]
    return Dataset(parts, True, split.sample, split.sample_chats, split.prompts)


def new_tokens(run: Run) -> list[int]:
    """The chat template's special tokens, if the model has never been trained on a chat."""
    tokenizer = run.tokenizer
    if tokenizer.knows_chat:
        return []
    used = {*tokenizer.prompt([{"role": "user", "content": "?"}]), tokenizer.turn_end}
    return sorted(used & tokenizer.special)


def load_model(run: Run) -> Transformer:
    config, max_len = run.model_config, run.settings.max_len or 0
    if max_len > config.max_position_embeddings:
        note(f"the context grows from {config.max_position_embeddings} to {max_len} tokens")
        config.max_position_embeddings = max_len
    quantize = run.quantize
    advice = (
        f"quantize needs LoRA, since such weights cannot be trained: set {run.job.stage}.lora.r"
    )
    require(run.settings.uses_lora or not quantize, advice)
    torch.manual_seed(run.config.seed)
    if run.config.dry_run:
        return checkpoint.empty_model(config)
    if run.job.start:
        # Trained weights are fp32. Under LoRA the matrices are frozen, and need only 16 bits.
        dtype = pick_dtype(run.config.dtype, run.device, config)
        dtype = dtype if run.settings.uses_lora else torch.float32
        keep_embedding = bool(quantize and new_tokens(run))
        model = checkpoint.load_model(find(run.job.start), config, dtype, quantize, keep_embedding)
        torch.manual_seed(run.config.seed)  # for LoRA, whatever loading has drawn
    else:
        checkpoint.require_room_for(config, run.device)
        model = Transformer(config)
    if run.config.fast and run.device.type == "cpu":  # before LoRA changes the head's class
        speed_up(model, run.config.model.get("attention"))
    return model


def frozen_copy(run: Run, model: Transformer) -> Transformer:
    """The model as it is now. LoRA changes none of its weights, so then the two share them."""
    if run.config.dry_run:
        return model
    model.to(run.device)
    weights = [*model.parameters(), *model.buffers()] if run.settings.uses_lora else []
    shared = {id(weight): weight for weight in weights}
    frozen = copy.deepcopy(model, shared).requires_grad_(False).eval()
    if run.config.fast:
        dtype = pick_dtype(run.config.dtype, run.device, model.config)
        speed_up(frozen, run.config.model.get("attention"), dtype)
    return frozen
