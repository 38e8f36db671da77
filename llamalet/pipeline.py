"""From a command to finished folders: decide which stages must run, and call each one's script."""

import importlib
import re
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch

from llamalet import (
    architecture,
    changes,
    checkpoint,
    cli,
    finishing,
    format1,
    hardware,
    ranks,
    sizing,
)
from llamalet.cli import RANK, UserError, note, require
from llamalet.command import Command, from_argv
from llamalet.config import STAGES, Config, script_of
from llamalet.data import examples
from llamalet.hub import base_of, find, weight_files
from llamalet.job import Job, Start
from llamalet.run import DryRunDone, Run
from llamalet.runs import RESUME, StageFolder, stage_path
from llamalet.tensor_files import open_tensors
from llamalet.tokenizer_files import load_tokenizer

Train = Callable[[Run], None]
ROWS: dict[str, examples.Kind] = {"dpo": "pair", "grpo": "prompt"}  # other stages read chats


def main(stage: str, train: Train, description: str | None) -> None:
    cli.run(lambda: run_stages(from_argv(sys.argv[1:], description), stage, train))


def train_of(stage: str) -> Train:
    return importlib.import_module(f"llamalet.{script_of(stage)}").train


def run_stages(command: Command, own: str, train: Train) -> Path:
    """Run the script's own stage. Earlier ones go first, if they have data and are not finished."""
    config = command.config()
    require(own != "pretrain" or "quantize" not in command.flags, "--quantize is for LoRA stages")
    hardware.keep_memory()
    device = hardware.pick_device(config.device, ranks.LOCAL_RANK, bool(config.compile))
    if "grpo" in stages_up_to(own, config):
        command.load_reward()
    if config.dry_run:
        preview(command, own, train, device)
        return stage_path(config.out, own)

    with ranks.joined(Path(config.out), device):
        with ranks.leader_first():
            for stage in STAGES:
                StageFolder(stage_path(config.out, stage)).settle()
            stages = stages_up_to(own, config)
            waiting = [s for s in stages if not StageFolder(stage_path(config.out, s)).finished]
            for stage in waiting[1:]:  # a broken row should not wait for an earlier stage to train
                examples.check(getattr(config, stage), ROWS.get(stage, "chat"))
        start = config.init
        for stage in stages:
            with ranks.leader_first():
                job = plan(command, stage, start, stage == own)
            if job:
                job = sized(command, job, device)
                run_job(job, train if stage == own else train_of(stage), device)
            start = str(stage_path(config.out, stage))
    return stage_path(config.out, own)


def stages_up_to(own: str, config: Config) -> list[str]:
    named = config.init and Path(config.init).resolve().is_relative_to(Path(config.out).resolve())
    stages = []
    for stage in STAGES[: STAGES.index(own)]:
        folder = StageFolder(stage_path(config.out, stage))
        if getattr(config, stage).data or (
            (folder.finished or folder.resumable or folder.damage) and not named
        ):
            stages.append(stage)
    return [*stages, own]


def plan(command: Command, stage: str, start: str | None, own: bool) -> Job | None:
    """What there is to do for a stage; None if it is finished."""
    config = command.config()
    folder = StageFolder(stage_path(config.out, stage))
    format1.upgrade_record(folder, stage, command, start)
    overwrite = own and config.overwrite
    if folder.finished and not overwrite:
        require_whole(folder, command, stage)
        if not own:
            check_earlier(folder, command, stage, start)
            return None

    # The folder itself is written only while it holds nothing that could be lost.
    occupied = folder.finished or folder.resumable or folder.foreign
    successor = folder.successor()
    wanted = None if overwrite else folder.record.get("finished", "nothing")  # what it continues
    if successor.resumable and successor.record.get("continues") == wanted:
        with suppress(UserError):
            return resumed(command, stage, start, successor, strict=overwrite)
    if overwrite and folder.resumable:
        with suppress(UserError):
            return resumed(command, stage, start, folder, strict=True)
    if overwrite or not occupied:
        return new_job(command, config, stage, start, successor if occupied else folder)
    advice = "choose another --out, or add --overwrite true"
    problem = folder.damage or f"{folder.path} holds files that llamalet did not write"
    require(not folder.foreign, f"{problem}: {advice}")

    job = resumed(command, stage, start, folder, strict=False)
    if not folder.finished:
        return job
    if changes.of_length(folder.record, job.record, stage):
        job.record["continues"] = folder.record["finished"]
        return job._replace(folder=successor, continues=folder)
    note(f"{stage}: {folder.path} is already finished")
    for name, edits in job.record["edits"].items():
        if edits != folder.record["edits"].get(name, {}):
            note(f"{name}.py has been edited since: --overwrite true trains it again")
    return None


