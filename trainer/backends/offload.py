"""Offloads tensors to host memory and restores them, so that every view of them stays valid."""

import contextlib
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from trainer.devices import Device


def storage_of(tensor: Tensor) -> int:
    """Return an id that is equal for tensors which share their storage."""
    return tensor.untyped_storage()._cdata


def _storages(tensors: Iterable[Tensor]) -> list[Tensor]:
    unique = {storage_of(tensor): tensor for tensor in tensors if tensor.numel()}
    return [tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()) for tensor in unique.values()]


class Offloadable:
    """The storages of some tensors, which can be moved off the device and back.

    With `keep=False`, offloading discards their content. The `constant` tensors move with the rest, but are copied to
    the host only once, and `copy_out` leaves them out.
    """

    def __init__(
        self, tensors: Iterable[Tensor], device: Device, *, keep: bool = True, constant: Iterable[Tensor] = ()
    ) -> None:
        self._bytes, self._constant = _storages(tensors), _storages(constant)
        self._device = device
        self._keep = keep
        self._host: list[Tensor] = []
        self._constant_host = [] if device.on_host else [device.host_buffer(v).copy_(v) for v in self._constant]
        self._parked = [torch.UntypedStorage() for _ in self._bytes + self._constant]

    @property
    def resident_bytes(self) -> int:
        return sum(view.untyped_storage().nbytes() for view in self._bytes + self._constant)

    def copy_out(self, into: list[Tensor] | None = None) -> list[Tensor]:
        """Return a copy of the content in host memory, reusing the buffers `into` if they are given."""
        copies = into or [self._device.host_buffer(view) for view in self._bytes]
        for copy, view in zip(copies, self._bytes, strict=True):
            copy.copy_(view, non_blocking=True)
        self._device.synchronize()
        return copies

    def copy_in(self, copies: list[Tensor]) -> None:
        """Overwrite the content with a result of `copy_out`."""
        for view, copy in zip(self._bytes, copies, strict=True):
            view.copy_(copy, non_blocking=True)
        self._device.synchronize()

    @contextlib.contextmanager
    def replaced(self, copies: list[Tensor]) -> Iterator[None]:
        """Replace the content with `copies` inside the block."""
        self.stash()
        self.copy_in(copies)
        try:
            yield
        finally:
            self.unstash()

    def stash(self) -> None:
        """Copy the content to host buffers. They are allocated once, because pinning memory is slow."""
        self._host = self.copy_out(self._host)

    def unstash(self) -> None:
        """Copy the stashed content back."""
        self.copy_in(self._host)

    def offload(self) -> None:
        """Free the device memory. The tensors must not be used until `restore`."""
        if self._device.on_host:
            return self._swap()
        if self._keep:
            self.stash()
        self._device.synchronize()
        for view in self._bytes + self._constant:
            view.untyped_storage().resize_(0)
        self._device.release()

    def restore(self) -> None:
        """Allocate the device memory again, and copy the content back if it was kept."""
        if self._device.on_host:
            return self._swap()
        for view, copy in zip(self._constant, self._constant_host, strict=True):
            view.untyped_storage().resize_(len(view))
            view.copy_(copy, non_blocking=True)
        for view in self._bytes:
            view.untyped_storage().resize_(len(view))
        if self._keep:
            self.unstash()

    def _swap(self) -> None:
        """On the CPU, swap each storage with an empty one, or back. Nothing needs to be copied."""
        for view, parked in zip(self._bytes + self._constant, self._parked, strict=True):
            view.untyped_storage()._swap_data_ptr_(parked)  # type: ignore[attr-defined]
