"""Runs Megatron-Core on the CPU by rewriting its references to CUDA as it is imported.

Only `megatron.*` is changed. torch itself stays as it is, which vLLM needs.
"""

import ast
import contextlib
import functools
import hashlib
import importlib.abc
import marshal
import os
import sys
import types
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from typing import Any

import torch

STAND_IN = "_cuda_on_cpu"


class _Inert(contextlib.AbstractContextManager[Any]):
    """A CUDA stream or event that does nothing, because work on the CPU already runs in order."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        return _Inert

    def __exit__(self, *error: object) -> None:
        pass


class _Cuda:
    """What Megatron sees as `torch.cuda`."""

    Stream = Event = stream = current_stream = default_stream = synchronize = empty_cache = set_device = _Inert
    default_generators = types.MappingProxyType(dict.fromkeys(("cpu", "meta"), torch.default_generator))
    nvtx = _Inert()
    is_available = is_current_stream_capturing = staticmethod(lambda: False)
    current_device = staticmethod(lambda: torch.get_default_device().type)  # "meta" builds a model with no memory
    manual_seed = staticmethod(torch.default_generator.manual_seed)
    get_rng_state = staticmethod(lambda *args, **kwargs: torch.get_rng_state())
    set_rng_state = staticmethod(lambda state, *args, **kwargs: torch.set_rng_state(state))

    def __getattr__(self, name: str) -> Any:
        return self if name == "random" else getattr(torch.cuda, name)


class _Rewriter(ast.NodeTransformer):
    """Replaces CUDA devices, streams and pinned memory in a module's syntax tree with their CPU equivalents."""

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        if node.attr == "cuda" and isinstance(node.value, ast.Name) and node.value.id == "torch":
            return ast.copy_location(ast.Name(STAND_IN, node.ctx), node)
        return self.generic_visit(node)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        # A comparison with "cuda" guards a GPU kernel, and must stay false.
        guards = any(_names_cuda(part) for part in ast.walk(node))
        return node if guards else self.generic_visit(node)

    def visit_Constant(self, node: ast.Constant) -> ast.AST:
        if _names_cuda(node):
            node.value = "cpu"
        elif isinstance(node.value, str) and node.value.startswith("torch.cuda.") and node.value.endswith("Tensor"):
            node.value = node.value.replace(".cuda", "")
        return node

    def visit_JoinedStr(self, node: ast.JoinedStr) -> ast.AST:
        if node.values and isinstance(node.values[0], ast.Constant) and node.values[0].value == "cuda:":
            return ast.copy_location(ast.Constant("cpu"), node)
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        method = node.func.attr if isinstance(node.func, ast.Attribute) else ""
        if method == "device" and node.args and _names_cuda(node.args[0]):
            node.args, node.keywords = node.args[:1], []
        if method in ("cuda", "pin_memory"):
            assert isinstance(node.func, ast.Attribute)
            node.func.attr, node.args, node.keywords = "cpu" if method == "cuda" else "clone", [], []
        for keyword in node.keywords:
            if keyword.arg == "pin_memory":
                keyword.value = ast.copy_location(ast.Constant(False), keyword.value)
        return self.generic_visit(node)

    def visit_ImportFrom(self, node: ast.ImportFrom) -> ast.AST | list[ast.stmt]:
        if node.module == "torch.cuda" and any(alias.name == "_lazy_call" for alias in node.names):
            return [node, ast.copy_location(ast.parse("_lazy_call = lambda call, **_: call()").body[0], node)]
        return node


def _names_cuda(node: ast.AST) -> bool:
    return isinstance(node, ast.Constant) and node.value == "cuda"


@functools.cache
def _cache_folder() -> Path:
    rules = hashlib.sha256(Path(__file__).read_bytes() + sys.version.encode()).hexdigest()[:16]
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "slurm-rl" / f"megatron-{rules}"


class _Loader(SourceFileLoader):
    def get_code(self, fullname: str) -> types.CodeType | None:
        source = self.get_data(self.path)
        if b"cuda" not in source and b"pin_memory" not in source:
            return super().get_code(fullname)
        # Rewritten bytecode must stay out of Megatron's own __pycache__, which a GPU process would read.
        cached = _cache_folder() / hashlib.sha256(self.path.encode() + source).hexdigest()
        with contextlib.suppress(OSError, EOFError, ValueError):
            return marshal.loads(cached.read_bytes())
        code = compile(_Rewriter().visit(ast.parse(source)), self.path, "exec", dont_inherit=True)
        with contextlib.suppress(OSError):
            cached.parent.mkdir(parents=True, exist_ok=True)
            draft = cached.with_suffix(f".{os.urandom(6).hex()}")
            draft.write_bytes(marshal.dumps(code))
            draft.replace(cached)
        return code

    def exec_module(self, module: types.ModuleType) -> None:
        setattr(module, STAND_IN, _Cuda())
        super().exec_module(module)
        if module.__name__ == "megatron.core.jit":
            module.disable_jit_fuser()
        if module.__name__ == "megatron.core.transformer.moe.moe_utils":  # the original converts only CUDA tensors
            module.maybe_move_tensor_to_cpu = _to_host  # type: ignore[attr-defined]


def _to_host(tensor: Any, as_numpy: bool = False, record_stream: bool = False) -> Any:
    return tensor.numpy() if as_numpy and torch.is_tensor(tensor) else tensor


class _Finder(importlib.abc.MetaPathFinder):
    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name.startswith("megatron.") else None
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(name, spec.loader.path)
        return spec


@functools.cache
def install() -> None:
    """Rewrite every `megatron.*` module that is imported from now on."""
    assert "megatron.core" not in sys.modules, "select the device before importing Megatron-Core"
    sys.meta_path.insert(0, _Finder())
