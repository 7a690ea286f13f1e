"""Turns a model's name into its family, its dtypes and its weights."""

import copy
import hashlib
import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, cast, get_args

import msgspec

from isoserve.backends.base import Adapter, Backend, Format, MetaBackend
from isoserve.backends.cache_layout import CacheLayout
from isoserve.backends.shards import ALONE, Shard
from isoserve.backends.stored import Array, Dtype
from isoserve.config import Config
from isoserve.errors import SetupError, reading_model
from isoserve.models.base import Model, parse
from isoserve.models.encoder import Encoder
from isoserve.models.llama import Llama
from isoserve.models.pooling.model import PoolingModel
from isoserve.models.pooling.settings import pooling_settings, split_architecture
from isoserve.models.registry import build_model
from isoserve.models.vision.source import TOWERS, TowerSource
from isoserve.weights.lora import LowRank
from isoserve.weights.lora_targets import LoraTargets
from isoserve.weights.memory_estimator import MemoryEstimator, NominalBackend
from isoserve.weights.multimodal import text_config, text_name
from isoserve.weights.readers.base import Tensors
from isoserve.weights.readers.safetensors import Checkpoint
from isoserve.weights.readers.select import choose_reader
from isoserve.weights.readers.synthetic import RandomTensors
from isoserve.weights.updates.inputs import NamedArrays
from isoserve.weights.updates.repacking import PackedMatrices, RepackingLoader
from isoserve.weights.updates.store import WeightStore

logger = logging.getLogger("isoserve")

# The format for each value of --quantization that can be applied to an unquantized checkpoint.
_ON_LOAD: dict[str, Format] = {
    "int8": "int8",
    "int8-hadamard": "int8-hadamard",
    "int4": "int4",
    "fp8": "fp8",
    "bitsandbytes": "nf4",
}
# The format whose kernels run each kind of stored code. The block formats use int4's instructions.
_KERNELS: dict[str, Format] = {"int8": "int8", "int4": "int4", "float8": "fp8", "table": "nf4"}


class _CommonFields(msgspec.Struct):
    """The fields of a config that mean the same in every family."""

    model_type: str = ""
    architectures: list[str] = []
    eos_token_id: int | list[int] = []
    dtype: str = ""
    torch_dtype: str = ""


