"""Muon for the blocks' matrices, AdamW for the rest, and the learning-rate schedule."""

import math
from collections import defaultdict

import torch
from torch import Tensor, nn


def schedule(step: int, steps: int, warmup: float, decay: float) -> float:
    """The share of the peak rate at step 1, 2, ... steps: a linear rise, a plateau, a linear fall."""
    return min(1.0, step / max(warmup * steps, 1), (steps - step + 1) / max(decay * steps, 1))


def orthogonalise(x: Tensor) -> Tensor:
    """Bring every singular value of each matrix (n, rows, columns) near 1, by Newton-Schulz iteration."""
    if x.size(1) > x.size(2):
        return orthogonalise(x.mT).mT
    x = x / (x.norm(dim=(1, 2), keepdim=True) + 1e-7)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.7750, alpha=2.0315), x, beta=3.4445)
    return x


class Optimizer:
    """All gradients are views of one flat tensor, so that ranks sum them, and clipping scales them, in one call."""

    def __init__(self, model: nn.Module, muon: bool, weight_decay: float, dtype: torch.dtype) -> None:
        self.weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        self.weight_decay, self.dtype = weight_decay, torch.bfloat16 if dtype == torch.bfloat16 else torch.float32
        groups: dict[tuple[int, ...] | str, list[Tensor]] = defaultdict(list)  # Muon's, by shape; AdamW's two
        for name, weight in self.weights.items():
            is_muon = muon and "_proj" in name and weight.dim() > 1
            groups[tuple(weight.shape) if is_muon else "matrices" if weight.dim() > 1 else "vectors"].append(weight)
        sizes = [sum(weight.numel() for weight in group) for group in groups.values()]
        self.grad = torch.zeros(sum(sizes), device=next(model.parameters()).device)
        self.groups, self.state = [], dict[str, Tensor]()
        for (kind, group), grad in zip(groups.items(), self.grad.split(sizes), strict=True):
            for weight, view in zip(group, split_like(grad, group), strict=True):
                weight.grad = view
            moments = self.state[f"moments.{kind}"] = grad.new_zeros(2 if isinstance(kind, str) else 1, len(grad))
            self.groups.append((kind, group, grad, moments, [split_like(flat, group) for flat in (grad, *moments)]))
        self.count = self.state["count"] = self.grad.new_zeros(())

    @torch.no_grad()
    def step(self, lr: float) -> None:
        self.count += 1
        for kind, group, grad, moments, views in self.groups:
            decay = 0.0 if kind == "vectors" else self.weight_decay
            if isinstance(kind, str):  # torch.optim.AdamW's kernel, without the second that importing it takes
                options = {"lr": lr, "beta1": 0.9, "beta2": 0.99, "eps": 1e-8, "weight_decay": decay}
                torch._fused_adamw_(group, *views, [], [self.count] * len(group), amsgrad=False, maximize=False, **options)
                continue
            nesterov = grad.lerp(moments[0].lerp_(grad, 0.05), 0.95)
            updates = orthogonalise(nesterov.view(-1, *kind[-2:]).to(self.dtype)).float().reshape(-1, *kind)
            torch._foreach_mul_(group, 1 - lr * decay)
            # Scaled to the size of AdamW's updates, so that one learning rate serves both.
            torch._foreach_add_(group, list(updates), alpha=-lr * 0.2 * math.sqrt(max(kind[-2:])))


def split_like(flat: Tensor, weights: list[Tensor]) -> list[Tensor]:
    parts = flat.split([weight.numel() for weight in weights])
    return [part.view_as(weight) for part, weight in zip(parts, weights, strict=True)]
