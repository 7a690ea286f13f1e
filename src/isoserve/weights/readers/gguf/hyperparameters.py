"""The metadata that describes a model's shape, under GGUF's names."""

from collections.abc import Collection
from typing import Annotated, Literal, Self

import msgspec

from isoserve.errors import SetupError
from isoserve.weights.fields import parse
from isoserve.weights.readers.gguf.header import Header

_Size = Annotated[int, msgspec.Meta(gt=0, le=2**20)]
_Count = Annotated[int, msgspec.Meta(ge=0, le=2**20)]
# Such a key has either one value for all the layers or a value for each.
_ByLayer = _Count | Annotated[list[_Count], msgspec.Meta(min_length=1)]


class Hyperparameters(msgspec.Struct, kw_only=True):
    """The checked values of the keys that start with the architecture's name.

    A field is its key without that name, and with underscores for dots. For example,
    `llama.attention.head_count` becomes `attention_head_count`.
    """

    architecture: str
    block_count: Annotated[int, msgspec.Meta(gt=0, le=2**12)]
    nextn_predict_layers: _Count = 0
    context_length: int
    embedding_length: _Size
    embedding_length_per_layer_input: _Count = 0
    feed_forward_length: _ByLayer = 1
    leading_dense_block_count: _Count = 0
    full_attention_interval: _Size = 4
    # None, mean, first token or last token.
    pooling_type: Literal[0, 1, 2, 3] = 0
    shortconv_l_cache: int | None = None
    embedding_scale: float | None = None
    residual_scale: float | None = None
    logit_scale: float | None = None
    final_logit_softcapping: float | None = None

    attention_head_count: _Size
    attention_head_count_kv: _ByLayer = 0
    attention_key_length: _Count = 0
    attention_value_length: _Count = 0
    attention_key_length_swa: _Count = 0
    attention_key_length_mla: _Count = 0
    attention_value_length_mla: _Count = 0
    attention_q_lora_rank: _Count = 0
    attention_kv_lora_rank: _Count = 0
    attention_layer_norm_rms_epsilon: float | None = None
    attention_layer_norm_epsilon: float | None = None
    attention_scale: float | None = None
    attention_temperature_scale: float | None = None
    attention_causal: Literal[True] = True
    attention_sliding_window: _Count = 0
    attention_sliding_window_pattern: _Size | list[bool] | None = None
    attention_rope_pattern: list[bool] | None = None
    attention_shared_kv_layers: _Count = 0
    attention_indexer_head_count: int | None = None
    attention_indexer_key_length: int | None = None
    attention_indexer_top_k: int | None = None
    attention_indexer_types: list[bool] | None = None

    rope_dimension_count: _Count = 0
    rope_freq_base: float = 10000.0
    rope_freq_base_swa: float | None = None
    rope_scaling_type: Literal["none", "linear", "yarn", "longrope"] = "none"
    rope_scaling_factor: float | None = None
    rope_scaling_original_context_length: int | None = None
    rope_scaling_finetuned: bool = False
    rope_scaling_attn_factor: float | None = None
    rope_scaling_yarn_attn_factor: float | None = None
    rope_scaling_yarn_beta_fast: float | None = None
    rope_scaling_yarn_beta_slow: float | None = None
    rope_scaling_yarn_log_multiplier: float = 0.0
    rope_scaling_yarn_truncate: bool | None = None

    expert_count: _Count = 0
    expert_used_count: _Count = 0
    expert_feed_forward_length: _Count = 0
    expert_shared_count: _Count = 0
    expert_shared_feed_forward_length: _Count = 0
    expert_group_count: _Count = 1
    expert_group_used_count: _Count = 1
    expert_weights_scale: float = 1.0
    expert_weights_norm: bool = False
    moe_latent_size: int | None = None

    ssm_conv_kernel: int | None = None
    ssm_state_size: _Size = 1
    ssm_group_count: _Size = 1
    ssm_inner_size: _Size = 1
    # This is the number of a recurrent layer's heads.
    ssm_time_step_rank: _Size = 1

    @classmethod
    def read(cls, header: Header, supported: Collection[str]) -> Self:
        name = header.metadata.get("general.architecture")
        if not isinstance(name, str) or name not in supported:
            raise SetupError(
                f"The GGUF architecture {name!r:.100} isn't supported; use one of {', '.join(supported)}."
            )
        own = (key for key in header.metadata if key.startswith(f"{name}."))
        fields = {key.removeprefix(f"{name}.").replace(".", "_"): header.metadata[key] for key in own}
        return parse(fields | {"architecture": name}, cls, "GGUF file's metadata", "download it again")

    @property
    def num_layers(self) -> int:
        """The number of layers that run. The file's multi-token prediction layers come after them."""
        return self.block_count - self.nextn_predict_layers

    @property
    def head_size(self) -> int:
        return self.attention_key_length or max(1, self.embedding_length // self.attention_head_count)

    @property
    def norm_epsilon(self) -> float | None:
        return self.attention_layer_norm_rms_epsilon or self.attention_layer_norm_epsilon

    def by_layer(self, value: int | list[int]) -> list[int]:
        """Return a `_ByLayer` field's value for each layer that runs."""
        return value[: self.num_layers] if isinstance(value, list) else [value] * self.num_layers
