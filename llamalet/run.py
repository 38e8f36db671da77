"""What a script's training loop calls: batches, the optimizer step, validation and checkpoints."""

import math
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from llamalet import batches, best, checkpoint, hardware, ranks, scoring, stock
from llamalet.batches import Batch, Item
from llamalet.cli import RANK, note, require
from llamalet.config import StageSettings, TuningSettings
from llamalet.dataset import Dataset
from llamalet.engine import Engine
from llamalet.fast import compiling
from llamalet.fast.layers import speed_up
from llamalet.fast.loss import training_forward
from llamalet.fast.replay import replay_passes
from llamalet.generate import Sampling
from llamalet.job import Job, Start
from llamalet.length import Length
from llamalet.model import Transformer
from llamalet.optim import Optimizer
from llamalet.report import Report, describe, progress_bar
from llamalet.resuming import begin, read_state, save_state

SAVE_SECONDS = 120
Scorer = Callable[[Any], scoring.Scores]
DIVERGED = "lower lr, and add --overwrite true"


class DryRunDone(Exception):
    """Ends a script's train() once it has shown its data."""


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Lists Ctrl-C and SIGTERM instead of acting on them, so that a step can end and be saved."""
    received: list[int] = []
    usual = {}
    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGINT, signal.SIGTERM):
            usual[number] = signal.signal(number, lambda number, _: received.append(number))
    try:
        yield received
    finally:
        for number, handler in usual.items():
            signal.signal(number, handler)


class Run:
    """One stage in training. A script calls prepare(), and then loops over steps()."""

    def __init__(self, job: Job, start: Start | None, device: torch.device) -> None:
        self.started = job.started or time.monotonic()
        self.job = job
        self.config = job.config
        self.settings: StageSettings = getattr(job.config, job.stage)
        self.device = device
        self.is_new_model = start is None
        self.quantize = job.config.quantize if isinstance(self.settings, TuningSettings) else None
        self.trained_prompts: set[str] = set()
        context = self.config.model.get("max_position_embeddings") or 256
        if start:
            self.model_config, self.tokenizer, self.trained_prompts = start
            context = min(2048, self.model_config.max_position_embeddings)
        self.settings.max_len = self.settings.max_len or context
        if isinstance(self.settings, TuningSettings):
            if self.settings.system:
                self.tokenizer = self.tokenizer.with_system(self.settings.system)
            self.tokenizer.template_kwargs = self.settings.chat_template_kwargs

    def prepare(self, model: Transformer, dataset: Dataset, dropout: bool = True) -> None:
        self.model = model
        self.dataset = dataset
        self.dropout = dropout
        config, settings = self.config, self.settings
        settings.fill_defaults(model.config, self.is_new_model, dataset.epoch_size)
        self.length = Length(settings, dataset.epoch_size, self.started)
        if self.job.planned_steps and settings.minutes:
            self.length.start_from_plan(self.job.planned_steps, dataset.train_size)
        if config.dry_run:
            print(describe(self.job.stage, self.length, model, dataset, self.tokenizer))
            raise DryRunDone

        self.dtype = hardware.pick_dtype(
            config.dtype, self.device, model.config, new=self.is_new_model
        )
        self.packed = dataset.packed and config.fast
        self.packed = self.packed and stock.allows("packing", *stock.SEQUENCE_PARTS)
        usual = partial(hardware.micro_tokens, self.device, model.config)
        self.budget = settings.micro_tokens or usual(self.packed)
        # An example may be longer than that before it is worth running layers twice.
        self.longest = settings.micro_tokens or 2.5 * usual(packed=False)
        if settings.uses_lora and stock.edits("lora"):
            checkpoint.require_mergeable()
        model.to(self.device)
        if config.fast:
            speed_up(model, config.model.get("attention"), self.dtype)
        self.compiled = bool(config.compile)
        if config.compile is None and config.fast and self.job.stage == "pretrain":
            steps = self.length.steps
            self.compiled = compiling.by_default(model, settings, steps, self.budget, self.dtype)
        if self.compiled:
            compiling.compile_blocks(model, causal=not self.packed)
        elif config.fast:
            replay_passes(model)
        self.optimizer = Optimizer(model, settings, self.dtype)
        self.scaler = self.optimizer.scaler
        self.metrics: dict[str, Any] = {}
        self.observed: dict[str, float] = {}  # a step's figures that are not sums over batches
        self.last_scores: scoring.Scores | None = None
        self.val_items = dataset.validation(settings.val_size)

        # The weights stay as they started until steps() begins, for precompute().
        self.saved, self.progress = read_state(self.job, self.optimizer, settings)
        self.precomputed = self.saved.pop("precomputed", None)
        self.length.go_on_from(self.progress, finished=self.job.continues is not None)
        where = f"from {self.job.start or 'random weights'}, on {self.device} in {self.dtype}"
        note(f"{self.job.stage}: {self.length} {where}")
        if self.length.steps < 30 and not settings.steps and self.job.stage != "grpo":
            advice = f"for facts, set {self.job.stage}.epochs, or a source's repeat, to about 20"
            note(f"{self.job.stage}: so few steps teach only a style: {advice}")

    def autocast(self) -> AbstractContextManager[None]:
        """For the forward pass and the loss."""
        return training_forward(self.model, self.dtype, self.config.fast, self.compiled)

    def examples_of(self, step: int) -> list[Any]:
        return [self.dataset.draw(n, self.config.seed) for n in self.length.numbers_of(step)]

    def split(self, items: Sequence[Item]) -> Iterator[Batch]:
        return batches.micro_batches(ranks.share(items), self.budget, self.device, self.packed)

    def score(self, loss: scoring.Loss, items: Sequence[Item]) -> scoring.Scores:
        def autocast_loss(model: Transformer, batch: Batch) -> Tensor | dict[str, Tensor]:
            with self.autocast():
                return loss(model, batch)

        self.model.eval()
        self.model.checkpointed_layers = 0
        byte_lengths = self.tokenizer.byte_lengths
        return scoring.score(self.model, autocast_loss, items, self.split(items), byte_lengths)

    def precompute(self, function: Callable[[Transformer, Batch], Tensor]) -> Tensor:
        """`function` of the untrained model, for each example that the run will meet.

        It is given the very micro-batches to come, so that 16-bit rounding is the same too.
        """
        started = time.monotonic()

        def fill(items: list[Item]) -> Tensor:
            items = list({item.index: item for item in items}.values())
            indices = torch.tensor([item.index for item in items])
            table = self.precomputed
            if table is None or table[indices].isnan().any():
                scores = self.score(lambda model, batch: {"value": function(model, batch)}, items)
                values = scores["value"].float()
                if table is None:
                    table = torch.full((self.dataset.size, *values.shape[1:]), math.nan)
                table[indices] = torch.where(table[indices].isnan(), values, table[indices])
            self.precomputed = table
            return table

        for items in self.val_items.values():
            fill(items)
        for step in progress_bar(self.length.steps_to_precompute(self.progress.step), "reference"):
            if not fill(self.examples_of(step))[: self.dataset.train_size].isnan().any():
                break
        self.progress.report["elapsed"] += time.monotonic() - started
        return fill(self.examples_of(1)).to(self.device)

    def steps(
        self, validate_with: scoring.Loss = scoring.cross_entropy, score_with: Scorer | None = None
    ) -> Iterator[list[Any]]:
        """Yield each step's examples. In between: log, validate, save, and stop on a signal.

        Validation applies a loss to batches, or else hands the examples to `score_with`.
        """
        progress, settings = self.progress, self.settings
        scorer = score_with or partial(self.score, validate_with)
        if self.saved:
            self.optimizer.load(self.saved)
            if progress.scaler:
                self.scaler.load_state_dict(progress.scaler)
            self.saved = {}
            note(f"resuming after step {progress.step}")
        if RANK == 0:
            begin(self.job, self.dataset.prompts)
        ranks.barrier()

        with Report(self.job, progress, self.length) as self.report:
            untrained = self.validate(scorer) if progress.step == 0 else {}
            if untrained and self.last_scores:
                progress.first_val_loss = best.mean_loss(self.last_scores)
            saved_at = time.monotonic()
            with deferred_signals() as signals:
                while progress.step < self.length.steps:
                    progress.step += 1
                    step = progress.step
                    torch.manual_seed(hash((self.config.seed, step, RANK)))  # for dropout
                    self.model.train(self.dropout)
                    self.sums: dict[str, Tensor] = {}
                    self.metrics = {}
                    yield self.examples_of(step)
                    require(self.metrics, "a step of the loop must end in run.optimizer_step()")

                    if step == 1:
                        self.report.log(0, self.metrics | untrained | {"tokens": 0})
                    if self.length.replan(step):
                        self.metrics["planned_steps"] = self.length.steps
                    if self.length.validates_after(step):
                        self.metrics |= self.validate(scorer)
                    self.report.log(step, self.metrics)
                    if self.length.validates_after(step) and settings.sample_tokens and RANK == 0:
                        self.report.say(self.sample())

                    due = time.monotonic() - saved_at > SAVE_SECONDS
                    if settings.save_every:
                        due = step % settings.save_every == 0
                    votes = torch.tensor([max(signals, default=0), due])
                    stop_signal, due = ranks.all_reduce(votes, "MAX").tolist()
                    if stop_signal or due:
                        self.save()
                        saved_at = time.monotonic()
                    if stop_signal:
                        self.report.say(f"saved after step {step}: run the same command to resume")
                        raise SystemExit(128 + stop_signal)
            if self.last_scores is None:  # it was stopped after its last step
                self.validate(scorer)
            self.save()

    def micro_batches(self, examples: Sequence[Item]) -> Iterator[Batch]:
        """This rank's share of a step's examples, in batches that fit in memory."""
        sequences = [sequence for example in examples for sequence in example.sequences]
        self.progress.tokens += sum(len(sequence.input_ids) for sequence in sequences)
        self.has_share = len(examples) > RANK
        for batch in self.split(examples):
            # One long example can outgrow the budget, and its attention does so by the square.
            kept = min(1.0, (self.longest / batch.input_ids.numel()) ** 2)
            if self.settings.activation_checkpointing or self.quantize:
                kept = 0.0
            if self.quantize:  # memory matters more than time
                hardware.trim_memory()
            self.model.checkpointed_layers = int((1 - kept) * len(self.model.layers))
            yield batch
            if self.model.config.num_experts > 0:
                load = scoring.expert_load(self.model, batch)
                self.log(expert_load=load[batch.sequence_ids].sum(dim=0))

    def log(self, **metrics: Tensor) -> None:
        """Each is added up over the step's micro-batches and ranks, and goes to metrics.jsonl."""
        for name, value in metrics.items():
            self.sums[name] = self.sums.get(name, 0) + value.detach().float() * self.has_share

    def optimizer_step(self) -> None:
        step = self.progress.step
        lr = (self.settings.lr or 0.0) * self.length.schedule.factor(step)
        if not self.has_share:  # this rank only went through the motions
            self.model.zero_grad()
        grad_norm = self.optimizer.step(lr)
        ranks.all_reduce_together(list(self.sums.values()))
        if "expert_load" in self.sums:
            self.sums["expert_load"] /= self.sums["expert_load"].sum(dim=-1, keepdim=True)
        if grad_norm is not None:
            self.sums["grad_norm"] = grad_norm
        self.metrics = self.observed | {name: value.tolist() for name, value in self.sums.items()}
        self.metrics |= {"lr": lr, "tokens": self.progress.tokens}
        finite = math.isfinite(self.metrics.get("loss", 0) + self.metrics.get("grad_norm", 0))
        require(finite, f"the loss or gradient of step {step} is not finite: {DIVERGED}")

    def validate(self, scorer: Scorer) -> dict[str, Any]:
        if not self.val_items:
            return {}
        started = time.monotonic()
        # DPO's must round as its reference did. Pretraining's is too short to be compiled.
        stance = "force_eager" if self.job.stage == "pretrain" else "default"
        with torch.compiler.set_stance(stance):
            by_source = {name: scorer(items) for name, items in self.val_items.items()}
        tables = list(by_source.values())
        scores = {key: torch.cat([table[key] for table in tables]) for key in tables[0]}
        metrics = {f"val_{key}": value for key, value in scoring.means(scores).items()}
        if len(by_source) > 1 or len(self.settings.train_sources()) > 1:
            key = "loss" if "loss" in scores else "reward"
            means = {name: scoring.means(table)[key] for name, table in by_source.items()}
            metrics[f"val_source_{key}"] = means
        self.last_scores = scores
        if self.progress.step > 0 and RANK == 0:  # the untrained model never wins
            weights = self.optimizer.weights if best.is_kept(self.settings, self.dataset) else {}
            best.offer(self.job.folder.path, self.progress.step, scores, weights)
        self.length.validation_seconds = time.monotonic() - started
        return metrics

    def sample(self) -> str:
        text = self.settings.sample_prompt or self.dataset.sample
        ids = self.tokenizer.encode(text)
        if isinstance(self.settings, TuningSettings):
            ids = self.tokenizer.prompt([{"role": "user", "content": text}])
        ids = ids[1 - self.model.config.max_position_embeddings :]
        engine = Engine(
            self.model, self.tokenizer, self.config.fast, tile=False, autocast=self.dtype
        )
        sampling = Sampling(max_new_tokens=self.settings.sample_tokens, seed=0)
        with torch.compiler.set_stance("force_eager"):
            return f"{text!r} -> {engine.generate([ids], sampling)[0].text!r}"

    def save(self) -> None:
        """A checkpoint. With the model beside it, the folder works as --model meanwhile."""
        finite = all(weight.isfinite().all() for weight in self.optimizer.weights.values())
        require(finite, f"the weights are no longer finite, so they were not saved: {DIVERGED}")
        if RANK > 0:
            return
        self.progress.report = self.report.position()
        self.length.store_in(self.progress)
        self.save_model()
        save_state(self.job.folder.path, self.optimizer, self.precomputed, self.progress)

    def save_finished_steps(self) -> None:
        """Before an error ends the run, in a step that has no update yet, or in a validation."""
        if self.metrics:
            self.report.log(self.progress.step, self.metrics)
        else:
            self.progress.step = self.report.logged_step
        if self.progress.step > 0:
            self.save()

    def save_model(self) -> None:
        folder = self.job.folder.path
        if self.settings.uses_lora:
            checkpoint.save_adapter(
                folder / "adapter", self.model, self.tokenizer, str(self.job.start)
            )
        else:
            chat = isinstance(self.settings, TuningSettings)
            checkpoint.save_model(folder, self.model, self.tokenizer, chat)
