"""Gemma 4's tower.

It has norms on both sides of each block, and may clamp the inputs and outputs of each matmul.
"""

import math
from typing import Any, Literal

import msgspec
import numpy as np

from isoserve.backends.images import Rows, TowerOperations, Work
from isoserve.backends.operations import Norm
from isoserve.errors import SetupError
from isoserve.models.base import Size, parse
from isoserve.models.encoder import Epsilon
from isoserve.models.vision.base import Tower
from isoserve.models.vision.layers import AxialRope, Depth, Side, by_slices
from isoserve.models.vision.patches import average_squares, axial_cos_sin, cut_patches, frequencies
from isoserve.request import ImageShape
from isoserve.weights.identity import config_identity
from isoserve.weights.loader import Loader


class _Gemma4Config(msgspec.Struct):
    hidden_size: Size = 768
    intermediate_size: Size = 3072
    num_hidden_layers: Depth = 16
    num_attention_heads: Size = 12
    num_key_value_heads: Size = 12
    head_dim: Size = 64
    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    rms_norm_eps: Epsilon = 1e-6
    rope_parameters: AxialRope | None = None
    pooling_kernel_size: Side = 3
    patch_size: Side = 16
    position_embedding_size: Size = 10240
    use_clipped_linears: bool = False
    standardize: bool = False

    def __post_init__(self) -> None:
        if self.head_dim % 4 or self.num_key_value_heads != self.num_attention_heads:
            raise ValueError("the tower needs a key for each head, and a head_dim that is a multiple of 4")


class _ClampedLinear:
    """A matmul whose inputs and outputs are clamped to the checkpoint's limits, if `clamps` is set."""

    def __init__(self, loader: Loader, name: str, outputs: int, inputs: int, clamps: bool) -> None:
        self.weights = loader.linear({f"{name}.linear": outputs}, inputs, bias=False)
        names = ("input_min", "input_max", "output_min", "output_max") if clamps else ()
        self.limits = [loader.vector(f"{name}.{limit}") for limit in names]

    def __call__(self, ops: TowerOperations, x: Rows) -> Rows:
        if not self.limits:
            return ops.linear(x, self.weights)
        input_min, input_max, output_min, output_max = self.limits
        return ops.linear(x.clip(input_min, input_max), self.weights).clip(output_min, output_max)


class _Layer:
    def __init__(self, loader: Loader, name: str, config: _Gemma4Config) -> None:
        width, inner, epsilon = config.hidden_size, config.intermediate_size, config.rms_norm_eps
        self.heads = config.num_attention_heads
        heads_width = self.heads * config.head_dim

        def linear(module: str, outputs: int, inputs: int) -> _ClampedLinear:
            return _ClampedLinear(
                loader, f"{name}.{module}_proj", outputs, inputs, config.use_clipped_linears
            )

        self.attention_norm, self.post_attention_norm, self.mlp_norm, self.post_mlp_norm = (
            loader.norm(f"{name}.{place}_layernorm", width, epsilon)
            for place in ("input", "post_attention", "pre_feedforward", "post_feedforward")
        )
        self.qkv = [linear(f"self_attn.{part}", heads_width, width) for part in "qkv"]
        self.head_norms = [
            loader.norm(f"{name}.self_attn.{part}_norm", config.head_dim, epsilon) for part in "qk"
        ]
        # The norm of the values has no weights.
        self.head_norms.append(Norm(np.ones(config.head_dim, np.float32), epsilon))
        self.output, self.down = linear("self_attn.o", width, heads_width), linear("mlp.down", width, inner)
        self.gate, self.up = linear("mlp.gate", inner, width), linear("mlp.up", inner, width)

    def _qkv(self, ops: TowerOperations, x: Rows) -> Rows:
        x = ops.normalize(x, self.attention_norm)
        queries, keys, values = (
            ops.normalize(linear(ops, x), norm)
            for linear, norm in zip(self.qkv, self.head_norms, strict=True)
        )
        # Gemma applies RoPE to each half of a head separately, while the kernel pairs dimension i with
        # i + head_dim / 2. Swapping the two middle quarters of each head gives the kernel Gemma's pairs.
        paired = (
            each.reshape(len(x), self.heads, 2, 2, -1).swapaxes(2, 3).reshape(len(x), -1)
            for each in (queries, keys)
        )
        return np.hstack([*paired, values])

    def _output_and_mlp(self, ops: TowerOperations, attended: Rows, x: Rows) -> Rows:
        x = x + ops.normalize(self.output(ops, attended), self.post_attention_norm)
        normed = ops.normalize(x, self.mlp_norm)
        hidden = ops.gate(self.gate(ops, normed), self.up(ops, normed), "gelu")
        return x + ops.normalize(self.down(ops, hidden), self.post_mlp_norm)

    def __call__(self, ops: TowerOperations, x: Rows, cos_sin: Rows) -> Work[Rows]:
        qkv = yield from by_slices(lambda rows: self._qkv(ops, rows), x)
        attended = yield from ops.attention(qkv, cos_sin, self.heads, 1.0, [len(x)])
        return (yield from by_slices(lambda *rows: self._output_and_mlp(ops, *rows), attended, x))


