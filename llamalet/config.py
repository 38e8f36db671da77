"""A run's settings. Each is a YAML key and a flag: `sft: {lr: 1e-4}` is `--sft.lr 1e-4`.

The comment above or beside a setting is its text in --help.
"""

import math
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from llamalet.cli import MAX_COUNT, require
from llamalet.data.settings import DataSettings
from llamalet.lora import LoraSettings
from llamalet.model import ModelConfig
from llamalet.new_tokenizer import TokenizerSettings
from llamalet.quantize import Bits

Settings = dict[str, Any]  # flat: {"sft.lr": 1e-4}


@dataclass
class StageSettings(DataSettings):
    steps: int | None = None  # optimizer steps; give one of steps, epochs and minutes
    epochs: float | None = None  # passes over the data; 1 by default, or more if there is little
    minutes: float | None = None  # as many steps as fit into this time; it also sizes a new model
    # the weights to save; by default the best-validated ones, if every source has validation rows
    keep: Literal["best", "last"] | None = None
    batch_size: int = 8  # sequences (or pairs) in a step, over all micro-batches and ranks
    # tokens in a micro-batch; lower it to save memory. By default it suits the model and the device
    micro_tokens: int | None = None
    # muon is Muon on the blocks' matrices and AdamW on the rest; a new model gets it by default
    optimizer: Literal["muon", "adamw"] | None = None
    lr: float | None = None  # peak learning rate; docs/training.md lists the defaults
    # the embedding's rate is this times lr: 20 for a new untied model, whose embedding is about 20
    # times as large as its other weights, and otherwise 1
    embedding_lr_scale: float | None = None
    warmup: float = 0.02  # share of the steps over which the rate rises from zero
    decay: float = 0.6  # share of the steps, at the end, over which the rate falls to zero
    momentum: float = 0.9  # Muon's momentum, and AdamW's unless beta1 is given
    beta1: float | None = None  # AdamW's momentum
    weight_decay: float = 0.0  # decoupled decay of matrices
    clip: float = 1.0  # the largest gradient norm; 0 is no limit
    activation_checkpointing: bool = False  # gradient checkpointing: less memory, a third slower
    val_size: int = 1000  # the most sequences that a validation scores
    val_every: int | None = None  # steps between validations; by default 4 to 16 in the run
    save_every: int | None = None  # steps between checkpoints; by default one every two minutes
    sample_tokens: int = 0  # length of a sample to show after each validation
    sample_prompt: str = ""  # for that sample and for generate.py; by default one from the data

    @property
    def uses_lora(self) -> bool:
        return isinstance(self, TuningSettings) and self.lora.r > 0

    def fill_defaults(self, model: ModelConfig, is_new: bool, num_rows: int) -> None:
        """Those that depend on the model and the data. docs/training.md gives the reasons."""
        is_dpo = isinstance(self, DpoSettings)
        epoch_steps = num_rows / self.batch_size
        enough_steps = 40 if is_dpo else 150  # fewer teach a tuned model little
        most_epochs = 8 if is_dpo else 3  # more make it worse on new prompts
        if not (self.steps or self.epochs or self.minutes):
            self.epochs = 1.0
            if isinstance(self, TuningSettings):
                self.epochs = float(min(max(round(enough_steps / epoch_steps), 1), most_epochs))

        if self.lr is None and is_new:
            self.lr = 4e-3
        elif self.lr is None and not self.uses_lora:
            self.lr = 3e-6 if is_dpo else 3e-5
        elif self.lr is None:  # lower for a wider model, and for more data, which has more steps
            share = min(1, 576 / model.hidden_size) * min(1, enough_steps / epoch_steps)
            self.lr = float(f"{(2e-4 if is_dpo else 1e-3) * max(math.sqrt(share), 0.1):.2g}")
        self.optimizer = self.optimizer or ("muon" if is_new else "adamw")
        if self.embedding_lr_scale is None:
            self.embedding_lr_scale = 20.0 if is_new and not model.tie_word_embeddings else 1.0


@dataclass
class PretrainSettings(StageSettings):
    text_fraction: float = 1.0  # tokenize only this share of the text, taken evenly
    # above 0, a step's softmax has only its targets and one in this many of the other tokens
    sampled_softmax: int = 0


@dataclass
class TuningSettings(StageSettings):
    lora: LoraSettings = field(default_factory=LoraSettings)
    # variables for the chat template, such as {enable_thinking: false}
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)


@dataclass
class DpoSettings(TuningSettings):
    loss: Literal["dpo", "simpo"] = "dpo"  # simpo needs no reference, and wants a beta near 2
    beta: float = 0.1  # scale of the rewards; a higher one keeps the model closer to its start
    gamma: float = 0.5  # the margin that SimPO asks for
    nll_weight: float = 0.5  # weight of an added SFT loss on the chosen answer
    show_replies: int = 3  # prompts to answer at the end, before and after this stage


@dataclass
class GrpoSettings(TuningSettings):
    # FILE.py:FUNCTION, on the command line only. By default a reply gets 1 if it ends in the row's
    # answer, and otherwise 0
    reward: str | None = None
    batch_size: int = 4  # prompts in a step
    group_size: int = 8  # replies sampled for each prompt
    max_new_tokens: int = 256  # the longest reply
    temperature: float = 1.0  # of the sampling
    beta: float = 0.0  # weight of the KL penalty, which keeps the model near its start
    val_size: int = 100  # the most prompts that a validation answers

    def fill_defaults(self, model: ModelConfig, is_new: bool, num_rows: int) -> None:
        """Each step makes its own data, so neither default follows the number of rows."""
        if not (self.steps or self.epochs or self.minutes):
            self.steps = 100
        if self.lr is None:
            self.lr = float(f"{4e-4 * math.sqrt(576 / model.hidden_size):.2g}")
            self.lr = self.lr if self.uses_lora else 1e-5
        super().fill_defaults(model, is_new, num_rows)


