"""Reads new weights from numpy arrays, torch tensors or a checkpoint's folder."""

import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, cast, get_args

import numpy as np

from isoserve.backends.stored import Array, Dtype
from isoserve.errors import SetupError
from isoserve.weights.readers.safetensors import Checkpoint

NamedArrays = Iterable[tuple[str, Array]]


def from_tensors(named_tensors: Mapping[str, Any] | Iterable[tuple[str, Any]]) -> NamedArrays:
    """Yield each of the caller's tensors as it comes, so that a generator needs to hold only one."""
    if not isinstance(named_tensors, Iterable):
        raise SetupError("The weights must be a mapping from names to tensors, or pairs of the two.")
    for pair in named_tensors.items() if isinstance(named_tensors, Mapping) else named_tensors:
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)):
            raise SetupError("Each weight must be a pair of a name and a tensor.")
        yield pair[0], _as_array(*pair)


def from_folder(folder: str) -> tuple[frozenset[str], NamedArrays]:
    """Return the names and the tensors of a folder that has `model.safetensors` or its shards."""
    if "\0" in folder or not Path(folder).is_dir():
        raise SetupError(f"{folder!r:.300} is no folder on the engine's machine.")
    checkpoint = Checkpoint(Path(folder))
    if not checkpoint.entries:
        raise SetupError(f"{folder!r:.300} has no tensors; save the weights again.")

    def arrays() -> NamedArrays:
        # Nothing needs the digest of these tensors.
        with checkpoint.loading(first_rank=False, progress_bar=False):
            for name, entry in checkpoint.entries.items():
                yield name, checkpoint.read(name, *entry.shape)

    return frozenset(checkpoint.entries), arrays()


def _as_array(name: str, tensor: Any) -> Array:
    # A caller that has a torch tensor has imported torch.
    torch = sys.modules.get("torch")
    if torch and isinstance(tensor, torch.Tensor):
        dtype = _checked_dtype(name, str(tensor.dtype).removeprefix("torch."))
        try:
            plain = tensor.detach().cpu()
            values = (plain.view(torch.int16) if dtype == "bfloat16" else plain).numpy()
        except (RuntimeError, TypeError) as error:
            raise SetupError(f"Can't read {name!r} ({error}); pass a whole, dense tensor.") from error
    elif isinstance(tensor, np.ndarray):
        dtype, values = _checked_dtype(name, str(tensor.dtype)), tensor
    else:
        raise SetupError(f"{name!r} is a {type(tensor).__name__}; pass a numpy array or a torch tensor.")
    values = np.asarray(values, order="C")
    return Array(dtype, values.view(np.uint16) if dtype == "bfloat16" else values)


def _checked_dtype(name: str, dtype: str) -> Dtype:
    if dtype not in get_args(Dtype):
        raise SetupError(f"{name!r} has the type {dtype}; convert it to bfloat16, float16 or float32.")
    return cast(Dtype, dtype)
