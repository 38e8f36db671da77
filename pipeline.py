"""From a command to finished folders: decide which stages must run, and take each from its start to its save."""

import os
import re
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from datetime import timedelta
from pathlib import Path

import filelock
import torch
import torch.distributed as dist

import checkpoint
import config as settings
import examples
import files
import hardware
import lora
import report
import runs
from cli import RANK, WORLD, UserError, note, require
from config import Config, Stage, Tuning
from model import Transformer
from trainer import Start, Task, Trainer, count_steps

Prepare = Callable[[Config, Start | None], Task]  # from the settings and the model to start from


def run(stages: dict[str, Prepare], description: str | None) -> None:
    """The last of `stages` is the script's own."""
    own = list(stages)[-1]
    name, in_file, given = settings.parse(sys.argv[1:], description)
    asked = settings.resolve(in_file, given)
    out = Path(asked.out or f"out/{Path(name).stem or 'run'}").expanduser()
    remembered = runs.remembered_flags(out, in_file, forget=own if asked.overwrite else None)
    for stage in stages:  # a new length replaces a remembered one, however it was given
        if given.keys() & (lengths := {f"{stage}.steps", f"{stage}.epochs"}):
            remembered = {key: value for key, value in remembered.items() if key not in lengths}
    flags = remembered | given
    config = settings.resolve(in_file, flags, {"out": str(out)})
    require(getattr(config, own).data, f"there is nothing to train on: give --{own}.data")
    todo = [stage for stage in stages if getattr(config, stage).data]
    require(config.init or "pretrain" in todo, "there is no model to start from: give --init or --pretrain.data")
    if recalled := [f"--{key} {value}" for key, value in remembered.items() if key not in given]:
        note(f"remembered from {out}: {' '.join(recalled)}")
    device = hardware.pick_device(config.device, int(os.environ.get("LOCAL_RANK", 0)))

    if config.dry_run:
        return preview(config, {stage: stages[stage] for stage in todo})

    with exclusive(out, device):
        with leader_first():
            for stage in todo[1:]:  # a broken row should not wait until an earlier stage has trained
                if not runs.is_finished(out / runs.FOLDERS[stage]):
                    section = getattr(config, stage)
                    for sources in (section.data, section.val_data):
                        sum(1 for _ in examples.read(section, sources, "pair" if stage == "dpo" else "chat"))
        start = config.init
        for stage in todo:
            with leader_first():
                folder = runs.StageFolder(config, stage, start)
                retrain = config.overwrite and stage == own and (folder.finished or bool(folder.changes()))
                if not retrain:
                    folder.refuse_changes(name, flags)
                resume, done = folder.resumable and not retrain, folder.finished and not retrain
                task = None if done else prepare(config, stage, stages[stage], open_start(config, start))
            if task:
                with enough_memory(stage):
                    trainer = Trainer(build(config, task, stage, start), task, config, getattr(config, stage), device)
                    if RANK == 0:
                        runs.remember_flags(out, in_file, flags)
                    if RANK == 0 and not resume:
                        folder.restart()
                    note(f"{stage}: from {start or 'random weights'}, on {device} in {str(trainer.dtype)[6:]}")
                    trainer.train(folder.path, resume)
                if RANK == 0:
                    save(trainer, folder)
                del trainer, task
            else:
                note(f"{stage}: {folder.path} is already finished" + "; --overwrite true retrains it" * (stage == own))
            start = str(folder.path)


def open_start(config: Config, name: str | None) -> Start | None:
    if name is None:
        return None
    folder, unsaved = checkpoint.find(name), ("attention", "residual_dropout", "capacity_factor")
    changes = {key: value for key, value in config.model.items() if name == config.init or key in unsaved}
    prompts = (folder / runs.PROMPTS).read_text().split() if (folder / runs.PROMPTS).exists() else []
    return Start(checkpoint.read_config(folder, changes), checkpoint.load_tokenizer(folder), set(prompts))


def prepare(config: Config, name: str, stage_task: Prepare, start: Start | None) -> Task:
    """Fill in the defaults that depend on the starting model, and read the stage's data."""
    stage = getattr(config, name)
    context = min(2048, start.model.max_position_embeddings) if start else config.model.get("max_position_embeddings")
    stage.max_len = stage.max_len or context or 256
    stage.optimizer = stage.optimizer or ("adamw" if start else "muon")
    if stage.lr is None:
        stage.lr = (4e-3 if not start else 3e-4 if rank(stage) else 3e-5) / (10 if name == "dpo" else 1)
    task = stage_task(config, start)
    if stage.max_len > task.model.max_position_embeddings:
        note(f"{name}: the context grows from {task.model.max_position_embeddings} to {stage.max_len} tokens")
        task.model.max_position_embeddings = stage.max_len
    return task


