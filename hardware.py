"""What suits this machine: the device, the precision, the micro-batch and the matrix kernels."""

import ctypes
import os
import platform
import shutil
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from cli import UserError, require
from model import Linear, ModelConfig, Transformer

ONEDNN = torch.backends.mkldnn.is_available() and platform.machine().lower() in ("x86_64", "amd64")
CPU_BF16 = ONEDNN and torch.cpu._is_avx512_bf16_supported()  # elsewhere bf16 products are 8 times slower


def pick_device(name: str = "auto", index: int = 0, compile: bool = False) -> torch.device:
    compilers = [os.environ.get("CXX", "g++"), "clang++", "cl"]
    require(not compile or any(map(shutil.which, compilers)), "compile needs a C++ compiler: install one")
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        device = torch.empty(0, device=f"cuda:{index}" if name == "cuda" else name).device
    except (RuntimeError, AssertionError):
        raise UserError(f"device {name} is not available here: use auto, cpu, cuda or mps") from None
    if device.type == "cuda":
        torch.cuda.set_device(device)
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "128")  # it keeps a kernel for each shape that it meets
    if device.type == "cpu" and platform.libc_ver()[0] == "glibc":
        # Have malloc reuse what tensors free. Getting fresh pages from the kernel can be a third of a step.
        ctypes.CDLL(None).mallopt(-3, 2**25)  # M_MMAP_THRESHOLD, at its maximum
        ctypes.CDLL(None).mallopt(-1, 2**31 - 1)  # M_TRIM_THRESHOLD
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


def compiles_whole(model: Transformer, dtype: torch.dtype) -> bool:
    """torch.compile has a grouped product for experts only in bf16 on CUDA."""
    return not model.config.num_experts or (model.frequencies.is_cuda and dtype == torch.bfloat16)


def narrow(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Convert a weight. Tuning moves most weights by less than half a bf16 step, so rounding to the nearest would
    put them back. Dithered, each rounds up in proportion to how far it moved, and the change survives on average."""
    if (weight.dtype, dtype) != (torch.float32, torch.bfloat16) or weight.dim() < 2:
        return weight.to(dtype)
    rows, columns = (torch.arange(n, device=weight.device) for n in weight.shape[-2:])
    dither = (rows[:, None] * 49471).short() + (columns * 40503).short()  # spread evenly over 16 bits
    return (weight.view(torch.int32) + dither).add_(2**15).bitwise_right_shift_(16).short().view(dtype)


def micro_tokens(device: torch.device, config: ModelConfig) -> int:
    """Enough tokens to keep the device busy, in under 1 GB of activations or a third of a GPU's memory."""
    per_token = 100 * config.num_hidden_layers * config.hidden_size + 8 * config.vocab_size  # bytes, roughly
    if device.type == "cuda":
        return max(256, min(32768, torch.cuda.get_device_properties(device).total_memory // 3 // per_token))
    return max(256, min(2048, 900_000_000 // per_token))


def convolved(layer: Linear, x: Tensor) -> Tensor:
    """A linear layer as a 1x1 convolution, which runs on oneDNN: twice as fast as MKL on AMD's AVX-512."""
    pixels = x.reshape(1, -1, 1, x.size(-1)).permute(0, 3, 1, 2)
    return F.conv2d(pixels, layer.weight[:, :, None, None], layer.bias).permute(0, 2, 3, 1).reshape(*x.shape[:-1], -1)


def prepare_training(model: Transformer, device: torch.device, dtype: torch.dtype, compiled: bool) -> None:
    """Frozen matrices go to `dtype` once, where autocast would convert them at every use."""
    for weight in model.parameters():
        if not weight.requires_grad and weight.dim() > 1:
            weight.data = narrow(weight.data, dtype)
    model.to(device)
    for name, norm in model.named_modules():  # likewise a norm's output, which several layers read and keep
        if name.endswith("layernorm") and dtype != torch.float32:
            norm.register_forward_hook(lambda _, __, output: output.to(dtype))
    plain_cpu = device.type == "cpu" and dtype == torch.float32 and not compiled
    if plain_cpu and torch.backends.cpu.get_cpu_capability() == "AVX512":
        for layer in model.modules():
            if isinstance(layer, Linear) and min(layer.weight.shape) >= 64:
                layer.forward = partial(convolved, layer)  # type: ignore[method-assign]


class CpuLinear:
    """For inference: layers that read the same input, as one matrix product. The first one called computes it.

    Activations stay in fp32, while the weights, whose bytes set the speed, may be 16-bit.
    """

    def __init__(self, layers: list[Linear], compiled: bool) -> None:
        self.matrix = torch.cat([layer.weight for layer in layers]) if len(layers) > 1 else layers[0].weight.data
        self.bias = None if layers[0].bias is None else torch.cat([layer.bias for layer in layers]).float()
        self.sizes, self.dtype = [layer.out_features for layer in layers], self.matrix.dtype
        self.native = self.dtype == torch.float32 or (CPU_BF16 and self.dtype == torch.bfloat16)
        self.tiled = ONEDNN and self.native and not compiled
        if self.tiled:  # laid out once, in the order in which oneDNN reads it
            self.matrix = torch.ops.mkldnn._reorder_linear_weight(self.matrix)

    def whole(self, x: Tensor) -> Tensor:
        if self.tiled:
            y = torch.ops.mkldnn._linear_pointwise.default(x.to(self.dtype), self.matrix, None, "none", [], "")
        elif torch.compiler.is_compiling() and x.numel() == x.size(-1):  # becomes a loop, fused with its neighbours
            y = (x[..., None, :] * self.matrix).sum(-1)
        elif self.native or x.numel() <= 2 * x.size(-1):  # any CPU is quick at 16-bit matrix-vector products
            y = F.linear(x.to(self.dtype), self.matrix)
        else:
            y = F.linear(x, self.matrix.float())
        return y.float() if self.bias is None else y + self.bias

    def part(self, i: int, x: Tensor) -> Tensor:
        if i == 0:
            self.parts = list(self.whole(x).split_with_sizes(self.sizes, -1))
        return self.parts.pop(0)


def prepare_inference(model: Transformer, device: torch.device, compiled: bool = False) -> Transformer:
    model.eval().requires_grad_(False).to(device)
    if device.type != "cpu":
        return model
    groups = ["q_proj k_proj v_proj", "o_proj", "gate_proj up_proj", "down_proj", "gate", "lm_head"]
    for parent in [module for module in model.modules() if not isinstance(module, Linear)]:
        for names in map(str.split, groups):
            if isinstance(getattr(parent, names[0], None), Linear):
                product = CpuLinear([getattr(parent, name) for name in names], compiled)
                for i, name in enumerate(names):
                    delattr(parent, name)
                    setattr(parent, name, partial(product.part, i) if len(names) > 1 else product.whole)
    for name, weight in model.named_parameters():
        weight.data = weight.data if "embed_tokens" in name else weight.data.float()
    return model
