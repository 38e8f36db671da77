"""After a stage's last step: choose the weights, merge LoRA, and write the folder's documents."""

import math
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml

from llamalet import api, best, changes, checkpoint, files, hardware, report
from llamalet.cli import note, require
from llamalet.config import LENGTHS, DpoSettings, GrpoSettings, script_of
from llamalet.data.sources import digest
from llamalet.hub import find
from llamalet.resuming import read_metrics
from llamalet.run import Run
from llamalet.runs import BEST, CARD, RECORD, RESULTS, RESUME, SAMPLE, StageFolder, stage_path
from llamalet.scaling import MOST_EPOCHS


def finish(run: Run) -> None:
    job, folder = run.job, run.job.folder
    require(run.progress.step == run.length.steps, "the script left its loop before the last step")
    kept = choose_weights(run)
    merged_config = run.model.config
    del run.model, run.optimizer
    hardware.release_memory()
    if run.settings.uses_lora:
        checkpoint.save_merged(folder.path, merged_config, run.tokenizer)
        hardware.release_memory()

    lines = [line for line in read_metrics(folder.path) if line["step"] == kept]
    scores = {k: v for line in lines for k, v in line.items() if k in report.SHOWN}
    first = run.progress.first_val_loss
    name, sign = measure(run)
    last = scores.get(f"val_{name}")
    if first is not None and last is not None and sign * last >= first:
        change = f"validation {name} went from {sign * first:z.4f} to {last:.4f}"
        note(f"{job.stage}: this stage ended no better than it began: {change}")
    before = files.read_json(find(job.start) / RECORD) if job.start else {}
    stages = before.get("stages") or ([{"stage": "init", "model": job.start}] if job.start else [])
    stages = [*stages, {"stage": job.stage, "steps": run.length.steps, "kept": kept} | scores]
    recipe = yaml.safe_dump(repeating(run), sort_keys=False, allow_unicode=True)
    files.write(folder.path / "config.yaml", recipe)
    report.plot([folder.path], folder.path / "loss.png", job.stage)

    final = StageFolder(stage_path(run.config.out, job.stage))
    if not (folder.path / CARD).exists() or folder.path != final.path:
        files.write(folder.path / CARD, model_card(run, stages, recipe))
        job.record["card"] = digest([folder.path / CARD])
    if run.settings.sample_prompt:
        job.record["sample"] = run.settings.sample_prompt
    files.write(final.private / SAMPLE, run.settings.sample_prompt or run.dataset.sample)
    written = [name for name in [*RESULTS, RESUME, BEST] if (folder.path / name).exists()]
    facts = {"stages": stages, "resolved": asdict(run.settings), "files": written}
    folder.write(job.record | facts | {"finished": time.time()})
    StageFolder(final.path).settle()
    if isinstance(run.settings, DpoSettings):
        show_replies(run, final.path, run.dataset.sample_chats[: run.settings.show_replies])
    early = run.length.seconds_left() > 6 * (run.settings.minutes or math.inf)  # by a tenth
    if early and job.stage == "pretrain" and run.length.steps == run.length.most_steps:
        reason = f"after {MOST_EPOCHS} passes over this text, only more text would help"
        note(f"pretrain: it ended early: {reason}")
    note(f"{job.stage}: saved {final.path}, with the weights of step {kept}")


def measure(run: Run) -> tuple[str, int]:
    """What validation goes by, and the sign that makes a loss of it."""
    return ("reward", -1) if isinstance(run.settings, GrpoSettings) else ("loss", 1)


def choose_weights(run: Run) -> int:
    """The last step's are on disk. Returns the step that is kept."""
    last_step = run.length.steps
    found = best.read(run.job.folder.path)
    if not found or run.last_scores is None:
        return last_step
    step, scores = found
    if not best.clearly_worse(run.last_scores, scores):
        return last_step
    name, sign = measure(run)
    then, now = (sign * best.mean_loss(table) for table in (scores, run.last_scores))
    figures = f"{name} {then:z.4f} against {now:z.4f}"
    note(f"{run.job.stage}: step {step} validated clearly better than the last: {figures}")
    if not best.is_kept(run.settings, run.dataset):
        note(f"{run.job.stage}: the last is kept all the same; `keep: best` would keep that one")
        return last_step
    run.optimizer.load(best.read_weights(run.job.folder.path))
    run.save_model()
    return step


