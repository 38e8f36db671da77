"""A run's folder: what each stage was trained from, whether it has finished, and the flags that it remembers."""

import json
import shlex
from dataclasses import asdict
from pathlib import Path
from typing import Any

import checkpoint
import files
from cli import UserError, note, require
from config import Config, Settings

FORMAT = 1
FOLDERS = {"pretrain": "base", "sft": "sft", "dpo": "dpo"}
SCRIPTS = {"pretrain": "pretrain.py", "sft": "train_sft.py", "dpo": "train_dpo.py"}
RECORD, RESUME, METRICS, PROMPTS = "run.json", "resume.state", "metrics.jsonl", "trained_prompts.txt"
OWN_FILES = [
    METRICS,
    PROMPTS,
    "loss.png",
    *checkpoint.MODEL_FILES,
    *(f"adapter/{name}" for name in checkpoint.ADAPTER_FILES),
]
# These change how a stage is run or watched, not what it learns, so they may change before it resumes.
FREE = ("micro_tokens", "activation_checkpointing", "save_every", "val_every", "sample_tokens")


def newest() -> str:
    records = {path.parent: checkpoint.read_json(path) for path in Path("out").glob(f"**/{RECORD}")}
    finished = {folder: record["finished"] for folder, record in records.items() if record.get("finished")}
    require(finished, "no stage has finished under ./out: train one, or give --model")
    name = str(max(finished, key=finished.__getitem__))
    note(f"model: {name}")
    return name


def is_finished(folder: Path) -> bool:
    return "finished" in checkpoint.read_json(folder / RECORD)


def owner(key: str) -> str:
    """The stage that a setting belongs to."""
    section = key.split(".")[0]
    return "pretrain" if section in ("model", "tokenizer") else section


def remembered_flags(out: Path, in_file: Settings, forget: str | None) -> Settings:
    """Earlier flags, but not those of the stage to `forget`, of one that saved nothing, or that the YAML changed."""
    kept = {stage: is_finished(out / name) or (out / name / RESUME).exists() for stage, name in FOLDERS.items()}
    failed = [stage for stage, name in FOLDERS.items() if (out / name / RECORD).exists() and not kept[stage]]
    stored = checkpoint.read_json(out / "flags.json") if any(kept.values()) else {}
    stored = {key: entry for key, entry in stored.items() if owner(key) not in [forget, *failed]}
    now = json.loads(json.dumps(in_file))
    return {key: entry["flag"] for key, entry in stored.items() if entry["file"] == now.get(key)}


def remember_flags(out: Path, in_file: Settings, flags: Settings) -> None:
    lasting = [key for key in flags if "." in key or key in ("init", "seed")]
    files.write(out / "flags.json", {key: {"flag": flags[key], "file": in_file.get(key)} for key in lasting})


def flatten(tree: dict[str, Any], prefix: str) -> Settings:
    flat: Settings = {}
    for key, value in tree.items():
        flat |= flatten(value, f"{prefix}.{key}") if key == "lora" else {f"{prefix}.{key}": value}
    return flat


class StageFolder:
    def __init__(self, config: Config, stage: str, start: str | None) -> None:
        self.stage, self.start, self.path = stage, start, Path(config.out, FOLDERS[stage])
        self.record = checkpoint.read_json(self.path / RECORD)
        require(self.record.get("format", FORMAT) <= FORMAT, f"{self.path} was written by a newer llamalet: upgrade")
        require(
            not start or Path(start).resolve() != self.path.resolve(),
            f"init is {start}, the folder to be written: choose another --out",
        )
        settings = {"seed": config.seed} | flatten(asdict(getattr(config, stage)), stage)
        if start == config.init:  # the first stage
            settings |= {"init": start} | flatten(config.model, "model")
        if start is None:
            settings |= flatten(asdict(config.tokenizer), "tokenizer")
        self.settings: Settings = json.loads(json.dumps(settings))
        self.contents = {"start": checkpoint.identity(checkpoint.find(start)) if start else None}
        for key in (f"{stage}.data", f"{stage}.val_data"):
            try:
                self.contents[key] = files.digest(files.expand(settings[key]))
            except UserError:  # a finished stage can do without its data
                if not self.finished or self.record["settings"][key] != settings[key]:
                    raise
                self.contents[key] = self.record["contents"][key]

    @property
    def finished(self) -> bool:
        return bool(self.record.get("finished"))

    @property
    def resumable(self) -> bool:
        return bool(self.record) and not self.finished and (self.path / RESUME).exists()

    def changes(self) -> list[str]:
        """How the work in this folder differs from what is now asked for."""
        if not self.record:
            return ["it holds files that llamalet did not write"] * any(
                (self.path / name).exists() for name in OWN_FILES
            )
        if not self.finished and not self.resumable:
            return []
        old, new = self.record["settings"], self.settings
        differ = {key for key in self.contents if self.contents[key] != self.record["contents"][key]}
        keys = [key for key in old | new if old.get(key) != new.get(key) and not key.endswith(FREE)]
        keys = [key for key in keys if key in differ or key not in self.contents]  # data may move
        found = [f"{key} was {old.get(key)} and is now {new.get(key)}" for key in keys]
        found += [f"the contents of {new[key]} ({key}) have changed" for key in sorted(differ - {"start", *keys})]
        return found + [f"the model that it starts from, {self.start}, has changed"] * ("start" in differ)

    def refuse_changes(self, config_name: str, flags: Settings) -> None:
        if changes := self.changes():
            words = ["python", SCRIPTS[self.stage], *(["--config", config_name] if config_name else [])]
            for key, value in (flags | {"overwrite": True}).items():
                words += [f"--{key}", value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)]
            advice = f"Undo that, choose another --out, or retrain it with: {shlex.join(words)}"
            raise UserError(f"{self.path} does not match this command: {'; '.join(changes)}. {advice}")

    def restart(self) -> None:
        """In an order that leaves the folder consistent if the process is killed at any point."""
        (self.path / RESUME).unlink(missing_ok=True)
        self.record = {"format": FORMAT, "settings": self.settings, "contents": self.contents}
        files.write(self.path / RECORD, self.record)
        for name in OWN_FILES:
            (self.path / name).unlink(missing_ok=True)

    def finish(self, **facts: Any) -> None:
        files.write(self.path / RECORD, self.record | facts)
        (self.path / RESUME).unlink(missing_ok=True)
