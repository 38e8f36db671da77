"""What suits this machine: the device, the precision, the micro-batch and the matrix kernels."""

import ctypes
import platform
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cli import UserError
from model import Linear, ModelConfig, Transformer

ONEDNN = torch.backends.mkldnn.is_available() and platform.machine().lower() in ("x86_64", "amd64")
CPU_BF16 = ONEDNN and torch.cpu._is_avx512_bf16_supported()  # elsewhere bf16 products are 8 times slower


def pick_device(name: str = "auto", index: int = 0) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        device = torch.empty(0, device=f"cuda:{index}" if name == "cuda" else name).device
    except (RuntimeError, AssertionError):
        raise UserError(f"device {name} is not available here: use auto, cpu, cuda or mps") from None
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if device.type == "cpu" and platform.libc_ver()[0] == "glibc":
        # Have malloc reuse what tensors free. Getting fresh pages from the kernel can be a third of a step.
        ctypes.CDLL(None).mallopt(-3, 2**25)  # M_MMAP_THRESHOLD, at its maximum
        ctypes.CDLL(None).mallopt(-1, 2**30)  # M_TRIM_THRESHOLD
    return device


def pick_dtype(name: str, device: torch.device, config: ModelConfig, decoding: bool = False) -> torch.dtype:
    """For training, the precision of the arithmetic; for `decoding` one prompt, that of the weights."""
    if name != "auto":
        return getattr(torch, name)
    if device.type == "cuda":  # is_bf16_supported() would count emulation
        return torch.bfloat16 if torch.cuda.get_device_capability(device)[0] >= 8 else torch.float16
    if device.type == "cpu" and config.hidden_size > 256 and (CPU_BF16 or (ONEDNN and decoding)):
        return torch.bfloat16  # a narrower model would spend more on conversions than it saves
    return torch.float32


def micro_tokens(device: torch.device, config: ModelConfig) -> int:
    """Enough tokens to keep the device busy, in under 1 GB of activations or a third of a GPU's memory."""
    per_token = 100 * config.num_hidden_layers * config.hidden_size + 8 * config.vocab_size  # bytes, roughly
    if device.type == "cuda":
        return max(256, min(32768, torch.cuda.get_device_properties(device).total_memory // 3 // per_token))
    return max(256, min(4096, 2**30 // per_token))


def convolved(layer: Linear, x: Tensor) -> Tensor:
    """A linear layer as a 1x1 convolution, which runs on oneDNN: twice as fast as MKL on AMD's AVX-512."""
    pixels = x.reshape(1, -1, 1, x.size(-1)).permute(0, 3, 1, 2)
    return F.conv2d(pixels, layer.weight[:, :, None, None], layer.bias).permute(0, 2, 3, 1).reshape(*x.shape[:-1], -1)


def prepare_training(model: Transformer, device: torch.device, dtype: torch.dtype) -> None:
    """Frozen matrices go to `dtype` once, where autocast would convert them at every use."""
    for weight in model.parameters():
        if not weight.requires_grad and weight.dim() > 1:
            weight.data = weight.data.to(dtype)
    model.to(device)
    if device.type == "cpu" and dtype == torch.float32 and torch.backends.cpu.get_cpu_capability() == "AVX512":
        for layer in model.modules():
            if isinstance(layer, Linear) and min(layer.weight.shape) >= 64:
                layer.forward = partial(convolved, layer)  # type: ignore[method-assign]


class CpuLinear(torch.nn.Module):
    """For inference. Activations stay in fp32, and the weights, whose bytes set the speed, may be 16-bit."""

    def __init__(self, layer: Linear) -> None:
        super().__init__()
        self.dtype, self.shift = layer.weight.dtype, None if layer.bias is None else layer.bias.float()
        self.tiled = ONEDNN and (self.dtype == torch.float32 or (CPU_BF16 and self.dtype == torch.bfloat16))
        self.matrix = layer.weight.detach()
        if self.tiled:  # laid out once in the order in which oneDNN reads it
            self.matrix = torch.ops.mkldnn._reorder_linear_weight(self.matrix, 16)

    def forward(self, x: Tensor) -> Tensor:
        if self.tiled:
            y = torch.ops.mkldnn._linear_pointwise.default(x.to(self.dtype), self.matrix, None, "none", [], "")
        elif x.numel() <= 2 * x.size(-1):  # only matrix-vector products are fast in 16 bits
            y = F.linear(x.to(self.dtype), self.matrix)
        else:
            y = F.linear(x, self.matrix.float())
        return y.float() if self.shift is None else y + self.shift


def prepare_inference(model: Transformer, device: torch.device) -> Transformer:
    model.eval().requires_grad_(False).to(device)
    if device.type == "cpu":
        for name in [name for name, layer in model.named_modules() if isinstance(layer, Linear)]:
            layer: Any = model.get_submodule(name)
            model.set_submodule(name, CpuLinear(layer))
        for name, weight in model.named_parameters():
            weight.data = weight.data if "embed_tokens" in name else weight.data.float()
    return model
