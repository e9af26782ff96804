"""Runs the trainer's CUDA path without a GPU, on tensors that have a device and a shape but no memory.

The `Cuda` device, Megatron-Core and autograd are the real ones, and torch checks each operator's devices, shapes and
precisions. No kernel runs, and of a Triton kernel's launch only the devices are checked. Integer and boolean tensors
also have real values on the host, so that the sizes which the trainer reads back are consistent. All ranks are taken to
hold the same batch, and the experts to be evenly loaded.

`install` changes the process for good, so it needs one of its own, which must leave by `os._exit`.
"""

import contextlib
import ctypes
import traceback
import types
import weakref
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import torch
import triton
from torch._C._distributed_c10d import FakeWork
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, in_kernel_invocation_manager
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from transformers import masking_utils

aten = torch.ops.aten
ROOT = str(Path(__file__).parents[2])
WITH_VALUES = (torch.bool, torch.int32, torch.int64)
# On a GPU these add into their result in its own precision, one element at a time. All but `index_put` use atomics.
ACCUMULATING = {"index_add", "index_reduce", "scatter_add", "scatter_reduce", "index_put", "_index_put_impl", "put"}
DEVICE, META = torch.ops.prim.device.default, torch.device("meta")
SELF = object()
DATA_DEPENDENT = (aten._local_scalar_dense.default, aten.equal.default)


@dataclass(frozen=True)
class _Shape:
    size: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor):
        return cls(tensor.shape, tensor.stride(), tensor.dtype, tensor.device)