@dataclass
class Config:
    out: str = ""  # the run's folder; by default out/<config name>
    init: str | None = None  # a model folder or Hub id to start from, in place of a new model
    seed: int = 0  # seeds the weights, the order of the data and dropout
    device: str = "auto"  # cuda, mps or cpu; auto takes the first that is there
    # precision of the arithmetic; trained weights are always float32
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    quantize: Bits | None = None  # QLoRA: hold the frozen matrices in 8 or 4 bits while tuning
    fast: bool = True  # false turns off every shortcut, and runs the top-level files as they read
    # use torch.compile, which needs a compiler; by default only for long pretraining on CUDA
    compile: bool | None = None
    wandb: bool = False  # also log to Weights & Biases; offline if you are not logged in
    overwrite: bool = False  # retrain this script's own stage
    dry_run: bool = False  # show what would be trained, and stop
    tokenizer: TokenizerSettings = field(default_factory=TokenizerSettings)
    model: Settings = field(default_factory=dict, init=False)  # what the user set of ModelConfig

    # The stages, in order. Stage NAME is the function `train` in train_NAME.py.
    pretrain: PretrainSettings = field(default_factory=PretrainSettings)
    sft: TuningSettings = field(default_factory=TuningSettings)
    dpo: DpoSettings = field(default_factory=DpoSettings)
    grpo: GrpoSettings = field(default_factory=GrpoSettings)


STAGES = [f.name for f in fields(Config) if isinstance(getattr(Config(), f.name), StageSettings)]
LENGTHS = ("steps", "epochs", "minutes")
# These change how a stage is run or watched, not what it learns, so they may change as it resumes.
FREE = """micro_tokens activation_checkpointing save_every val_every sample_tokens sample_prompt
    show_replies list_held_out attention""".split()
POSITIVE = """steps epochs minutes batch_size micro_tokens val_size val_every save_every alpha
    sample_bytes embedding_lr_scale hidden_size num_hidden_layers num_attention_heads
    num_experts_per_tok rope_theta max_new_tokens temperature text_fraction""".split()
LEAST = {"max_len": 2, "group_size": 2, "rope_factor": 1}
MOST = {"seed": 2**63 - 1, "batch_size": 10**6, "epochs": 10**6, "r": 4096, "warmup": 1, "decay": 1}
MOST |= {"num_hidden_layers": 1000, "num_experts": 1024, "hidden_size": 2**16, "head_dim": 2**12}
MOST |= {"vocab_size": 10**6, "max_len": 2**24, "sample_bytes": 10**12, "rope_theta": 10**15}
MOST |= {"group_size": 1024, "text_fraction": 1}


def script_of(stage: str) -> str:
    return stage if stage == "pretrain" else f"train_{stage}"


def resolve(*layers: Settings) -> Config:
    """Later layers win. A length replaces any earlier one, and other data drops the val_data."""
    settings: Settings = {}
    for layer in layers:
        for stage in STAGES:
            lengths = [f"{stage}.{name}" for name in LENGTHS]
            given = [key for key in lengths if layer.get(key) is not None]
            require(len(given) <= 1, f"give {' or '.join(given[:2])}, not both")
            if given:
                settings = {key: value for key, value in settings.items() if key not in lengths}
            data = f"{stage}.data"
            if data in layer and data in settings and layer[data] != settings[data]:
                settings.pop(f"{stage}.val_data", None)
        settings |= layer

    config = Config()
    for key, value in settings.items():
        check_range(key, value)
        *sections, name = key.split(".")
        target: Any = config
        for section in sections:
            target = getattr(target, section)
        (target if isinstance(target, dict) else vars(target))[name] = value
    return config


def check_range(key: str, value: object) -> None:
    if not isinstance(value, int | float):
        return
    name = key.split(".")[-1]
    least = 259 if key == "tokenizer.vocab_size" else LEAST.get(name, 0)
    most = MOST.get(name, MAX_COUNT if isinstance(value, int) else math.inf)
    require(least <= value < math.inf, f"{key} is {value}, but must be finite and at least {least}")
    require(value <= most, f"{key} is {value}, but must be at most {most:,}")
    if name in POSITIVE or key == "dpo.beta":
        require(value > 0, f"{key} must be above 0")
    if name.endswith(("dropout", "val_fraction", "momentum", "beta1")):
        require(value < 1, f"{key} must be below 1")


def new_model(settings: Settings) -> ModelConfig:
    c = ModelConfig(**{key: value for key, value in settings.items() if key != "attention"})
    heads = f"model.num_attention_heads ({c.num_attention_heads})"
    mistakes = {
        f"{heads} must divide model.hidden_size": c.hidden_size % c.num_attention_heads,
        f"model.num_key_value_heads must divide {heads}": c.num_attention_heads
        % c.num_key_value_heads,
        f"RoPE needs an even model.head_dim, not {c.head_dim}: change {heads}": c.head_dim % 2,
        "model.num_experts_per_tok exceeds num_experts": 0 < c.num_experts < c.num_experts_per_tok,
        "model.qkv_bias is only for imported Qwen2 models": c.qkv_bias,
    }
    for message, found in mistakes.items():
        require(not found, message)
    return c
