"""The optimizer step: Muon for the blocks' matrices if asked for, torch's AdamW for the rest."""

import math
from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from llamalet import ranks
from llamalet.config import StageSettings


@dataclass
class Schedule:
    """The share of the peak learning rate at each step: a linear rise, a plateau, a linear fall."""

    steps: int
    warmup: float
    decay: float
    origin: int = 0  # the step after which the length was last changed
    origin_factor: float = 0.0  # the share at that step, from which it goes on without a jump
    peak: float = 1.0

    def factor(self, step: int) -> float:
        warmup_steps = round(self.warmup * self.steps, 6)  # the same, whichever share gave it
        rise = self.origin_factor + (step - self.origin) / max(warmup_steps, 1)
        decay_steps = min(self.decay * self.steps, self.steps - self.origin)
        fall = (self.steps - step + 1) / max(decay_steps, 1)
        return min(rise, self.peak * min(fall, 1.0))

    def resize(self, steps: int, done: int) -> None:
        """A longer run warms up again. A shorter one decays from wherever the rate now is."""
        now = self.factor(done) if done > 0 else 0.0
        decaying = done > (1 - self.decay) * self.steps
        self.peak = now if steps < self.steps and decaying else 1.0
        self.steps = steps
        self.origin = done
        self.origin_factor = now


def orthogonalise(x: Tensor) -> Tensor:
    """Bring all singular values of each matrix (n, rows, columns) near 1, by Newton-Schulz."""
    if x.size(1) > x.size(2):
        return orthogonalise(x.mT).mT
    x = x / (x.norm(dim=(1, 2), keepdim=True) + 1e-7)
    for _ in range(5):
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=-4.7750, alpha=2.0315)
        x = torch.baddbmm(x, polynomial, x, beta=3.4445)
    return x


class Muon(torch.optim.Optimizer):
    """Nesterov momentum, orthogonalised. torch's own always iterates in bf16, which is 40 times
    slower on most CPUs, and takes one matrix at a time. Here a group's matrices share a shape."""

    def __init__(self, groups: list[dict], momentum: float, dtype: torch.dtype) -> None:
        super().__init__(groups, {"lr": 0.0})
        self.momentum = momentum
        self.dtype = dtype

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            nesterov = []
            for weight in group["params"]:
                if not self.state[weight]:
                    self.state[weight]["exp_avg"] = torch.zeros_like(weight)
                average = self.state[weight]["exp_avg"].lerp_(weight.grad, 1 - self.momentum)
                nesterov.append(weight.grad.lerp(average, self.momentum))
            updates = orthogonalise(torch.stack(nesterov).to(self.dtype))
            # Scaled to the size of AdamW's updates, so that one learning rate serves both.
            size = 0.2 * math.sqrt(max(updates.shape[1:]))
            for weight, update in zip(group["params"], updates, strict=True):
                if group["weight_decay"]:
                    weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.add_(update, alpha=-group["lr"] * size)


def group_of(name: str, shape: tuple[int, ...], optimizer: str | None) -> str | tuple[int, ...]:
    """AdamW's groups have names. Muon's are the shapes of their matrices."""
    if len(shape) < 2:
        return "vectors"
    if "embed_tokens" in name:
        return "embedding"
    return shape if optimizer == "muon" and "_proj" in name else "matrices"


class Optimizer:
    def __init__(self, model: nn.Module, settings: StageSettings, dtype: torch.dtype) -> None:
        self.weights = {name: w for name, w in model.named_parameters() if w.requires_grad}
        self.clip = settings.clip or math.inf
        members = defaultdict(list)
        for name, weight in self.weights.items():
            members[group_of(name, tuple(weight.shape), settings.optimizer)].append(weight)
        adamw_groups: list[dict] = []
        muon_groups: list[dict] = []
        for key, weights in members.items():
            group = {"params": weights, "lr_scale": 1.0, "weight_decay": settings.weight_decay}
            if key == "vectors":
                group["weight_decay"] = 0.0
            if key == "embedding":  # it takes longer steps, but decays no faster
                scale = settings.embedding_lr_scale or 1.0
                group |= {"lr_scale": scale, "weight_decay": settings.weight_decay / scale}
            (adamw_groups if isinstance(key, str) else muon_groups).append(group)

        self.optimizers: list[torch.optim.Optimizer] = []
        if adamw_groups:
            betas = (settings.momentum if settings.beta1 is None else settings.beta1, 0.99)
            self.optimizers.append(torch.optim.AdamW(adamw_groups, betas=betas, fused=True))
        if muon_groups:
            muon_dtype = torch.bfloat16 if dtype == torch.bfloat16 else torch.float32
            self.optimizers.append(Muon(muon_groups, settings.momentum, muon_dtype))
        # Small gradients underflow in fp16, so there the loss is scaled up going backward.
        device = next(iter(self.weights.values())).device
        self.scaler = torch.amp.GradScaler(device.type, 4096.0, enabled=dtype == torch.float16)

    def step(self, lr: float) -> Tensor | None:
        """Returns the gradient's norm, or None if fp16 overflowed and the step was skipped."""
        weights = list(self.weights.values())
        gradients = []
        for weight in weights:
            if weight.grad is None:  # an expert that no token chose, at least on this rank
                weight.grad = torch.zeros_like(weight)
            gradients.append(weight.grad)
        ranks.all_reduce_together(gradients)
        for optimizer in self.optimizers:
            self.scaler.unscale_(optimizer)
        norm = torch.nn.utils.clip_grad_norm_(weights, self.clip, foreach=not weights[0].is_mps)

        overflowed = self.scaler.get_scale() > 1 and not norm.isfinite()
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = lr * group["lr_scale"]
            if not overflowed:
                optimizer.step()
            optimizer.zero_grad()
        self.scaler.update()
        return None if overflowed else norm

    def state(self) -> dict[str, Tensor]:
        """The trained weights, and their moments under names such as `norm.weight/exp_avg`."""
        tensors: dict[str, Tensor] = dict(self.weights)
        for name, weight in self.weights.items():
            for optimizer in self.optimizers:
                for key, value in optimizer.state.get(weight, {}).items():
                    tensors[f"{name}/{key}"] = value
        return tensors

    @torch.no_grad()
    def load(self, tensors: dict[str, Tensor]) -> None:
        """The weights, and whichever moments there are."""
        names = {weight: name for name, weight in self.weights.items()}
        for optimizer in self.optimizers:
            for weight in (w for group in optimizer.param_groups for w in group["params"]):
                weight.copy_(tensors[names[weight]])
                for key in ("step", "exp_avg", "exp_avg_sq"):
                    if (value := tensors.get(f"{names[weight]}/{key}")) is not None:
                        optimizer.state[weight][key] = value.to(weight.device)
