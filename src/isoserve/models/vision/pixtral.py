"""Pixtral's tower, as Mistral Small 3 and Ministral 3 have it."""

from typing import Any, Literal

import msgspec
import numpy as np

from isoserve.backends.images import Rows, TowerOperations, Work
from isoserve.models.base import Size, parse
from isoserve.models.encoder import ACTIVATIONS, ActivationName
from isoserve.models.layers.encoder_attention import EncoderAttention
from isoserve.models.layers.mlp import GatedMlp
from isoserve.models.vision.base import Tower
from isoserve.models.vision.layers import AxialRope, Depth, Side, Theta, TowerLayer, by_slices, check_heads
from isoserve.models.vision.patches import axial_cos_sin, cut_patches, frequencies, in_squares
from isoserve.request import ImageShape
from isoserve.weights.identity import config_identity
from isoserve.weights.loader import Loader

_EPSILON = 1e-5


class _PixtralConfig(msgspec.Struct):
    hidden_size: Size = 1024
    intermediate_size: Size = 4096
    num_hidden_layers: Depth = 24
    num_attention_heads: Size = 16
    num_channels: Literal[3] = 3
    image_size: Side = 1024
    patch_size: Side = 16
    hidden_act: ActivationName = "gelu"
    rope_theta: Theta = 10000.0
    rope_parameters: AxialRope | None = None

    def __post_init__(self) -> None:
        check_heads(self.hidden_size, self.num_attention_heads)


class _Mistral3Config(msgspec.Struct):
    vision_config: _PixtralConfig
    spatial_merge_size: Side = 2
    projector_hidden_act: ActivationName = "gelu"
    multimodal_projector_bias: bool = False
    vision_feature_layer: Literal[-1] = -1


class PixtralTower(Tower):
    prefix = r"(model\.)?(vision_tower|multi_modal_projector)\."

    def __init__(self, fields: dict[str, Any], text: dict[str, Any], text_width: int) -> None:
        self.outer_config, self.text_width = parse(fields, _Mistral3Config), text_width
        self.config = config = self.outer_config.vision_config
        self.text_epsilon = text.get("rms_norm_eps") or 1e-6
        self.head_dim = config.hidden_size // config.num_attention_heads
        self.identity = config_identity(self.outer_config, "mistral3_vision")
        self.shape = ImageShape(
            "pixtral", config.patch_size, self.outer_config.spatial_merge_size, config.image_size
        )
        self.patch_width = 10 * config.hidden_size

    def _load_layer(self, loader: Loader, name: str) -> TowerLayer:
        config, width = self.config, self.config.hidden_size
        return TowerLayer(
            loader.norm(f"{name}.attention_norm", width, _EPSILON),
            EncoderAttention(
                loader, f"{name}.attention", ("q_proj", "k_proj", "v_proj"), "o_proj",
                width=width, heads=config.num_attention_heads, bias=False,
            ),
            loader.norm(f"{name}.ffn_norm", width, _EPSILON),
            GatedMlp(
                loader, f"{name}.feed_forward", width=width, inner=config.intermediate_size, bias=False,
                activation=ACTIVATIONS[config.hidden_act],
            ),
        )  # fmt: skip

    def load(self, loader: Loader) -> None:
        config, width, text_width = self.config, self.config.hidden_size, self.text_width
        self.patch_embedding = loader.convolution(
            "patch_conv", width, 3, config.patch_size, config.patch_size, bias=False
        )
        self.first_norm = loader.norm("ln_pre", width, _EPSILON)
        self.layers = [
            self._load_layer(loader, f"transformer.layers.{i}") for i in range(config.num_hidden_layers)
        ]
        self.norm = loader.norm("norm", width, self.text_epsilon)
        self.merger = loader.linear(
            {"patch_merger.merging_layer": width}, width * self.shape.merge_size**2, bias=False
        )
        bias = self.outer_config.multimodal_projector_bias
        activation = ACTIVATIONS[self.outer_config.projector_hidden_act]
        self.up = loader.linear({"linear_1": text_width}, width, bias=bias, activation=activation)
        self.down = loader.linear({"linear_2": text_width}, text_width, bias=bias)

    def encode(self, ops: TowerOperations, pixels: Rows) -> Work[Rows]:
        config = self.config
        height, width = (size // config.patch_size for size in pixels.shape[:2])
        rows, columns = np.divmod(np.arange(height * width), width)
        theta = (config.rope_parameters or AxialRope()).rope_theta or config.rope_theta
        # The frequencies alternate between a patch's row and its column.
        all_frequencies = frequencies(theta, self.head_dim)
        cos_sin = axial_cos_sin((rows, all_frequencies[::2]), (columns, all_frequencies[1::2]))
        x = yield from by_slices(
            lambda patches: ops.normalize(ops.linear(patches, self.patch_embedding), self.first_norm),
            cut_patches(pixels, config.patch_size),
        )
        for layer in self.layers:
            x = yield from layer(ops, x, cos_sin)
        # The merger takes each square of patches channel by channel, and not patch by patch.
        squares = ops.normalize(x, self.norm)[in_squares(height, width, self.shape.merge_size)].swapaxes(1, 2)

        def project(tokens: Rows) -> Rows:
            merged = ops.linear(tokens, self.merger)
            return ops.linear(ops.linear(merged, self.up), self.down)

        return (yield from by_slices(project, squares.reshape(len(squares), -1)))