def repeating(run: Run) -> dict[str, Any]:
    """The settings that repeat this stage alone, with every default filled in."""
    config, job = run.config, run.job
    settings = asdict(run.settings)
    if run.settings.minutes:
        settings |= dict.fromkeys(LENGTHS) | {"steps": run.length.steps}
        settings["warmup"] = run.length.schedule.warmup
    recipe: dict[str, Any] = {"seed": config.seed, "dtype": config.dtype}
    recipe |= {"init": job.start} if job.start else {"tokenizer": asdict(config.tokenizer)}
    if run.quantize:
        recipe["quantize"] = run.quantize
    if model := changes.model_changes(config, job.start == config.init):
        recipe["model"] = {k: list(v) if isinstance(v, tuple) else v for k, v in model.items()}
    return recipe | {job.stage: {k: v for k, v in settings.items() if v not in (None, "", {})}}


def model_card(run: Run, stages: list[dict[str, Any]], recipe: str) -> str:
    """It names the data's files, and holds none of their rows."""
    edited = bool(run.job.record["fingerprint"])
    header: dict[str, Any] = {"pipeline_tag": "text-generation", "tags": ["llamalet"]}
    if not edited:
        header["library_name"] = "transformers"
    base = stages[0].get("model")
    if base and not Path(base).expanduser().exists():
        header["base_model"] = base
    name = f"{Path(run.config.out).resolve().name}-{run.job.stage}"
    lines = ["---", yaml.safe_dump(header) + "---", "", f"# {name}", ""]
    lines += [f"Trained with llamalet from {f'`{base}`' if base else 'random weights'}.", ""]
    lines += ["| stage | steps | step kept | validation |", "|---|---|---|---|"]
    for stage in stages[bool(base) :]:
        scores = ", ".join(f"{key} {stage[key]:.4f}" for key in report.SHOWN if key in stage)
        lines.append(
            f"| {stage['stage']} | {stage['steps']} | {stage['kept']} | {scores or 'none'} |"
        )
    lines += ["", "## Use", "", "```python", "import llamalet", ""]
    lines.append('print(llamalet.load("this folder, or its Hub id").generate("Hello"))')
    if run.job.stage != "pretrain":
        lines[-1] = lines[-1].replace(".generate(", ".chat(")
    lines += ["```", ""]
    if edited:
        lines.append(
            f"It needs the edited `model.py` that is copied in `{checkpoint.EDITED_COPY}`."
        )
    else:
        lines.append("It also loads with transformers' `AutoModelForCausalLM.from_pretrained`.")
    command = f"python {script_of(run.job.stage)}.py --config config.yaml --out NEW"
    lines += ["", "## Settings", "", f"`{command}` repeats the last stage.", ""]
    return "\n".join([*lines, "```yaml", recipe + "```", ""])


def show_replies(run: Run, folder: Path, chats: list) -> None:
    """A preference loss can fall while no reply changes, or while all of them get worse."""
    fitting = [
        chat
        for chat in chats
        if len(run.tokenizer.prompt(chat)) < min(512, run.settings.max_len or 0)
    ]
    if not fitting:
        return
    replies = []
    for name in (str(run.job.start), str(folder)):
        llm = api.load(name, device=str(run.device), fast=run.config.fast, quantize=run.quantize)
        prompts = [run.tokenizer.prompt(chat) for chat in fitting]
        replies.append(llm.replies(prompts, temperature=0, max_new_tokens=80))
        del llm
    for chat, before, after in zip(fitting, *replies, strict=True):
        note(f"> {chat[-1]['content'][-200:]}\n  before: {before.text!r}\n  after:  {after.text!r}")