def rank(stage: Stage) -> int:
    return stage.lora.r if isinstance(stage, Tuning) else 0


def build(config: Config, task: Task, name: str, start: str | None) -> Transformer:
    torch.manual_seed(config.seed)
    model = checkpoint.load_model(checkpoint.find(start), task.model) if start else Transformer(task.model).initialise()
    add_lora(model, task, getattr(config, name))
    return model


def add_lora(model: Transformer, task: Task, stage: Stage) -> None:
    if isinstance(stage, Tuning) and stage.lora.r:
        tokenizer = task.tokenizer
        markup = {*tokenizer.prompt([{"role": "user", "content": "?"}]), tokenizer.turn_end} & tokenizer.special
        lora.wrap(model, **asdict(stage.lora), new_tokens=[] if tokenizer.knows_chat else sorted(markup))


def save(trainer: Trainer, folder: runs.StageFolder) -> None:
    model, task, stage = trainer.model, trainer.task, trainer.stage
    if isinstance(stage, Tuning) and stage.lora.r:  # merged into the start's exact weights, as anyone loading it would
        checkpoint.save_adapter(
            folder.path / "adapter", model, task.tokenizer, str(folder.start), stage.lora.r, stage.lora.alpha
        )
        del trainer.model, trainer.optimizer, model
        model = checkpoint.load_model(folder.path / "adapter", task.model)
    checkpoint.save_model(folder.path, model.cpu(), task.tokenizer, chat=isinstance(stage, Tuning))
    if task.prompts:
        files.write(folder.path / runs.PROMPTS, "\n".join(sorted(task.prompts)))
    report.plot(folder.path)
    folder.finish(finished=time.time(), sample=task.sample, resolved=asdict(stage))
    note(f"{folder.stage}: saved {folder.path}")


def preview(config: Config, stages: dict[str, Prepare]) -> None:
    """What each stage would train on, with no weights loaded and nothing left on disk."""
    start, out = open_start(config, config.init), Path(config.out)
    with tempfile.TemporaryDirectory() as config.out:
        for name, stage_task in stages.items():
            if name != list(stages)[-1] and runs.is_finished(out / runs.FOLDERS[name]):
                start = open_start(config, str(out / runs.FOLDERS[name]))
                continue
            task, stage = prepare(config, name, stage_task, start), getattr(config, name)
            start, model = Start(task.model, task.tokenizer, task.prompts), Transformer(task.model)
            total = sum(weight.numel() for weight in model.parameters())
            add_lora(model, task, stage)
            trained = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
            print(
                f"{name}: {count_steps(stage, len(task.train))} steps of {stage.batch_size}, {total:,} parameters, {trained:,} trained"
            )
            print(task.train.describe(task.tokenizer))


@contextmanager
def exclusive(out: Path, device: torch.device) -> Iterator[None]:
    """One command at a time writes to a run's folder. Under torchrun, its ranks meet here."""
    with ExitStack() as stack:
        if RANK == 0:
            try:
                stack.enter_context(filelock.FileLock(out / ".lock", timeout=0))
            except filelock.Timeout:
                raise UserError(f"another run is writing to {out}: wait for it, or choose another --out") from None
        if WORLD > 1:
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=timedelta(hours=6))
            stack.callback(dist.destroy_process_group)
        yield


@contextmanager
def leader_first() -> Iterator[None]:
    """Rank 0 makes the files that the others then find."""
    if RANK > 0:
        dist.barrier()
    yield
    if WORLD > 1:
        for _ in range(1 + (RANK == 0)):
            dist.barrier()


@contextmanager
def enough_memory(stage: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if isinstance(error, RuntimeError) and not re.search(
            "out of memory|allocate memory|not enough memory", str(error)
        ):
            raise
        lower = f"lower {stage}.micro_tokens or {stage}.max_len, or set {stage}.activation_checkpointing"
        raise UserError(
            f"out of memory: {lower}; if the weights alone do not fit, use LoRA or a smaller model"
        ) from None
