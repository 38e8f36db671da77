"""Training on CUDA: for each shape, the model up to its head is a forward and a backward graph."""

from collections import Counter
from collections.abc import Collection, Iterable
from itertools import chain
from operator import is_
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.func import functional_call

from llamalet.fast.attention import known_to_be_causal
from llamalet.fast.block import hooks_of
from llamalet.fast.blockwise import is_one_block
from llamalet.fast.graphs import Graph, Recorder, can_record
from llamalet.model import KVCache, ModelConfig, Transformer

MOST_WORK = 2**33  # tokens times hidden_size². With more, the kernels outlast their launching
EAGER_CALLS = 2  # of each shape. Recording costs about as much, so a rare shape is not worth it


def is_launch_bound(config: ModelConfig, tokens: int) -> bool:
    return tokens * config.hidden_size**2 <= MOST_WORK


def are_same(a: Collection, b: Collection) -> bool:
    return len(a) == len(b) and all(map(is_, a, b))


def end_to_end(tensors: Iterable[Tensor], out: Tensor | None = None) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors], out=out)


class Snapshot:
    """Tells whether any layer, weight, hook or setting of a model has been replaced since."""

    def __init__(self, model: Transformer) -> None:
        modules = list(without_head(model).modules())
        self.tables = hooks_of(modules) + [vars(model.config), vars(model), model._modules]
        for module in modules:
            self.tables += [vars(module), module._modules, module._parameters, module._buffers]
        self.weights = list(model.parameters())
        self.values, self.places = self.take()

    def take(self) -> tuple[list, list]:
        values = list(chain.from_iterable(map(dict.values, filter(None, self.tables))))
        return values, [(weight.data_ptr(), weight.requires_grad) for weight in self.weights]

    def holds(self) -> bool:
        values, places = self.take()
        return are_same(values, self.values) and places == self.places


class Passes(NamedTuple):
    forward: Graph
    backward: Graph | None  # there is none under no_grad


class Replays:
    def __init__(self, model: Transformer) -> None:
        self.model = model
        self.weights = trained_weights(model)
        self.gradients: Tensor | None = None  # of all those, end to end
        self.recorder = Recorder()
        self.snapshots: dict[bool, Snapshot | None] = {}  # in training mode, and out of it
        self.calls: Counter[tuple] = Counter()
        self.passes: dict[tuple, Passes | None] = {}
        self.kinds_checked: set[bool] = set()  # with a backward pass, and without
        self.latest: object = None  # the pass whose activations are in the graphs' memory

    def hidden(self, inputs: list[Tensor]) -> Tensor | None:
        """What the head reads, (B, T, D), or None if the model is to run as usual."""
        model, ids = self.model, inputs[0]
        too_large = not is_launch_bound(model.config, ids.numel())
        waits = len(inputs) > 1 and not is_one_block(ids.size(1), on_cpu=False)
        if too_large or waits or model.checkpointed_layers or self.recorder.failed:
            return None
        autocast = torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda")
        key = (*(x.shape for x in inputs), autocast, model.training, torch.is_grad_enabled())
        self.calls[key] += 1
        if self.calls[key] <= EAGER_CALLS or not self.is_as_recorded():
            return None
        if key not in self.passes:
            self.passes[key] = self.record(inputs)
        passes = self.passes[key]
        return Replay.apply(self, passes, inputs, *self.weights.values()) if passes else None

    def is_as_recorded(self) -> bool:
        model = self.model
        if model.training not in self.snapshots:
            then, now = self.weights.values(), trained_weights(model).values()
            usable = can_record(without_head(model)) and are_same(then, now)
            self.snapshots[model.training] = Snapshot(model) if usable else None
        snapshot = self.snapshots[model.training]
        return snapshot is not None and snapshot.holds()

    def record(self, inputs: list[Tensor]) -> Passes | None:
        free, total = torch.cuda.mem_get_info()
        if free < total / 2:  # graphs keep their memory to themselves
            return None
        # A weight that has been through a backward pass is tied to that pass's stream.
        weights = {name: w.detach().requires_grad_() for name, w in self.weights.items()}
        body = without_head(self.model)
        with known_to_be_causal(len(inputs) == 1):
            forward = self.recorder.record(lambda *x: functional_call(body, weights, x), *inputs)
        if not forward:
            return None
        if not forward.output.requires_grad:
            return self.checked(Passes(forward, None), inputs)
        hidden, forward.output = forward.output, forward.output.detach()
        if self.gradients is None:
            size = sum(weight.numel() for weight in weights.values())
            self.gradients = hidden.new_empty(size, dtype=torch.float32)

        def gradients(grad: Tensor) -> Tensor:
            parts = torch.autograd.grad(hidden, list(weights.values()), grad)
            return end_to_end(parts, self.gradients)

        with torch.autocast("cuda", enabled=False):
            backward = self.recorder.record(gradients, forward.output)
        return self.checked(Passes(forward, backward), inputs) if backward else None

    def checked(self, passes: Passes, inputs: list[Tensor]) -> Passes | None:
        """Both ways draw the same dropout, and the run goes on as if neither had."""
        forward, backward = passes
        if (backward is None) in self.kinds_checked:
            return passes
        self.kinds_checked.add(backward is None)
        self.latest = None
        dropout_state = torch.cuda.get_rng_state()
        hidden = without_head(self.model)(*inputs)
        torch.cuda.set_rng_state(dropout_state)
        self.recorder.check(forward(*inputs), hidden.detach())
        torch.cuda.set_rng_state(dropout_state)
        if backward:
            grad = hidden.detach().cos()  # any will do
            with torch.autocast("cuda", enabled=False):
                plain = torch.autograd.grad(hidden, list(self.weights.values()), grad)
            self.recorder.check(backward(grad), end_to_end(plain))
        return None if self.recorder.failed else passes


class Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, owner: Replays, passes: Passes, inputs: list, *_: Tensor) -> Tensor:
        ctx.call = (owner, passes, inputs, torch.cuda.get_rng_state())
        owner.latest = ctx.token = object()
        return passes.forward(*inputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        owner, passes, inputs, dropout_state = ctx.call
        if owner.latest is not ctx.token:  # another pass has overwritten its activations
            now = torch.cuda.get_rng_state()
            torch.cuda.set_rng_state(dropout_state)
            passes.forward(*inputs)
            torch.cuda.set_rng_state(now)
        owner.latest = None
        weights = owner.weights.values()
        parts = passes.backward(*grads).split([weight.numel() for weight in weights])
        return None, None, None, *map(Tensor.view_as, parts, weights)


def with_modules(model: Transformer, **modules: nn.Module) -> Transformer:
    """A model that has these, and shares all else."""
    other = Transformer.__new__(Transformer)
    vars(other).update(vars(model), _modules=model._modules | modules)
    return other


def without_head(model: Transformer) -> Transformer:
    """It returns what the head would read."""
    return with_modules(model, lm_head=nn.Identity())


def trained_weights(model: Transformer) -> dict[str, Tensor]:
    return {name: w for name, w in without_head(model).named_parameters() if w.requires_grad}


class ReplayedTransformer(Transformer):
    replays: Replays

    def forward(
        self,
        input_ids: Tensor,
        position_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        keep: Tensor | None = None,
        cache: list[KVCache] | None = None,
    ) -> Tensor:
        inputs = [x for x in (input_ids, position_ids, attention_mask) if x is not None]
        usual = cache is None and keep is not None and len(inputs) != 2
        hidden = self.replays.hidden(inputs) if usual and self.replays.model is self else None
        if hidden is None or keep is None:
            return super().forward(input_ids, position_ids, attention_mask, keep, cache)
        return self.lm_head(hidden.flatten(0, 1).index_select(0, keep))


def replay_passes(model: Any) -> None:
    if type(model) is Transformer and can_record(model):
        model.__class__ = ReplayedTransformer
        vars(model)["replays"] = Replays(model)
