"""MiniMax M2: Mixtral with sigmoid routing, partial RoPE, and norms across all the heads."""

from typing import Any, Literal

from isoserve.backends.operations import Routing
from isoserve.models import llama
from isoserve.models.base import Count, Length, Size
from isoserve.models.layers.attention import AttentionNormedAcrossHeads
from isoserve.models.layers.decoder import AttentionBlock, MlpBlock
from isoserve.models.layers.moe import MixtureOfExperts
from isoserve.weights.loader import Loader


class MiniMaxM2Config(llama.LlamaConfig):
    num_key_value_heads: Size = 8
    head_dim: Size = 128
    max_position_embeddings: Length = 196608
    rotary_dim: Size | None = None
    num_local_experts: Size = 256
    num_experts_per_tok: Size = 8
    scoring_func: Literal["sigmoid"] = "sigmoid"
    use_qk_norm: Literal[True] = True
    use_routing_bias: Literal[True] = True
    sliding_window: None = None
    num_mtp_modules: Count = 0

    def moe_sizes(self) -> tuple[int, int, int]:
        return self.num_local_experts, self.num_experts_per_tok, self.intermediate_size


class MiniMaxM2(llama.Llama):
    model_type, architecture = "minimax_m2", "MiniMaxM2ForCausalLM"
    config_class = MiniMaxM2Config
    config: MiniMaxM2Config
    attention_class = AttentionNormedAcrossHeads
    default_theta = 5e6

    @property
    def default_rotary_factor(self) -> float:  # type: ignore[override]
        return (self.config.rotary_dim or self.config.head_dim) / self.config.head_dim

    def rename(self, tensor: str) -> str | None:
        return None if self.in_prediction_layer(tensor, self.config.num_mtp_modules) else tensor

    def load_attention(self, loader: Loader, name: str, layer: int, **options: Any) -> AttentionBlock:
        return super().load_attention(loader, name, layer, epsilon=self.config.rms_norm_eps)

    def load_mlp(self, loader: Loader, name: str, layer: int, **options: Any) -> MlpBlock:
        (count, top_k, inner), name = self.config.moe_sizes(), f"{name}.block_sparse_moe"
        bias = loader.vector(f"{name}.e_score_correction_bias", count)
        return MixtureOfExperts(
            loader,
            name,
            width=self.config.hidden_size,
            inner=inner,
            count=count,
            routing=Routing(top=top_k, sigmoid=True, bias=bias, normalize=True),
            names=("w1", "w3", "w2"),
        )
