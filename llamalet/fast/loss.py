"""F.cross_entropy without the three fp32 copies of the logits that torch's own makes.

Only a plain call on the head's untouched output comes here. With any other option, or once anything
has been done to the logits, torch's own function runs.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from llamalet import hardware
from llamalet.cli import note
from llamalet.fast import probe
from llamalet.fast.blockwise import is_moderate
from llamalet.model import Transformer

LEAST_ON_CUDA = 2**25  # logits. For fewer, torch's own ends before the checks would
PLAIN_CALL: dict[str, Any] = {
    "weight": None,
    "size_average": None,
    "ignore_index": -100,
    "reduce": None,
}
PLAIN_CALL |= {"reduction": "none", "label_smoothing": 0.0}


def exponentials(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The gradient times softmax's divisor; that divisor without the target; the target's logit.

    The other tokens are summed apart, or 16 bits would round p - 1 to 0 where p is near 1.
    """
    at_targets = (torch.arange(len(targets), device=targets.device), targets)
    slope = logits.exp()
    slope[at_targets] = 0
    others = slope.sum(dim=-1, dtype=None if slope.is_cpu else torch.float32)
    slope[at_targets] = -others.type_as(slope)
    return slope, others.float(), logits[at_targets].float()


class CrossEntropy(torch.autograd.Function):
    """-log softmax(logits)[target], whose gradient is softmax(logits) - one_hot(target)."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor) -> Tensor:
        slope, others, own = exponentials(logits, targets)
        if not is_moderate(others + own.exp()):
            slope, others, own = exponentials(logits - logits.amax(dim=-1, keepdim=True), targets)
        ctx.save_for_backward(slope, others + own.exp())
        return F.softplus(others.log() - own)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        slope, sums = ctx.saved_tensors
        return slope.mul_((grads[0] / sums)[:, None].type_as(slope)), None


class Logits(Tensor):
    """A tensor like any other, which notices when it is handed to F.cross_entropy."""

    @classmethod
    def __torch_function__(cls, func: Callable, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():  # results are ordinary tensors
            if func is F.cross_entropy and kwargs == PLAIN_CALL:
                logits, targets = args
                if logits.dim() == 2 and targets.dim() == 1 and len(targets) > 0:
                    return cls.losses(logits.as_subclass(Tensor), targets)
            return func(*args, **kwargs or {})

    @staticmethod
    def losses(logits: Tensor, targets: Tensor) -> Tensor:
        if logits.dtype != torch.float16 and bool((targets >= 0).all()):
            with torch.autocast(logits.device.type, enabled=False):  # CUDA's takes exp in fp32
                return CrossEntropy.apply(logits, targets)
        return plain_losses(logits, targets)


class CompiledLogits(Logits):
    @staticmethod
    def losses(logits: Tensor, targets: Tensor) -> Tensor:
        return compiled_losses()(logits, targets)


def plain_losses(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.float(), targets, reduction="none")


@cache
def compiled_losses() -> Callable[[Tensor, Tensor], Tensor]:
    return torch.compile(plain_losses)


@cache
def works_on(device: torch.device, dtype: torch.dtype) -> bool:
    @torch.enable_grad()
    def trial(lean: bool) -> probe.Results:
        ids = torch.arange(2048, device=device)
        logits = (4 * ids.sin()).view(8, -1).to(dtype).requires_grad_()
        losses = (Logits.losses if lean else plain_losses)(logits, ids[:8])
        return [("losses", losses.detach()), probe.gradients_of(losses.sum(), [logits])]

    if fault := probe.fault(trial):
        note(f"on {device} the lean loss is off, as it failed a check: {fault}")
    return not fault


@contextmanager
def training_forward(
    model: Transformer, dtype: torch.dtype, fast: bool, compiled: bool = False
) -> Iterator[None]:
    """For a training step's forward pass and loss: autocast, and the lean loss."""

    def marked(_: object, __: object, logits: Tensor) -> Tensor:
        if logits.is_cuda and compiled:
            return logits.as_subclass(CompiledLogits)
        is_large = logits.is_cuda and logits.numel() >= LEAST_ON_CUDA
        if logits.is_cpu or (is_large and works_on(logits.device, logits.dtype)):
            return logits.as_subclass(Logits)
        return logits

    with hardware.autocast(next(model.parameters()).device, dtype), ExitStack() as stack:
        if fast:
            stack.enter_context(model.lm_head.register_forward_hook(marked))
        yield