def _overridden(fields: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Return a config with --hf-overrides applied."""
    merged = fields | overrides
    if isinstance(inner := overrides.get("text_config"), dict) and isinstance(
        fields.get("text_config"), dict
    ):
        merged["text_config"] = _overridden(fields["text_config"], inner)
    # transformers 5 keeps RoPE's base in `rope_parameters`, where it would hide an override.
    for key, kind in (("rope_theta", "full_attention"), ("rope_local_base_freq", "sliding_attention")):
        if key in overrides and isinstance(rope := merged.get("rope_parameters"), dict):
            if isinstance(rope.get(kind), dict):
                merged["rope_parameters"] = rope | {kind: rope[kind] | {"rope_theta": overrides[key]}}
            elif key == "rope_theta":
                merged["rope_parameters"] = rope | {"rope_theta": overrides[key]}
    return merged


@contextmanager
def _or_text_only(source: "ModelSource") -> Iterator[None]:
    """Go on without a tower that can't be used.

    Many checkpoints keep its config and leave out its weights.
    """
    try:
        yield
    except SetupError as error:
        logger.warning("The model will read only text, since its vision tower can't be used. %s", error)
        source.vision = None


class ModelSource:
    """A model that has been found and checked, but whose weights have not been read yet.

    Each rank has one for the model and one for its draft model. The rank sizes the KV cache with
    `estimate_memory` or `load_meta`, and then calls `load`. `isoserve inspect` stops before `load`.
    """

    @reading_model()
    def __init__(
        self,
        name: str,
        revision: str | None,
        overrides: dict[str, Any],
        config: Config,
        *,
        fetch: bool = True,
    ) -> None:
        """Without `fetch`, only the config is read, and the model's own weights can't be loaded."""
        self._config = config
        needs_weights = fetch and config.load_format != "dummy"
        reader = choose_reader(name, revision, config, needs_weights=needs_weights, check_config=build_model)
        self.name, self.folder = name, os.fsencode(reader.files.folder.resolve())
        whole = fields = _overridden(reader.read_config(), overrides)
        text = text_config(fields)
        self._multimodal = reader.hides_multimodal_wrapper or text is not None
        if text is not None:
            fields = _overridden(
                text, {k: v for k, v in overrides.items() if k not in ("architectures", "model_type")}
            )
        common = parse(fields, _CommonFields)
        self.model_type, body = common.model_type, build_model(fields)
        self.is_encoder = isinstance(body, Encoder)
        suffixes = [split_architecture(each)[1] for each in common.architectures]
        suffix = suffixes[0] if suffixes and "ForCausalLM" not in suffixes else ""
        settings = pooling_settings(config, fields, reader.files, suffix, self.is_encoder)
        self.pooler = PoolingModel(body, settings, reader.files, needs_weights) if settings else None
        self.model: Model = self.pooler or body
        self.model.fit_context(None if config.max_model_len == -1 else config.max_model_len)
        self.vision: TowerSource | None = None
        if isinstance(body, Llama) and not self.pooler and config.max_images:
            with _or_text_only(self):
                whole = reader.multimodal_config(whole)
                if whole.get("model_type") in TOWERS and isinstance(whole.get("vision_config"), dict):
                    self.vision = TowerSource(whole, fields, body, reader, needs_weights)
                    body.images = self.vision.tower.inputs
        eos = common.eos_token_id
        self.eos_token_ids = (eos,) if isinstance(eos, int) else tuple(eos)
        self.scheme = reader.scheme(fields)
        on_load = self._format_on_load()

        self._tensors: Tensors = (
            reader.open_tensors(self._rename, self.model.head_dim) if needs_weights else RandomTensors()
        )
        stored = common.dtype or common.torch_dtype or self._tensors.dtype()
        # An encoder's values are small, so as in vLLM it trades bfloat16's range for precision.
        narrows_to_float16 = self.is_encoder and stored != "bfloat16"
        automatic = "float16" if stored == "float16" or narrows_to_float16 else "bfloat16"
        self.dtype = cast(Dtype, config.dtype if config.dtype in get_args(Dtype) else automatic)
        self.format: Format = on_load or self.dtype
        cache_dtype = self.dtype if config.kv_cache_dtype == "auto" else config.kv_cache_dtype
        self.cache_layout = CacheLayout(self.model.cache_spec(), cache_dtype)

        layout = self.scheme and self.scheme.layout("model.layers.0.self_attn.o_proj")
        # This format's kernels do most of the work, so the CPU back end checks them at its start.
        self.kernels = _KERNELS.get(layout.code, "int4") if layout else self.format

        self._store = None
        if isinstance(self._tensors, Checkpoint):
            tower = cast(Checkpoint, self.vision.tensors) if self.vision else None
            self._store = WeightStore(self._tensors, self.dtype, tower)
        self._packed, self._unloaded_model = PackedMatrices(), dict(vars(self.model))
        self._shows_progress, self._loaded_digest = config.use_tqdm_on_load, ""
        self.loaded = False
        """Whether the model has its current weights on the device."""

    def estimate_memory(self, shard: Shard = ALONE) -> MemoryEstimator:
        """Count the model's parameters, and the most that one rank's weights can take on the CPU."""
        estimator = MemoryEstimator(NominalBackend(shard), self.format, self.dtype, self.scheme)
        copy.copy(self.model).load(estimator)
        return estimator

    def tower_bytes(self) -> int:
        """Estimate the vision tower's memory, which is all on rank 0, or return 0 without one."""
        return self.vision.estimate_bytes(self.dtype) if self.vision else 0

    def load_meta(self, backend: MetaBackend) -> tuple[Model, int]:
        """Return a copy of the model on a meta back end, where it can be traced, and its weights' bytes."""
        estimator = MemoryEstimator(backend, self.format, self.dtype, self.scheme)
        model = copy.copy(self.model)
        model.load(estimator)
        return model, estimator.bytes

    def _format_on_load(self) -> Format | None:
        """Return the format to which --quantization converts the weights as they load, if it does."""
        # vLLM's users name the format of a GGUF file, which may hold plain weights.
        asked = None if self._config.quantization == "gguf" else self._config.quantization
        if asked and self.scheme and asked not in self.scheme.names:
            raise SetupError(
                f"The checkpoint is already quantized with {self.scheme.names[0]}; "
                f"leave out --quantization {asked}."
            )
        if asked and not self.scheme and asked not in _ON_LOAD:
            raise SetupError(
                f"--quantization {asked} needs a checkpoint in that format; "
                f"for this one choose from {', '.join(_ON_LOAD)}."
            )
        return _ON_LOAD[asked] if asked and not self.scheme else None

    def _rename(self, name: str) -> str | None:
        """Return the model's name for a stored tensor or an adapter's module, or None if it is unused."""
        inner = text_name(name) if self._multimodal else name
        return inner and self.model.rename(inner)

    @reading_model()
    def load(self, backend: Backend) -> str:
        """Put this rank's weights on the device, and return the digest for the model's fingerprint.

        The digest covers everything that decides the logits except the arithmetic. Only the first rank's
        is complete. Every rank also gets a `partial_digest`, which must be the same on all of them.
        """
        if self.loaded:
            return self._loaded_digest
        self._tensors = self._store.tensors() if self._store else self._tensors.unread()
        tensors, fp8_cache = self._tensors, self.cache_layout.dtype == "fp8"
        loader = RepackingLoader(
            tensors, backend, self.format, self.dtype, self.scheme, fp8_cache, packed=self._packed
        )
        with tensors.loading(first_rank=backend.shard.rank == 0, progress_bar=self._shows_progress):
            self.model.load(loader)
        self._tied, self._shows_progress = loader.tied, False
        self._backend, self._lora_targets, self.weight_bytes = backend, loader.lora_targets, loader.bytes
        if self.vision and backend.shard.rank == 0:
            with _or_text_only(self):
                if not self.vision.loaded:
                    own = self._store.tower_tensors() if self._store else self.vision.tensors.unread()
                    self.vision.load(backend, own, self.dtype, self.scheme)
                self.weight_bytes += self.vision.weight_bytes
        self.partial_digest = self._digest(tensors.partial_digest())
        self._loaded_digest, self.loaded = self._digest(tensors.finish()), True
        return self._loaded_digest

    def check_files(self) -> None:
        """Raise `SetupError` if the next `load` would have to read a file that has changed."""
        if self._store and not self.loaded:
            self._store.check_files()

    def update(self, arrays: NamedArrays) -> None:
        """Replace some of the model's tensors, or none if one is bad. The next `load` applies them."""
        if self.scheme or not self._store:
            raise SetupError(
                "Only a model that was loaded from unquantized safetensors can take new weights; "
                "start from those, with --quantization if you want it."
            )
        if changed := self._store.update(arrays, self._tied):
            self._packed.forget(changed)
            if self.vision and any(map(self.vision.tower.rename, changed)):
                self.vision.unload()
            self._reset_model()

    def unload(self) -> None:
        """Drop the weights from the device. The next `load` reads them again."""
        self._packed.clear()
        if self.vision:
            self.vision.unload()
        self._reset_model()

    def _reset_model(self) -> None:
        vars(self.model).clear()
        vars(self.model).update(self._unloaded_model)
        self._lora_targets, self.loaded = LoraTargets(), False

    def _digest(self, weights: str) -> str:
        """Any change to the text that is hashed here changes released fingerprints."""
        identity = f"{self.model.identity} {self.format} {self.cache_layout.dtype} {weights}"
        if self.scheme:
            identity += f" {self.scheme.identity}"
        # On the CPU, the dtype of a Llama in int8 or int4 affects only the cache and the adapters, whose
        # own parts of the fingerprint cover it.
        integers = self._backend.arithmetic == "cpu-1" and self.format not in ("fp8", "nf4")
        if self.format != self.dtype and not (self.model_type == "llama" and integers):
            identity += f" {self.dtype}"
        return hashlib.sha256(identity.encode()).hexdigest()[:16]

    def base_weight(self, module: str, outputs: int, inputs: int) -> Array | None:
        """Return the stored embedding or output head that an adapter calls `module`, if it has this shape."""
        # Where the two are tied, the checkpoint may hold either one.
        names = [f"{each}.weight" for each in (self._rename(module), "model.embed_tokens", "lm_head")]
        with suppress(SetupError):
            if name := next((name for name in names if name in self._tensors), None):
                return cast(Array, self._tensors.read(name, outputs, inputs))
        return None

    def attach(self, factors: Mapping[str, LowRank]) -> Adapter:
        """Put a LoRA adapter on the device. The model must have been loaded."""
        modules = {name: module for name in factors if (module := self._rename(name))}
        own = {module: factors[name] for name, module in modules.items()}
        if not own:
            raise SetupError(f"The adapter changes nothing that runs, only modules such as {min(factors)!r}.")
        if len(own) < len(modules):
            raise SetupError("The adapter has two names for one module; save it again.")
        return self._backend.adapter(self._lora_targets.place(own), self.dtype)
