"""Supervised tuning: learn to predict the answers in chats, and their end tokens, with LoRA or in full."""

import cli
import examples
import pipeline
import pretrain
from config import Config
from trainer import Start, Task


def supervised_tuning(config: Config, start: Start) -> Task:
    train, val, sample, prompts = examples.load(config.sft, "chat", start.tokenizer, start.prompts)
    return Task(start.model, start.tokenizer, train, val, pretrain.lm_loss, sample, prompts)


STAGES = pretrain.STAGES | {"sft": supervised_tuning}

if __name__ == "__main__":
    cli.run(lambda: pipeline.run(STAGES, __doc__))
