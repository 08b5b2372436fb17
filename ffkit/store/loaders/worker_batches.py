"""Transfer batches from DataLoader workers without exhausting file descriptors.

torch sends each tensor through shared memory, which holds a file descriptor for the tensor's lifetime. So small
tensors are sent by value, and large ones are copied once many are alive. Collation preserves a sample's class.
"""

import weakref
from typing import Any

import torch

_MAX_BY_VALUE_BYTES = 1 << 16
_BY_VALUE_DTYPES = (torch.bool, torch.uint8, torch.int64, torch.float32, torch.float64)
_MAX_SHARED_STORAGES = 64
_shared_storages: weakref.WeakSet[Any] = weakref.WeakSet()


class WorkerSample(dict[str, Any]):
    """A sample or a batch that is unpickled as a plain dict."""

    def __copy__(self) -> "WorkerSample":
        return WorkerSample(self)

    def __reduce__(self) -> tuple[Any, ...]:
        arrays = {
            key: value.numpy()
            for key, value in self.items()
            if _is_dense_cpu_tensor(value)
            and value.dtype in _BY_VALUE_DTYPES
            and value.nbytes <= _MAX_BY_VALUE_BYTES
        }
        return _restore_batch, (dict(self) | arrays, list(arrays))


def _restore_batch(batch: dict[str, Any], sent_by_value: list[str]) -> dict[str, Any]:
    for key, value in batch.items():
        if key in sent_by_value:
            batch[key] = torch.from_numpy(value)
        elif _is_dense_cpu_tensor(value) and value.is_shared():
            if len(_shared_storages) < _MAX_SHARED_STORAGES:
                _shared_storages.add(value.untyped_storage())
            else:  # the program retains its batches
                batch[key] = value.clone()
    return batch


def _is_dense_cpu_tensor(value: Any) -> bool:
    is_dense = type(value) is torch.Tensor and value.layout is torch.strided
    return is_dense and value.is_cpu and not value.requires_grad