def new_job(
    command: Command, config: Config, stage: str, start: str | None, to: StageFolder
) -> Job:
    require(getattr(config, stage).data, f"there is nothing to train on: give --{stage}.data")
    advice = "give --init or --pretrain.data"
    require(start or stage == "pretrain", f"there is no model to start from: {advice}")
    source = find(start) if start else None
    while source:
        inside = source.resolve().is_relative_to(stage_path(config.out, stage).resolve())
        require(not inside, f"{start} needs the folder to be written: choose another --out")
        source = base_of(source)

    record = changes.make_record(command, config, stage, start)
    try:
        record["contents"] |= changes.data_digests(config, stage)
    except UserError:
        if not to.finished:  # a finished stage can do without its data
            raise
    return Job(config, stage, start, record, to, reward=command.reward)


def sized(command: Command, job: Job, device: torch.device) -> Job:
    """For a new model, with the settings that the user left open chosen. A resumed one has them."""
    is_fresh = job.stage == "pretrain" and not (job.start or job.resumes or job.continues)
    if not is_fresh or not sizing.applies(job.config):
        return job
    started = time.monotonic()
    chosen, steps = sizing.size(job.config, command.in_file | command.flags, device)
    config = command.config(plan=chosen)
    config.out = job.config.out
    record = changes.make_record(command, config, job.stage, None)
    record |= {"contents": job.record.get("contents"), "plan": chosen}
    return job._replace(config=config, record=record, planned_steps=steps, started=started)


def resumed(
    command: Command, stage: str, start: str | None, folder: StageFolder, strict: bool
) -> Job:
    """The job that goes on from this folder's work. Unless `strict`, its length may differ."""
    then = folder.record
    advice = (
        f"It was trained by `{changes.original(then, command, stage)}`. Repeat that, choose another"
    )
    advice += " --out, or add --overwrite true to train it again"
    inherited = format1.inherited(then, command)
    config = command.config(inherited, then.get("plan"))
    start = start or config.init
    require(getattr(config, stage).data, f"this command gives no {stage}.data. {advice}")
    job = new_job(command, config, stage, start, folder)
    if inherited:
        job.record["inherited"] = inherited
    if "plan" in then:
        job.record["plan"] = then["plan"]

    found = changes.of_own_stage(then, job.record, stage, start)
    if found or strict or not changes.length_is_meant(then, command, stage):
        found += changes.of_length(then, job.record, stage)
    require(not found, f"{folder.path} does not match this command: {'; '.join(found)}. {advice}")
    if folder.resumable:
        try:
            open_tensors(folder.path / RESUME)
        except UserError as error:
            raise UserError(f"{error}. Add --overwrite true to train it again") from None
    return job._replace(resumes=folder.resumable)


def require_whole(folder: StageFolder, command: Command, stage: str) -> None:
    try:
        for path in weight_files(find(str(folder.path))):
            open_tensors(path)
        checkpoint.read_config(folder.path)
        load_tokenizer(folder.path)
    except UserError as error:
        retrain = changes.original(folder.record, command, stage)
        raise UserError(f"{error}. Train it again with: {retrain} --overwrite true") from None


def check_earlier(folder: StageFolder, command: Command, stage: str, start: str | None) -> None:
    if found := changes.of_earlier_stage(folder.record, command, stage, start):
        advice = "Undo that, choose another --out, or retrain it with: "
        advice += changes.retraining(folder.record, command, stage)
        raise UserError(f"{folder.path} does not match this command: {'; '.join(found)}. {advice}")
    now = architecture.fingerprint(checkpoint.read_config(folder.path))
    if architecture.same(folder.record["fingerprint"], now):
        note(f"{stage}: {folder.path} is already finished")
    else:
        retrain = changes.retraining(folder.record, command, stage)
        note(f"{stage}: {folder.path} is from before model.py changed. To redo it: {retrain}")


def run_job(job: Job, train: Train, device: torch.device) -> None:
    run = Run(job, Start.of(job.config, job.start), device)
    try:
        train(run)
    except (RuntimeError, MemoryError) as error:
        if not re.search(
            "MemoryError|out of memory|allocate memory|not enough memory", repr(error)
        ):
            raise
        advice = f"lower {job.stage}.micro_tokens or {job.stage}.max_len, or set {job.stage}."
        advice += "activation_checkpointing; if the weights alone do not fit, use a smaller model"
        raise UserError(f"out of memory: {advice}") from None
    if RANK == 0:
        finishing.finish(run)


def preview(command: Command, own: str, train: Train, device: torch.device) -> None:
    """What each stage would train on, with no weights loaded and nothing left on disk."""
    config = command.config()
    stages = stages_up_to(own, config)
    paths = {stage: stage_path(config.out, stage) for stage in stages}
    start = Start.of(config, config.init)
    with tempfile.TemporaryDirectory() as config.out:
        for stage in stages:
            if stage != own and StageFolder(paths[stage]).finished:
                start = Start.of(config, str(paths[stage]))
                continue
            require(
                getattr(config, stage).data, f"there is nothing to train on: give --{stage}.data"
            )
            require(start or stage == "pretrain", "there is no model to start from: give --init")
            job = Job(config, stage, None, {}, StageFolder(Path(config.out)), reward=command.reward)
            run = Run(job if start else sized(command, job, device), start, device)
            with suppress(DryRunDone):
                (train if stage == own else train_of(stage))(run)
            start = Start(run.model_config, run.tokenizer, run.dataset.prompts)