class FakeGpu(TorchDispatchMode):
    """Runs operators that involve only the host for real, and all others on fake tensors."""

    def __init__(self):
        super().__init__()
        self.fake = FakeTensorMode(allow_non_fake_inputs=True)
        self._sizes, self._values = {}, {}  # by storage
        self._results = {}  # by call: the shapes of new tensors, or SELF for an operator that works in place
        self.held = self.peak = 0  # in bytes
        self.faults = set()
        self.waits = 0  # blocking reads of a value by the host
        self.shape_from_neighbour = None  # what another pipeline stage announces
        self.observer = lambda operator, args, kwargs, outputs: None  # sees each operator and launch on the GPU

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator is DEVICE:  # C++ asks this several times for each operator
            return META if self.fake.in_kernel_invocation else args[0].fake_device
        kwargs = kwargs or {}
        if kwargs.get("pin_memory"):
            kwargs = kwargs | {"pin_memory": False}
        tensors = _tensors((*args, *kwargs.values()))
        fakes = [tensor for tensor in tensors if isinstance(tensor, FakeTensor)]
        if operator.namespace == "c10d":
            return self._collective(operator, args, tensors)
        target = kwargs.get("device")
        if not fakes and (target is None or target.type != "cuda"):
            return operator(*args, **kwargs)
        if operator is aten.copy_.default and not isinstance(args[0], FakeTensor):
            self.waits += not (len(args) > 2 and args[2])
            return args[0].copy_(self.values(args[1])) if args[0].dtype in WITH_VALUES else args[0]
        if operator in DATA_DEPENDENT or (target is not None and target.type == "cpu"):
            self.waits += not kwargs.get("non_blocking")
            return operator(*tree_map_only(FakeTensor, self.values, args), **kwargs)
        self._check_sum(operator, args, kwargs)
        result = self._run(operator, args, kwargs, fakes)
        if not operator.is_view:
            outputs = _tensors([result])
            self.observer(operator, args, kwargs, outputs)
            for tensor in outputs:
                self._track(tensor)
            self.peak = max(self.peak, self.held + _workspace(operator, args))
            if any(tensor.dtype in WITH_VALUES for tensor in outputs):
                self._compute_values(operator, args, kwargs, outputs)
        return result

    def launch(self, kernel, args, kwargs):
        """Take the launch of a Triton kernel."""
        if not all(isinstance(tensor, FakeTensor) for tensor in _tensors((*args, *kwargs.values()))):
            self._fault(f"{kernel.__name__} is given a host tensor")
        self.observer(kernel, args, kwargs, [])

    def _run(self, operator, args, kwargs, fakes):
        """Run an operator on fake tensors. FakeTensorMode is slow, so it sees each kind of call only once."""
        if operator.is_view and fakes:
            with in_kernel_invocation_manager(self.fake):
                result = operator(*args, **kwargs)
            return _mapped(lambda view: FakeTensor(self.fake, view, fakes[0].fake_device), result)
        call = (operator, _described(args), _described(list(kwargs.items())))
        if call in self._results:
            known = self._results[call]
            return args[0] if known is SELF else _mapped(self._new_tensor, known)
        with self.fake:
            result = operator(*args, **kwargs)
        outputs, inputs = _tensors([result]), {tensor.untyped_storage()._cdata for tensor in fakes}
        if fakes and result is args[0] and torch.Tag.inplace_view not in operator.tags:
            self._results[call] = SELF
        elif all(each.is_cuda and each.untyped_storage()._cdata not in inputs for each in outputs):
            self._results[call] = _mapped(_Shape.of, result)
        return result

    def _new_tensor(self, like):
        meta = torch.empty_strided(like.size, like.stride, dtype=like.dtype, device=META)
        return FakeTensor(self.fake, meta, like.device)

    def values(self, tensor):
        """Return a host tensor with a fake one's values. Floating-point tensors are all ones."""
        if tensor.dtype not in WITH_VALUES:
            return torch.ones((), dtype=tensor.dtype).expand(tensor.shape)
        storage = tensor.untyped_storage()
        if storage._cdata not in self._values:
            self._values[storage._cdata] = torch.zeros(storage.nbytes(), dtype=torch.uint8).untyped_storage()
        place = (self._values[storage._cdata], tensor.storage_offset(), tensor.shape, tensor.stride())
        return torch.empty(0, dtype=tensor.dtype).set_(*place)

    def _compute_values(self, operator, args, kwargs, outputs):
        if operator is aten.topk.default:  # the router's choices go round the experts
            chosen = torch.arange(outputs[1].numel()).view(outputs[1].shape) % args[0].shape[-1]
            self.values(outputs[1]).copy_(chosen)
        elif "empty" not in operator.__name__ and "embedding_bag" not in operator.__name__:
            args, kwargs = tree_map_only(FakeTensor, self.values, (args, kwargs))
            real = operator(*args, **kwargs | ({"device": torch.device("cpu")} if "device" in kwargs else {}))
            for output, values in zip(outputs, _tensors([real]), strict=True):
                if output.dtype in WITH_VALUES:
                    self.values(output).copy_(values)

    def _track(self, tensor):
        storage = tensor.untyped_storage()
        if storage._cdata not in self._sizes:
            self._sizes[storage._cdata] = 0
            weakref.finalize(storage, self._free, storage._cdata)
        self.resized(storage._cdata, storage.nbytes())

    def resized(self, storage, size):
        if storage in self._sizes:
            self.held += size - self._sizes[storage]
            self._sizes[storage] = size
            self.peak = max(self.peak, self.held)

    def _free(self, storage):
        self.held -= self._sizes.pop(storage)
        self._values.pop(storage, None)

    def _check_sum(self, operator, args, kwargs):
        name = operator.overloadpacket.__name__.rstrip("_")
        accumulates = "put" not in name or kwargs.get("accumulate", len(args) > 3 and args[3])
        if name in ACCUMULATING and accumulates and args[0].dtype.itemsize == 2:
            self._fault(f"{name} sums in {args[0].dtype}")

    def _collective(self, operator, args, tensors):
        """Every group here would be NCCL's. The other ranks answer as this one would."""
        name = operator.overloadpacket.__name__
        if not all(isinstance(tensor, FakeTensor) for tensor in tensors):
            self._fault(f"{name} is given a host tensor")
        elif name == "_allgather_base_" and args[0].dtype in WITH_VALUES:
            self.values(args[0]).view(-1, args[1].numel()).copy_(self.values(args[1]).flatten())
        elif name == "recv_" and tensors[0].dtype in WITH_VALUES:
            self.values(tensors[0]).copy_(torch.tensor(self.shape_from_neighbour))
        work = FakeWork().boxed()
        return work if len(operator._schema.returns) == 1 else (args[0], work)

    def _fault(self, what):
        node = torch._C._current_autograd_node()
        ours = [frame for frame in traceback.extract_stack() if frame.filename.startswith(f"{ROOT}/trainer/")]
        self.faults.add(f"{what}, in {node.name() if node else ours[-1].name if ours else 'the test'}")


def _workspace(operator, args):
    """Return the bytes that a kernel allocates for itself. Only those of FlashAttention 2's backward pass are known.

    By its source, it sums the queries' gradient in float32, and with grouped queries it first writes the gradients of
    keys and values for each query head.
    """
    if operator.overloadpacket.__name__ != "_varlen_attn_backward":
        return 0
    query, key = args[1:3]
    groups = query.shape[1] // key.shape[1]
    return 4 * query.numel() + (2 * groups * key.nbytes if groups > 1 else 0)


