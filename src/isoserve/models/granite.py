"""Granite 3 and 4: Llama with multipliers on its embeddings, attention scores, blocks and logits."""

from dataclasses import replace
from typing import Any

import numpy as np

from isoserve.models import llama
from isoserve.models.base import Positive
from isoserve.models.layers.decoder import AttentionBlock, MlpBlock
from isoserve.weights.loader import Loader


class GraniteConfig(llama.LlamaConfig):
    embedding_multiplier: Positive = 1.0
    attention_multiplier: Positive = 1.0
    residual_multiplier: Positive = 1.0
    logits_scaling: Positive = 1.0


class Granite(llama.Llama):
    model_type, architecture = "granite", "GraniteForCausalLM"
    config_class: type[llama.LlamaConfig] = GraniteConfig
    config: GraniteConfig

    def embedding_scale(self, loader: Loader) -> float:
        return self.config.embedding_multiplier

    def load_attention(self, loader: Loader, name: str, layer: int, **options: Any) -> AttentionBlock:
        scale, residual_scale = self.config.attention_multiplier, self.config.residual_multiplier
        return super().load_attention(loader, name, layer, scale=scale, residual_scale=residual_scale)

    def load_mlp(self, loader: Loader, name: str, layer: int, **options: Any) -> MlpBlock:
        return super().load_mlp(loader, name, layer, residual_scale=self.config.residual_multiplier)

    def load(self, loader: Loader) -> None:
        super().load(loader)
        # The head is linear, so dividing the last norm's weights divides the logits.
        if self.generates:
            self.norm = replace(self.norm, weight=self.norm.weight / np.float32(self.config.logits_scaling))
