"""Finds a model's vision tower, and loads it."""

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

# The keys are the `model_type` of the whole model, and not that of its text model.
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
"""The size of the engine's cache of image embeddings, which vLLM calls the encoder cache."""
# Memory is set aside for the activations of an image with this many patches.
_USUAL_PATCHES = 4096


@dataclass(frozen=True)
class _Unsharded:
    """A back end that holds every matrix whole, whatever its rank."""

    backend: MatrixBackend[Any]
    shard = ALONE

    def linear(self, parts: Sequence[Any], format: Any, **options: Any) -> Linear:
        options["split"] = "whole"
        return self.backend.linear(parts, format, **options)


class TowerSource:
    """Builds, loads and runs a tower. `ModelSource` has one if the model can read images.

    The weights are not read until `load`. `--quantization` doesn't apply to them.
    """

    def __init__(
        self, fields: dict[str, Any], text: dict[str, Any], body: Llama, reader: Reader, needs_weights: bool
    ) -> None:
        self.tower = tower = TOWERS[fields["model_type"]](fields, text, body.config.hidden_size)
        if tower.inputs.num_levels > body.config.num_hidden_layers:
            raise SetupError("The text model has too few layers for its tower; repair config.json.")
        self.tensors: Tensors = (
            reader.open_tensors(tower.rename, tower.head_dim) if needs_weights else RandomTensors()
        )
        self.info: VisionInfo | None = None
        self.weight_bytes, self.loaded, self._unloaded_tower = 0, False, copy.copy(tower)

    def estimate_bytes(self, dtype: Dtype) -> int:
        """Estimate the memory for the weights, a usual image's activations and the cache of embeddings."""
        estimator = MemoryEstimator(NominalBackend(), dtype, dtype)
        copy.copy(self.tower).load(estimator)
        return estimator.bytes + 4 * _USUAL_PATCHES * self.tower.patch_width + IMAGE_CACHE_BYTES

    def unload(self) -> None:
        self.tower, self.loaded = copy.copy(self._unloaded_tower), False

    def load(self, backend: Backend, tensors: Tensors, dtype: Dtype, scheme: Scheme | None) -> None:
        """Put these weights on the device, and set `info`."""
        # The tower's memory is then apart from the text model's, so either can be freed without the other.
        backend.release_unused()
        loader = Loader(tensors, _Unsharded(backend), dtype, dtype=dtype, scheme=scheme)
        self.tower.load(loader)
        identity = f"{self.tower.identity} {dtype} {tensors.finish()}"
        self.info = VisionInfo(
            self.tower.shape, hashlib.sha256(identity.encode()).hexdigest()[:16], self.tower.max_tokens
        )
        self.weight_bytes, self._operations = loader.bytes, backend.tower_operations()
        self.loaded = True

    def encode(self, image: PromptImage) -> Work[Rows]:
        return self.tower.encode(self._operations, normalized_pixels(image))