def _described(value):
    """Return all that an operator's checks and the shapes of its results can depend on."""
    if isinstance(value, list | tuple):
        return tuple(map(_described, value))
    return _Shape.of(value) if isinstance(value, torch.Tensor) else (type(value), value)


def _mapped(function, result):
    if isinstance(result, list | tuple):
        return type(result)([_mapped(function, each) for each in result])
    return function(result) if isinstance(result, torch.Tensor | _Shape) else result


def _tensors(values):
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += _tensors(value)
    return found


class _Inert(contextlib.nullcontext):
    """A stream or an event, where all work is already in order."""

    def __init__(self, *args, **kwargs):
        super().__init__()

    def __getattr__(self, name):
        return _Inert


def _answer(value):
    return lambda *args, **kwargs: value  # a function of its own each time, since dynamo refuses duplicates


def _flash(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, enable_gqa=False):
    """Stand in for `scaled_dot_product_attention`, which chooses its flash kernel only if it finds a real GPU."""
    assert attn_mask is None, "the flash kernel takes no mask"
    return aten._scaled_dot_product_flash_attention(query, key, value, dropout_p, is_causal, scale=scale)[0]


def _deny_primary_contexts():
    """Make torch's C++ say that no GPU has a context yet. Autograd asks before each backward pass.

    There is no setting for this, so `hasPrimaryContext` is replaced in a copy of the virtual table of `CUDAHooks`.
    """
    find = ctypes.CDLL(str(Path(torch.__file__).with_name("lib") / "libtorch_cpu.so"))._ZN2at6detail12getCUDAHooksEv
    find.restype = ctypes.POINTER(ctypes.c_void_p)
    hooks, before, entries = find(), 2, 128  # the table is preceded by an offset and the class's type
    table = (ctypes.c_void_p * entries).from_buffer_copy(ctypes.string_at(hooks[0] - 8 * before, 8 * entries))
    deny = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_void_p, ctypes.c_int8)(_answer(False))
    # In AcceleratorHooksInterface.h it follows the destructor, which has two entries, `isBuilt` and `isAvailable`.
    table[before + 4] = ctypes.cast(deny, ctypes.c_void_p)
    hooks[0] = ctypes.addressof(table) + 8 * before
    return table, deny


def install():
    """Return the dispatch mode, which is now active, and a `Cuda` device. Call it before importing Megatron-Core."""
    from trainer import devices

    gpu = FakeGpu()
    gpu.hooks = _deny_primary_contexts()  # which must stay alive
    torch._C._ensureCUDADeviceGuardSet()
    torch._C._set_only_lift_cpu_tensors(True)  # or `torch.tensor` would copy to the GPU below the dispatcher
    torch.autograd.set_multithreading_enabled(False)
    address = {"pci_domain_id": 0, "pci_bus_id": 0, "pci_device_id": 0}
    properties = types.SimpleNamespace(
        name="Made-up", major=9, minor=0, total_memory=80 << 30, multi_processor_count=132, **address
    )
    answers = {"current_device": 0, "get_device_properties": properties, "get_device_capability": (9, 0)}
    answers |= {"is_current_stream_capturing": False, "get_rng_state": torch.get_rng_state()}
    answers |= dict.fromkeys(("_lazy_init", "set_device", "synchronize", "empty_cache", "manual_seed", "set_rng_state"))
    answers |= dict.fromkeys(("stream", "current_stream", "default_stream"), _Inert())
    for name, value in answers.items():
        setattr(torch.cuda, name, _answer(value))
    torch.cuda.random.get_rng_state = _answer(torch.get_rng_state())
    torch.cuda.Stream, torch.cuda.Event = (type(name, (_Inert,), {}) for name in ("Stream", "Event"))
    torch.Tensor.record_stream = _answer(None)
    resize = torch.UntypedStorage.resize_  # FSDP2 frees and refills its parameters this way, below the dispatcher
    torch.UntypedStorage.resize_ = lambda storage, size: gpu.resized(storage._cdata, size) or resize(storage, size)
    triton.JITFunction.run = lambda kernel, *args, grid, warmup, **kwargs: gpu.launch(kernel, args, kwargs)
    torch.nn.functional.scaled_dot_product_attention = _flash
    # transformers cannot read from fake positions that they are one sequence, and would build a mask.
    masking_utils.find_packed_sequence_indices = _answer(None)
    FakeTensor.tolist = lambda tensor: tensor.cpu().tolist()
    # Libraries must go on finding no GPU, or they would load the driver.
    with mock.patch.multiple(torch.cuda, is_available=_answer(True), device_count=_answer(1)):
        device = devices.select("cuda")
    device.load_flash = None  # FlashAttention 4 needs the driver
    return gpu, device