class Gemma4Tower(Tower):
    prefix = r"(model\.)?(vision_tower|embed_vision)\."
    max_tokens = 1120

    def __init__(self, fields: dict[str, Any], text: dict[str, Any], text_width: int) -> None:
        self.config = config = parse(fields["vision_config"], _Gemma4Config)
        # An image's tokens must get the padding token's per-layer embeddings, and `embed` always gives them
        # those of token 0.
        if text.get("pad_token_id"):
            raise SetupError("Gemma 4's tower needs a pad_token_id of 0; repair config.json.")
        self.head_dim, self.text_width = config.head_dim, text_width
        self.identity = config_identity(config, "gemma4_vision")
        longest_side = config.position_embedding_size * config.patch_size
        self.shape = ImageShape("gemma4", config.patch_size, config.pooling_kernel_size, longest_side)
        self.patch_width = 10 * config.hidden_size

    def load(self, loader: Loader) -> None:
        config, width = self.config, self.config.hidden_size
        self.patch_embedding = loader.linear(
            {"patch_embedder.input_proj": width}, 3 * config.patch_size**2, bias=False
        )
        self.positions = loader.vector(
            "patch_embedder.position_embedding_table", 2, config.position_embedding_size, width
        )
        self.layers = [_Layer(loader, f"encoder.layers.{i}", config) for i in range(config.num_hidden_layers)]
        if config.standardize:
            self.bias, self.scale = loader.vector("std_bias", width), loader.vector("std_scale", width)
        self.norm = Norm(np.ones(width, np.float32), config.rms_norm_eps)
        self.projection = loader.linear({"embedding_projection": self.text_width}, width, bias=False)

    def encode(self, ops: TowerOperations, pixels: Rows) -> Work[Rows]:
        config = self.config
        height, width = (size // config.patch_size for size in pixels.shape[:2])
        rows, columns = np.divmod(np.arange(height * width), width)
        theta = (config.rope_parameters or AxialRope()).rope_theta or 100.0
        axis_frequencies = frequencies(theta, self.head_dim // 2)
        cos_sin = axial_cos_sin((columns, axis_frequencies), (rows, axis_frequencies))
        # The learned position embedding is the sum of one for the column and one for the row.
        by_column, by_row = self.positions.reshape(2, -1, config.hidden_size)
        # Gemma 4 itself maps the pixels from [0, 1] to [-1, 1].
        patches = cut_patches(2 * (pixels - 0.5), config.patch_size, channels_first=False)
        x = ops.linear(patches, self.patch_embedding, residual=by_column[columns] + by_row[rows])
        for layer in self.layers:
            x = yield from layer(ops, x, cos_sin)
        x = average_squares(x, height, width, config.pooling_kernel_size) * math.sqrt(config.hidden_size)
        if config.standardize:
            x = (x - self.bias) * self.scale
        return ops.linear(x, self.projection, norm=self.norm)
