"""A GPU that is not there: CPU tensors that say they are on it, and keep its rules.

It refuses what the device would: tensors of two devices in one operation, NumPy views, and on MPS
float64 and copies that do not block. It also counts kernels and waits. It cannot see faults in the
kernels themselves, in compiled code or in NCCL, and its autocast is the CPU's.
"""

from collections import Counter
from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from unittest import mock

import torch
import torch._dynamo  # or it would first be imported inside, and remember the stand-ins
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}  # these take the host's indices
WAITS = {"_local_scalar_dense", "nonzero", "equal", "_unique2", "bincount"}
NO_KERNEL = {"_unsafe_view", "empty", "empty_like", "new_empty", "empty_strided", "scalar_tensor"}
NO_KERNEL |= {"new_empty_strided", "lift_fresh", "_local_scalar_dense"}


def tensors_in(*trees):
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, Tensor)]


def storage(tensor):
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage()


def is_there(tensor):
    return getattr(storage(tensor), "is_there", False)


class Kernels(TorchDispatchMode):
    """Sees each operation, and hands the mark on from its inputs to its results."""

    def __init__(self, kind):
        super().__init__()
        self.kind = kind
        self.makes_there = False  # where tensors go that are made from nothing
        self.launched = Counter()
        self.waits = 0
        self.recording = None  # a graph's operations
        self.generator_is_stuck = False  # as after a recording that failed

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            return self.run(func, args, kwargs or {})

    def run(self, func, args, kwargs):
        if func.namespace == "aten" and func.has_kernel_for_dispatch_key(COMPOSITE):
            with self:  # inference mode shows these whole
                return func._op_dk(COMPOSITE, *args, **kwargs)
        name, inputs = func.overloadpacket.__name__, tensors_in(args, kwargs)
        there = any(map(is_there, inputs)) or (not inputs and self.makes_there)
        if there and name != "copy_":
            checked = tensors_in(args[0], args[2:]) if name in INDEXING else inputs
            strays = [t for t in checked if not is_there(t) and (t.dim() > 0 or t is args[0])]
            strays = [t for t in strays if t.dim() > 0 or name.endswith("_")]
            assert not strays, f"{name} got tensors on {self.kind} and on the CPU"
        assert not (
            there and self.generator_is_stuck and torch.Tag.nondeterministic_seeded in func.tags
        )
        result = func(*args, **kwargs)
        if self.recording is not None and not func.is_view:
            self.recording.append((func, args, kwargs, result))
        if there:
            known = {id(storage(tensor)) for tensor in inputs}
            for tensor in tensors_in(result):
                if id(storage(tensor)) not in known:
                    storage(tensor).is_there = True
                    assert self.kind != "mps" or tensor.dtype != torch.float64, "float64 on MPS"
            self.waits += name in WAITS
            if not func.is_view and name not in NO_KERNEL:
                self.launched[name] += 1 + (len(inputs) if name == "block_diag" else 0)
        return result


