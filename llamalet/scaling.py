"""The rule that sizes a new model. docs/sizing.md has its fit, and the published laws behind it.

It has one dial, the width that suits a budget of floating-point operations. Everything else
follows from that width, and from how often the run will repeat its corpus.
"""

import math
from typing import NamedTuple

from llamalet.config import Settings, new_model
from llamalet.model import ModelConfig

MOST_EPOCHS = 30  # more passes over a corpus gain nothing
FIXED_TOKENS = 259  # the bytes and the special tokens
LEAST_MERGES = 256  # these pay even on the smallest corpus


class Corpus(NamedTuple):
    num_bytes: int  # of the text to train on
    num_characters: int  # common ones that take several bytes, and so need a merge of their own


class Plan(NamedTuple):
    settings: Settings  # those that the user gave are among them
    model: ModelConfig
    steps: int
    epochs: float


def ideal_width(flops: float, epochs: float = 1) -> float:
    """Parameters grow as width³, and by Chinchilla's law as the square root of the operations.

    A repeated token is worth less than a new one, so then a wider model is the better buy.
    """
    return (flops / 4.5) ** (1 / 6) * max(epochs, 1) ** 0.06


def batch_tokens(width: float, epochs: float) -> float:
    return width**2 / 6 / max(epochs, 1) ** 0.2


def learning_rate(width: float, epochs: float) -> float:
    return 1.8 / width / max(epochs, 1) ** 0.2


def dropout(epochs: float) -> float:
    """None for up to three passes, and 0.05 more for each doubling."""
    return 0.05 * max(0.0, math.log2(epochs / 3))


def forgetting(epochs: float, occurrences: float) -> float:
    """lr · weight_decay · steps: how often in a run decay would shrink a weight by a factor e.

    It takes more if the text is repeated, and if a token has few `occurrences` in it on average.
    """
    return max(1.5, 24 * epochs**0.75 / math.sqrt(max(occurrences, 25)))


def vocabulary(width: float, epochs: float, corpus: Corpus) -> float:
    """A larger one costs time in the head, and its rare tokens get learned by heart."""
    merges = LEAST_MERGES + corpus.num_characters + corpus.num_bytes / (400 * max(epochs, 1) ** 0.3)
    return min(FIXED_TOKENS + merges, 80 * width, 32768)


def bytes_per_token(vocab_size: int) -> float:
    """Roughly, for prose in English or Chinese."""
    return min(0.45 * math.log2(vocab_size / 16), 4.5)


def sampled_softmax(vocab_size: int, step_tokens: float) -> int:
    """It is a little worse for each step, so it must save most of the head's work."""
    different_targets = 0.4 * step_tokens
    return 20 if different_targets < vocab_size / 4 else 0


def flops_per_token(c: ModelConfig) -> float:
    """For each weight that a token meets, 2 going forward and 4 going backward."""
    attention = 2 * (c.num_attention_heads + c.num_key_value_heads) * c.head_dim
    inner = (
        c.num_experts_per_tok * c.moe_intermediate_size if c.num_experts else c.intermediate_size
    )
    return 6 * c.hidden_size * (c.num_hidden_layers * (attention + 3 * inner) + c.vocab_size)


def nearest(value: float, multiple: int) -> int:
    return multiple * max(1, round(value / multiple))


def shape(ideal: float, given: Settings) -> Settings:
    """A layer for each 72 of width. Given one of the two, the other keeps the size."""
    head_dim = given.get("model.head_dim") or (32 if ideal < 256 else 64)
    kv_heads = given.get("model.num_key_value_heads") or 1
    heads = given.get("model.num_attention_heads")
    multiple = 8 * heads if heads else head_dim * kv_heads
    width, depth = given.get("model.hidden_size"), given.get("model.num_hidden_layers")
    ideal_depth = max(2, round(ideal / 72))
    if width:
        depth = depth or min(nearest(ideal_depth * (ideal / width) ** 2, 1), 2 * ideal_depth)
    else:
        depth = depth or ideal_depth
        width = nearest(ideal * math.sqrt(ideal_depth / depth), multiple)
    if not heads:  # heads of an even size, as near to head_dim as the width allows
        fitting = [n for n in range(kv_heads, width + 1, kv_heads) if width % (2 * n) == 0]
        heads = min(fitting, key=lambda n: abs(math.log(width / n / head_dim)), default=kv_heads)
    sizes = {"hidden_size": width, "num_hidden_layers": depth, "num_attention_heads": heads}
    sizes["intermediate_size"] = 2 * width
    return {f"model.{name}": size for name, size in sizes.items()}


def model_of(settings: Settings) -> ModelConfig:
    own = {key.removeprefix("model."): v for key, v in settings.items() if key.startswith("model.")}
    vocab_size = own.get("vocab_size") or settings["tokenizer.vocab_size"]
    return new_model(own | {"vocab_size": vocab_size})


def choose(flops: float, most_epochs: float, corpus: Corpus, given: Settings) -> Plan:
    """The best use of at most that many operations and passes, around the settings `given`."""
    usable, epochs = min(flops, 1e24), most_epochs
    for _ in range(40):  # a small corpus uses fewer, so the model shrinks, and uses fewer still
        ideal = max(ideal_width(usable, epochs), 32)
        settings = shape(ideal, given)
        settings["tokenizer.vocab_size"] = 64 * math.ceil(vocabulary(ideal, epochs, corpus) / 64)
        settings |= given
        model = model_of(settings)
        corpus_tokens = corpus.num_bytes / bytes_per_token(settings["tokenizer.vocab_size"])
        usable = min(flops, most_epochs * corpus_tokens * flops_per_token(model))
        tokens = usable / flops_per_token(model)
        epochs = tokens / corpus_tokens

    context = min(2 ** round(math.log2(1.25 * ideal)), 2048)
    if any(key.endswith(".data") and key != "pretrain.data" for key in given):
        context = max(context, 256)  # a later stage's chats must fit
    context = given.get("pretrain.max_len") or given.get("model.max_position_embeddings") or context
    batch_size = given.get("pretrain.batch_size") or nearest(
        batch_tokens(ideal, epochs) / context, 1
    )
    steps = nearest(tokens / (batch_size * context), 1)

    lr = learning_rate(model.hidden_size, epochs)
    uses_adamw = given.get("pretrain.optimizer") == "adamw"
    if uses_adamw:  # it is less stable than Muon
        lr /= 4
    decay_per_step = min(forgetting(epochs, corpus_tokens / model.vocab_size) / steps, 0.05)
    chosen = {
        "model.qk_norm": True,
        "model.residual_dropout": round(dropout(epochs), 2),
        "pretrain.max_len": context,
        "pretrain.batch_size": batch_size,
        "pretrain.lr": float(f"{lr:.2g}"),
        "pretrain.embedding_lr_scale": 1.0 if model.tie_word_embeddings else 10.0,
        "pretrain.weight_decay": float(
            f"{decay_per_step / max(lr, given.get('pretrain.lr', 0)):.2g}"
        ),
        "pretrain.sampled_softmax": sampled_softmax(model.vocab_size, batch_size * context),
        "pretrain.decay": 0.7,
        "pretrain.beta1": 0.9 if uses_adamw else 0.6,  # beside Muon it has the head and embedding
        "pretrain.val_size": min(max(steps * batch_size // 100, 32), 1000),  # 2% of the time
    }
    settings = chosen | settings
    return Plan(settings, model_of(settings), steps, epochs)
