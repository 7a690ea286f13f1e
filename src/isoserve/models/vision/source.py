"""Finds a model's vision tower, and loads it. `ModelSource` has one of these if the model can read images."""

import copy
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from isoserve.backends.base import Backend, MatrixBackend
from isoserve.backends.images import Rows, Work
from isoserve.backends.operations import Linear
from isoserve.backends.shards import ALONE
from isoserve.backends.stored import Dtype
from isoserve.errors import SetupError
from isoserve.models.llama import Llama
from isoserve.models.vision.base import Tower, normalized_pixels
from isoserve.models.vision.gemma4 import Gemma4Tower
from isoserve.models.vision.pixtral import PixtralTower
from isoserve.models.vision.qwen import Qwen3VlTower, Qwen25VlTower, Qwen35Tower
from isoserve.models.vision.siglip import Gemma3Tower, Idefics3Tower
from isoserve.request import PromptImage, VisionInfo
from isoserve.weights.loader import Loader
from isoserve.weights.memory_estimator import MemoryEstimator, NominalBackend
from isoserve.weights.quantization.base import Scheme
from isoserve.weights.readers.base import Reader, Tensors
from isoserve.weights.readers.synthetic import RandomTensors

# By the whole model's `model_type`.
TOWERS: dict[str, type[Tower]] = {
    "idefics3": Idefics3Tower,
    "qwen2_5_vl": Qwen25VlTower,
    "qwen3_vl": Qwen3VlTower,
    "qwen3_vl_moe": Qwen3VlTower,
    "qwen3_5": Qwen35Tower,
    "qwen3_5_moe": Qwen35Tower,
    "gemma3": Gemma3Tower,
    "gemma4": Gemma4Tower,
    "mistral3": PixtralTower,
}
IMAGE_CACHE_BYTES = 256 * 2**20
"""How much the engine keeps of the tower's latest results."""
# Memory is set aside for the activations of an image with this many patches.
_USUAL_PATCHES = 4096


@dataclass(frozen=True)
class _Undivided:
    """A back end that holds every matrix whole, whatever its rank."""

    backend: MatrixBackend[Any]
    shard = ALONE

    def linear(self, parts: Sequence[Any], format: Any, **options: Any) -> Linear:
        options["split"] = "whole"
        return self.backend.linear(parts, format, **options)


class TowerSource:
    """A tower whose weights have not been read yet. They stay in the model's dtype under `--quantization`."""

    def __init__(
        self, fields: dict[str, Any], text: dict[str, Any], body: Llama, reader: Reader, needs_weights: bool
    ) -> None:
        self.tower = tower = TOWERS[fields["model_type"]](fields, text, body.config.hidden_size)
        if tower.inputs.num_levels > body.config.num_hidden_layers:
            raise SetupError("The text model has too few layers for its tower; repair config.json.")
        self._tensors: Tensors = (
            reader.open_tensors(tower.rename, tower.head_dim) if needs_weights else RandomTensors()
        )
        self.info: VisionInfo | None = None
        self.weight_bytes = 0

    def estimate_bytes(self, dtype: Dtype) -> int:
        """Return the most that the weights can take, with the activations and the cache of results."""
        estimator = MemoryEstimator(NominalBackend(), dtype, dtype)
        copy.copy(self.tower).load(estimator)
        return estimator.bytes + 4 * _USUAL_PATCHES * self.tower.patch_width + IMAGE_CACHE_BYTES

    def load(self, backend: Backend, dtype: Dtype, scheme: Scheme | None) -> None:
        """Put the weights on the device, and set `info`."""
        loader = Loader(self._tensors, _Undivided(backend), dtype, dtype=dtype, scheme=scheme)
        self.tower.load(loader)
        identity = f"{self.tower.identity} {dtype} {self._tensors.finish()}"
        self.info = VisionInfo(
            self.tower.shape, hashlib.sha256(identity.encode()).hexdigest()[:16], self.tower.max_tokens
        )
        self.weight_bytes, self._operations = loader.bytes, backend.tower_operations()

    def encode(self, image: PromptImage) -> Work[Rows]:
        return self.tower.encode(self._operations, normalized_pixels(image))