class Calls(TorchFunctionMode):
    """Sees each call from Python, and answers for the device."""

    def __init__(self, kernels):
        super().__init__()
        self.kernels = kernels
        self.device = torch.device(kernels.kind, 0)

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        name = getattr(func, "__name__", "")
        if name == "__get__":
            return self.attribute(func, args[0])
        there = any(map(is_there, tensors_in(args, kwargs)))
        assert not (there and name in ("numpy", "__array__")), "NumPy cannot read a device's memory"
        self.kernels.waits += there and name == "tolist"
        if name in ("to", "cpu", "type_as"):
            return self.move(name, *args, **kwargs)
        if kwargs.get("device") is not None:
            there = torch.device(kwargs["device"]).type == self.device.type
            kwargs["device"] = "cpu" if there else kwargs["device"]
        with mock.patch.object(self.kernels, "makes_there", there):
            if func is Tensor.backward:  # so that Python code in that pass is seen too
                with self:
                    gradient = torch.ones_like(args[0])
                    run = torch.autograd.graph._engine_run_backward
                    return run(args, (gradient,), False, False, (), True, True) and None
            if func is F.rms_norm and there:
                return self.as_one_kernel(func, args, kwargs)
            result = func(*args, **kwargs)
        if name in ("tensor", "as_tensor", "new_tensor") or "device" in kwargs:
            for tensor in tensors_in(result):
                storage(tensor).is_there = there
        return result

    def attribute(self, getter, tensor):
        name = getter.__self__.__name__ if hasattr(getter.__self__, "__name__") else ""
        if name in ("device", "is_cpu", "is_cuda", "is_mps") and is_there(tensor):
            return self.device if name == "device" else name == f"is_{self.device.type}"
        return getter(tensor)

    def move(self, name, x, *args, copy=False, **kwargs):
        there, dtype = False, None
        if args and isinstance(args[0], Tensor):
            there, dtype = is_there(args[0]), args[0].dtype
        elif name == "to":
            device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
            assert not (non_blocking and self.device.type == "mps"), "it may read freed memory"
            if device and device.type == "meta":
                return x.to(device, dtype)
            there = device.type == self.device.type if device else is_there(x)
        if there == is_there(x):
            return x.to(dtype or x.dtype, copy=copy)
        self.kernels.waits += not there
        with mock.patch.object(self.kernels, "makes_there", there):
            return torch.empty(x.shape, dtype=dtype or x.dtype).copy_(x)

    def as_one_kernel(self, func, args, kwargs):
        """A device has a kernel for rms_norm, and CUDA one for its gradient. The CPU has none."""
        kernels = self.kernels
        assert args[0].dtype == kwargs["weight"].dtype, "that kernel wants one type"

        def once(work):
            with mock.patch.object(kernels, "launched", Counter()):
                result = work()
            kernels.launched["rms_norm"] += 1
            return result

        class Norm(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x, weight):
                ctx.save_for_backward(x, weight)
                return once(lambda: func(x, args[1], weight, kwargs["eps"]))

            @staticmethod
            def backward(ctx, grad):
                x, weight = (tensor.detach().requires_grad_() for tensor in ctx.saved_tensors)
                with torch.enable_grad(), torch._C.DisableTorchFunction():
                    y = lambda: func(x, args[1], weight, kwargs["eps"])  # noqa: E731
                    return once(lambda: torch.autograd.grad(y(), (x, weight), grad))

        return Norm.apply(args[0], kwargs["weight"])


class Graph:
    """Replays its operations on the very tensors that it recorded, and runs no other Python."""

    def __init__(self, kernels):
        self.kernels = kernels

    def pool(self):
        return None

    def capture_begin(self, pool, capture_error_mode):
        self.operations = self.kernels.recording = []
        self.waits = self.kernels.waits
        self.random_state = torch.get_rng_state()

    def capture_end(self):
        self.kernels.recording = None
        torch.set_rng_state(self.random_state)
        self.kernels.generator_is_stuck = self.kernels.waits > self.waits
        if self.kernels.generator_is_stuck:
            raise RuntimeError("operation not permitted when stream is capturing")

    def replay(self):
        with (
            _disable_current_modes(),
            torch._C.DisableTorchFunction(),
            torch.inference_mode(),
            torch._C._DisableAutocast(),
        ):
            for func, args, kwargs, recorded in self.operations:
                results = tensors_in(func(*args, **kwargs))
                for old, new in zip(tensors_in(recorded), results, strict=True):
                    old.copy_(new.clone())


@contextmanager
def pretend(kind, capability=(9, 0)):
    """Inside, `kind` ("cuda" or "mps") works as a device. Yields the counts."""

    def on_cpu(function):
        def call(device_type="cpu", *args, **kwargs):
            return function("cpu" if device_type == kind else device_type, *args, **kwargs)

        return call

    kernels = Kernels(kind)
    stand_ins = {
        "torch.cuda.CUDAGraph": lambda: Graph(kernels),
        "torch.cuda.Stream": object,
        "torch.cuda.stream": nullcontext,
        "torch.cuda.synchronize": lambda: None,
        "torch.cuda.mem_get_info": lambda: (70 * 10**9, 80 * 10**9),
        "torch.cuda.get_rng_state": torch.get_rng_state,
        "torch.cuda.set_rng_state": torch.set_rng_state,
        "torch.autocast": on_cpu(torch.autocast),
        "torch.amp.autocast": on_cpu(torch.autocast),
        "torch.is_autocast_enabled": on_cpu(torch.is_autocast_enabled),
        "torch.get_autocast_dtype": on_cpu(torch.get_autocast_dtype),
        "torch.cuda.set_device": lambda device: None,
        "torch.cuda.get_device_capability": lambda device=None: capability,
        "torch.cuda.get_device_properties": lambda device: SimpleNamespace(total_memory=80 * 10**9),
        "torch.cuda.amp.common.amp_definitely_not_available": lambda: False,
    }
    with ExitStack() as stack:
        for name, function in stand_ins.items():
            stack.enter_context(mock.patch(name, function))
        checks = torch.utils.checkpoint._allowed_determinism_checks_to_fns
        stack.enter_context(mock.patch.dict(checks, default=lambda x: {"shape": x.shape}))
        stack.enter_context(kernels)
        stack.enter_context(Calls(kernels))
        yield kernels
