"""What suits this machine: the device, the precision and the micro-batch."""

import ctypes
import gc
import os
import platform
import shutil
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from llamalet.cli import WORLD, UserError, note, require
from llamalet.model import ModelConfig

X86 = platform.machine().lower() in ("x86_64", "amd64")
ONEDNN = X86 and hasattr(torch.ops.mkldnn, "_reorder_linear_weight")
AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
# On other CPUs, bf16 matrix products are 8 times slower than fp32 ones.
CPU_BF16 = ONEDNN and AVX512 and getattr(torch.cpu, "_is_avx512_bf16_supported", bool)()
GLIBC = platform.libc_ver()[0] == "glibc"


def has_fbgemm() -> bool:
    built_in = "fbgemm" in torch.backends.quantized.supported_engines
    return ONEDNN and built_in and hasattr(torch.ops.quantized, "linear_dynamic_fp16")


# Without bf16, this library's kernel for fp16 weights decodes twice as fast as any other.
FBGEMM = not CPU_BF16 and has_fbgemm()


def pick_device(name: str = "auto", index: int = 0, compile: bool = False) -> torch.device:
    if name == "auto" and torch.cuda.is_available():
        name = "cuda"
    elif name == "auto":
        if shutil.which("nvidia-smi"):
            note(f"torch {torch.__version__} cannot use this machine's GPU: see pytorch.org")
        name = "mps" if torch.backends.mps.is_available() and WORLD == 1 else "cpu"  # as gloo needs
    try:
        device = torch.empty(0, device=f"cuda:{index}" if name == "cuda" else name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0][:200]
        raise UserError(f"device {name} cannot be used ({reason}): try auto or cpu") from None
    if device.type == "cuda":
        torch.cuda.set_device(device)
        # cuDNN's attention builds a plan for each shape, and with a mask can give NaN gradients.
        torch.backends.cuda.enable_cudnn_sdp(False)
    if compile and device.type == "cpu":
        compilers = [os.environ.get("CXX", "g++"), "clang++", "cl"]
        require(any(map(shutil.which, compilers)), "compile needs a C++ compiler: install one")
    return device


def pick_dtype(
    name: str, device: torch.device, config: ModelConfig, decoding: bool = False, new: bool = False
) -> torch.dtype:
    """For training, the precision of the arithmetic; for `decoding`, that of the weights too."""
    if name != "auto":
        return getattr(torch, name)
    if device.type == "cuda":  # is_bf16_supported() would count emulation
        return torch.bfloat16 if torch.cuda.get_device_capability(device)[0] >= 8 else torch.float16
    # A narrow model spends more on conversions than it saves, unless all its weights are trained
    # on full batches, as a `new` one's are.
    wide = config.hidden_size >= 64 if new else config.hidden_size > 256
    if device.type == "cpu" and wide and (CPU_BF16 or (ONEDNN and decoding)):
        return torch.bfloat16
    return torch.float32


def autocast(device: torch.device, dtype: torch.dtype) -> AbstractContextManager:
    return nullcontext() if dtype == torch.float32 else torch.autocast(device.type, dtype)


def arithmetic_for(x: Tensor) -> torch.dtype:
    """The type in which a linear layer would multiply x."""
    kind = x.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype


def is_native(dtype: torch.dtype) -> bool:
    """Whether this CPU multiplies matrices of that type at full speed."""
    return dtype == torch.float32 or (dtype == torch.bfloat16 and CPU_BF16)


def narrow(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Convert a matrix. Tuning moves most weights by less than half a bf16 step, so rounding to the
    nearest would put them back. With dithered rounding, the change survives on average."""
    if (weight.dtype, dtype) != (torch.float32, torch.bfloat16):
        return weight.to(dtype)
    rows, columns = (torch.arange(n, device=weight.device) for n in weight.shape[-2:])
    result = torch.empty_like(weight, dtype=torch.int16)
    for start in range(0, len(rows), 512):  # which bounds the copies
        part = slice(start, start + 512)
        dither = (rows[part, None] * 49471).short() + (columns * 40503).short()  # even over 16 bits
        bits = weight.view(torch.int32)[..., part, :] + dither
        result[..., part, :] = bits.add_(2**15).bitwise_right_shift_(16)
    return result.view(dtype)


def total_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    if not hasattr(os, "sysconf"):  # Windows
        return 2**40
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def micro_tokens(device: torch.device, config: ModelConfig, packed: bool) -> int:
    """Enough to keep the device busy, in about 1 GB of activations or a third of a GPU's memory."""
    bytes_per_token = 100 * config.num_hidden_layers * config.hidden_size + 8 * config.vocab_size
    if device.type == "cuda":
        most = 8192 if packed else 32768  # a packed row's mask grows by the square
        return max(256, min(most, total_memory(device) // 3 // bytes_per_token))
    # In bf16, a pass through a deep model costs about 150 tokens' time by itself.
    room = 1_400_000_000 if packed and CPU_BF16 else 850_000_000
    return max(256, min(2048, room // bytes_per_token))


def decoding_rows(device: torch.device, config: ModelConfig, length: int) -> int:
    """How many replies to write at once: their cache takes 1 GB, or a quarter of a GPU's memory."""
    bytes_per_token = 4 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    room = total_memory(device) // 4 if device.type == "cuda" else 10**9
    return max(1, min(256, room // (bytes_per_token * length)))


def keep_memory() -> None:
    """Tune the whole process for tensors. Commands and train() do this; importing never does."""
    for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):  # a kernel each shape
        os.environ.setdefault(cache, "128")
    if GLIBC:  # reuse what tensors free: getting fresh pages can be a third of a step
        ctypes.CDLL(None).mallopt(-4, 0)  # M_MMAP_MAX: large blocks too come from the heap
        ctypes.CDLL(None).mallopt(-1, 2**31 - 1)  # M_TRIM_THRESHOLD


def release_memory() -> None:
    """Hand back what training has freed, which malloc was told to keep."""
    gc.collect()
    trim_memory()


def trim_memory() -> None:
    if GLIBC:
        ctypes.CDLL(None).malloc_trim(0)
