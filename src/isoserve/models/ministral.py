"""Ministral has a window in some layers, and Ministral 3 scales its queries by position."""

from typing import Annotated, Any

import msgspec
import numpy as np

from isoserve.backends.operations import Norm, Operations, Tensor
from isoserve.errors import SetupError
from isoserve.models import llama, mistral
from isoserve.models.base import Length, Size
from isoserve.models.layers.attention import Attention
from isoserve.models.layers.decoder import AttentionBlock
from isoserve.models.layers.rope import exact_log
from isoserve.weights.loader import Loader

_DEFAULT_ROPE = {
    "rope_type": "yarn", "rope_theta": 1e6, "factor": 16, "original_max_position_embeddings": 16384,
    "mscale": 1, "mscale_all_dim": 1, "llama_4_scaling_beta": 0.1,
}  # fmt: skip
_MAX_PERIODS = 4096


class Ministral(mistral.Mistral):
    model_type, architecture = "ministral", "MinistralForCausalLM"


class Ministral3Config(mistral.MistralConfig):
    head_dim: Size = 128
    max_position_embeddings: Length = 262144
    rms_norm_eps: Annotated[float, msgspec.Meta(ge=0)] = 1e-5
    sliding_window: Length | None = None
    # `config.json` has this among RoPE's parameters.
    llama_4_scaling_beta: Annotated[float, msgspec.Meta(ge=0, le=100)] = 0.0


class PositionScaledAttention(Attention):
    """Multiplies each query by `query_scales[position // period]`."""

    divides_by_heads = False

    def __init__(
        self, loader: Loader, name: str, *, query_scales: list[float], period: int, **options: Any
    ) -> None:
        super().__init__(loader, name, **options)
        self.query_scales, self.period = np.array(query_scales, np.float32)[:, None], period

    def project(self, ops: Operations, x: Tensor, norm: Norm | None) -> list[Tensor]:
        queries, *rest = ops.columns(ops.linear(x, self.qkv, norm=norm), *self.widths)
        return [ops.combine(queries, gate=ops.embed_positions(self.query_scales, self.period)), *rest]


class Ministral3(llama.Llama):
    model_type, architecture = "ministral3", "Ministral3ForCausalLM"
    config_class = Ministral3Config
    config: Ministral3Config
    attention_class = PositionScaledAttention

    def __init__(self, fields: dict[str, Any]) -> None:
        rope = fields.get("rope_scaling") or fields.get("rope_parameters") or _DEFAULT_ROPE
        if isinstance(rope, dict):
            rope = dict(rope)
            fields = fields | {"llama_4_scaling_beta": rope.pop("llama_4_scaling_beta", None)}
        super().__init__(fields | {"rope_scaling": rope, "rope_parameters": None})

    def load_attention(self, loader: Loader, name: str, layer: int, **options: Any) -> AttentionBlock:
        period, beta = self.rope.original_max_position_embeddings, self.config.llama_4_scaling_beta
        if (periods := -(-self.context_length // period)) > _MAX_PERIODS:
            raise SetupError(
                "original_max_position_embeddings is too small for this context; lower --max-model-len."
            )
        scales = [1 + beta * exact_log(1 + index) for index in range(periods)]
        return super().load_attention(loader, name, layer, query_scales=scales, period=period)
