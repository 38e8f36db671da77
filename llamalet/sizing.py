"""Plan a new model: look at the corpus, time the device, and apply scaling.py's rule."""

import math
import time
from collections import Counter
from typing import NamedTuple

import torch
import torch.nn.functional as F

from llamalet import batches, hardware, new_tokenizer, ranks, sampled_softmax, scaling, stock
from llamalet.checkpoint import require_room_for
from llamalet.cli import WORLD, note, require
from llamalet.config import Config, Settings, StageSettings
from llamalet.data import corpus
from llamalet.fast.layers import speed_up
from llamalet.fast.loss import training_forward
from llamalet.model import Transformer
from llamalet.optim import Optimizer

STEPS_SHARE = 0.85  # of the time; the rest goes on starting, tokenizing, validating and saving
LEAST_BYTES = 10**7  # with no length given, a small corpus is repeated until this much is read


class Sizing(NamedTuple):
    settings: Settings  # what the user left open
    steps: int  # about as many as will fit


def applies(config: Config) -> bool:
    """A recipe that counts its own steps or epochs keeps the plain defaults."""
    return not (config.pretrain.steps or config.pretrain.epochs)


def survey(settings: StageSettings) -> scaling.Corpus:
    num_bytes = 0
    characters: Counter[str] = Counter()
    counted = 0
    for piece in corpus.pieces(settings):
        if not piece.held_out:
            num_bytes += len(piece.text.encode())
            if counted < 10**6 and not piece.text.isascii():
                characters.update(piece.text)
                counted += len(piece.text)
    require(num_bytes, f"{settings.data} has no text to train on")
    common = [c for c, count in characters.items() if count >= 10 and not c.isascii()]
    return scaling.Corpus(num_bytes, len(common))


def step_seconds(plan: scaling.Plan, config: Config, device: torch.device) -> float:
    """Time one micro-batch of random tokens and the optimizer's step, on the slowest rank."""
    require_room_for(plan.model, device)
    model = Transformer(plan.model).to(device)
    dtype = hardware.pick_dtype(config.dtype, device, plan.model, new=True)
    if config.fast:
        speed_up(model, config.model.get("attention"), dtype)
    optimizer = Optimizer(
        model, StageSettings(optimizer=config.pretrain.optimizer or "muon"), dtype
    )
    length = plan.settings["pretrain.max_len"]
    rows = math.ceil(plan.settings["pretrain.batch_size"] / WORLD)
    budget = config.pretrain.micro_tokens or hardware.micro_tokens(device, plan.model, False)
    frequencies = 1 / torch.arange(1.0, plan.model.vocab_size + 1)  # Zipf's law
    frequencies /= frequencies.sum()
    drawn = min(rows, math.ceil(max(budget, 2**15) / length))  # of a huge batch, only a part
    windows = torch.multinomial(frequencies, drawn * length, replacement=True).view(drawn, length)
    examples = [batches.Example(ids, ids, ids >= 0) for ids in windows]
    one_in = plan.settings["pretrain.sampled_softmax"]
    candidates = sampled_softmax.pick(examples, frequencies, one_in, 0) if one_in else None
    examples = examples[: max(budget // length, 1)]

    def timed_step() -> float:
        started = time.perf_counter()
        with training_forward(model, dtype, config.fast):
            batch = batches.collate(examples, device, packed=False)
            if candidates is not None:
                logits, targets = sampled_softmax.logits_and_targets(model, batch, candidates)
            else:
                logits, targets = model(batch.input_ids, keep=batch.target_positions), batch.targets
            loss = F.cross_entropy(logits, targets, reduction="none").mean()
        loss.backward()
        loss.item()  # waits for the device
        halfway = time.perf_counter()
        optimizer.step(0.0)
        loss.item()
        return (halfway - started) * rows / len(examples) + time.perf_counter() - halfway

    quickest = min(timed_step() for _ in range(6))  # the first ones are slow, and so is any hiccup
    return float(ranks.all_reduce(torch.tensor(quickest), "MAX"))


def fit_to_time(
    config: Config, text: scaling.Corpus, given: Settings, device: torch.device
) -> scaling.Plan:
    """A wider model uses the device better, so start small, and time each plan until it holds."""
    seconds = STEPS_SHARE * 60 * (config.pretrain.minutes or 0)
    plan = scaling.choose(min(1e11 * seconds, 1e13), scaling.MOST_EPOCHS, text, given)
    for _ in range(5):
        tokens = plan.settings["pretrain.batch_size"] * plan.settings["pretrain.max_len"]
        speed = tokens * scaling.flops_per_token(plan.model) / step_seconds(plan, config, device)
        timed, plan = plan, scaling.choose(speed * seconds, scaling.MOST_EPOCHS, text, given)
        if plan.model.hidden_size <= timed.model.hidden_size:
            break
    note(f"pretrain: {device} trains at {speed / 1e9:,.0f} GFLOP/s")
    return plan


def size(config: Config, given: Settings, device: torch.device) -> Sizing:
    given = {key: value for key, value in given.items() if value is not None}
    # An edit to either may need the logits of the whole vocabulary.
    if not stock.allows("the sampled softmax", "model.Transformer", "pretrain.token_losses"):
        given.setdefault("pretrain.sampled_softmax", 0)
    with ranks.leader_first():  # it may download or generate files
        text = survey(config.pretrain)
        if config.tokenizer.path:
            tokenizer = new_tokenizer.obtain(config.pretrain, config.tokenizer, config.fast)
            given["tokenizer.vocab_size"] = tokenizer.size
    if config.pretrain.minutes:
        plan = fit_to_time(config, text, given, device)
        # Tokenizing text that the run will never reach would use up its time.
        read_bytes = plan.epochs * text.num_bytes
        more: Settings = {"tokenizer.sample_bytes": min(max(round(read_bytes), 10**6), 20_000_000)}
        more["pretrain.text_fraction"] = min(1.0, float(f"{2 * plan.epochs:.2g}"))
    else:
        epochs = min(math.ceil(LEAST_BYTES / text.num_bytes), scaling.MOST_EPOCHS)
        plan = scaling.choose(math.inf, epochs, text, given)
        more = {"pretrain.epochs": float(epochs)}

    chosen = {key: value for key, value in (plan.settings | more).items() if key not in given}
    about = f"about {plan.steps:,} steps, or {plan.epochs:.2g} passes"
    note(f"pretrain: for {text.num_bytes / 1e6:,.2f} MB of text, the plan is {about}, with")
    for section in ("tokenizer", "model", "pretrain"):
        own = [f"{k.split('.')[1]} {v}" for k, v in chosen.items() if k.startswith(section)]
        if own:
            note(f"  {section}: {', '.join(own)}")
    return Sizing(chosen, plan.steps)
