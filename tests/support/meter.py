"""Watches what torch computes and allocates, on any device."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Meter(TorchDispatchMode):
    """Counts the multiply-adds of GEMMs, and the bytes of tensors made within it."""

    def __init__(self):
        super().__init__()
        self.multiply_adds = self.bytes = self.peak = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        tensors = [t for t in tree_leaves((arguments, options)) if isinstance(t, torch.Tensor)]
        if function.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm):
            left = tensors[function.overloadpacket is torch.ops.aten.addmm]
            self.multiply_adds += result.numel() * left.shape[1]
        for made in tree_leaves(result):
            is_tensor = isinstance(made, torch.Tensor)
            has_memory = is_tensor and not made.is_meta and not made._is_zerotensor()
            storage = made.untyped_storage() if has_memory else None
            if storage is not None and all(t.untyped_storage() is not storage for t in tensors):
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, change):
        self.bytes += change
        self.peak = max(self.peak, self.bytes)
