"""The towers of Qwen2.5-VL, and of Qwen3-VL and Qwen3.5. They read an image whole, without tiles."""

import math
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from isoserve.backends.images import Rows, TowerOperations, Work
from isoserve.backends.operations import Norm
from isoserve.errors import SetupError
from isoserve.models.base import Count, Size, parse
from isoserve.models.encoder import ACTIVATIONS, ActivationName
from isoserve.models.layers.encoder_attention import EncoderAttention
from isoserve.models.layers.mlp import GatedMlp, Mlp
from isoserve.models.vision.base import ImageInputs, Tower
from isoserve.models.vision.layers import AxialRope, Depth, Side, TowerLayer, by_slices, check_heads
from isoserve.models.vision.patches import Indices, axial_cos_sin, cut_patches, frequencies, in_squares
from isoserve.request import ImageShape
from isoserve.weights.identity import config_identity
from isoserve.weights.loader import Loader

_EPSILON = 1e-6


class _QwenConfig(msgspec.Struct):
    """The defaults are Qwen3-VL's."""

    depth: Depth = 27
    hidden_size: Size = 1152
    intermediate_size: Size = 4304
    hidden_act: ActivationName = "gelu_pytorch_tanh"
    num_heads: Size = 16
    in_channels: Literal[3] = 3
    patch_size: Side = 16
    spatial_merge_size: Side = 2
    temporal_patch_size: Side = 2
    rope_parameters: AxialRope | None = None

    def __post_init__(self) -> None:
        check_heads(self.hidden_size, self.num_heads)


class _Sections(msgspec.Struct):
    """The part of the text model's RoPE config that only images use."""

    mrope_section: Annotated[tuple[Count, ...], msgspec.Meta(min_length=3, max_length=3)] = ()


class _Merger:
    """Turns each square of patches into one token. The norm covers either a patch or the whole square."""

    def __init__(self, loader: Loader, norm: Norm, names: Sequence[str], inputs: int, outputs: int) -> None:
        self.norm, self.inputs = norm, inputs
        self.up = loader.linear({names[0]: inputs}, inputs, bias=True, activation="gelu_erf")
        self.down = loader.linear({names[1]: outputs}, inputs, bias=True)

    def __call__(self, ops: TowerOperations, x: Rows) -> Work[Rows]:
        return by_slices(
            lambda squares: ops.linear(ops.linear(ops.normalize(squares, self.norm), self.up), self.down),
            x.reshape(-1, self.inputs),
        )


class _QwenTower(Tower):
    """What Qwen's towers share. They order the patches so that those of one token are consecutive rows."""

    prefix = r"(model\.)?visual\."
    config_class: type[_QwenConfig]
    default_sections: tuple[int, ...]

    def __init__(self, fields: dict[str, Any], text: dict[str, Any], text_width: int) -> None:
        self.config = config = parse(fields["vision_config"], self.config_class)
        rope = parse(text.get("rope_scaling") or text.get("rope_parameters") or {}, _Sections)
        self.sections, self.text_width = rope.mrope_section or self.default_sections, text_width
        self.head_dim = config.hidden_size // config.num_heads
        self.merged_width = config.hidden_size * config.spatial_merge_size**2
        self.identity = f"{config_identity(config, fields['model_type'] + '_vision')} {self.sections}"
        self.shape = ImageShape("qwen", config.patch_size, config.spatial_merge_size)
        self.patch_width = 10 * config.hidden_size

    def _load_patch_embedding(self, loader: Loader, bias: bool) -> None:
        config = self.config
        kernel = 3, config.temporal_patch_size, config.patch_size, config.patch_size
        self.patch_embedding = loader.convolution("patch_embed.proj", config.hidden_size, *kernel, bias=bias)

    def _load_attention(self, loader: Loader, name: str) -> EncoderAttention:
        width, heads = self.config.hidden_size, self.config.num_heads
        return EncoderAttention(loader, f"{name}.attn", ("qkv",), "proj", width=width, heads=heads, bias=True)

    def _embed(self, ops: TowerOperations, pixels: Rows, order: Indices) -> Work[Rows]:
        """Embed the patches that `order` lists. An image is read as a video with identical frames."""

        def embed(patches: Rows) -> Rows:
            frames = patches.reshape(len(patches), 3, 1, -1).repeat(self.config.temporal_patch_size, axis=2)
            return ops.linear(frames.reshape(len(patches), -1), self.patch_embedding)

        return by_slices(embed, cut_patches(pixels, self.config.patch_size)[order])

    def _cos_sin(self, order: Indices, width: int) -> Rows:
        """Return RoPE's cos and sin for the patches that `order` lists, in a grid of this width."""
        rope = self.config.rope_parameters or AxialRope()
        axis_frequencies = frequencies(rope.rope_theta or 10000.0, self.head_dim // 2)
        return axial_cos_sin((order // width, axis_frequencies), (order % width, axis_frequencies))


class _Qwen3Config(_QwenConfig):
    num_position_embeddings: Size = 2304
    deepstack_visual_indexes: tuple[Count, ...] = (8, 16, 24)


class Qwen3VlTower(_QwenTower):
    """Qwen3-VL's tower. With DeepStack, some of its layers also feed the text model's first layers."""

    config_class = _Qwen3Config
    config: _Qwen3Config
    default_sections: tuple[int, ...] = (24, 20, 20)

    def __init__(self, fields: dict[str, Any], text: dict[str, Any], text_width: int) -> None:
        super().__init__(fields, text, text_width)
        deepstack_layers = self.config.deepstack_visual_indexes
        # The learned position embeddings form a square grid with this side.
        self.side = math.isqrt(self.config.num_position_embeddings)
        if list(deepstack_layers) != sorted(set(deepstack_layers) & set(range(self.config.depth))):
            raise SetupError(
                "deepstack_visual_indexes must name rising layers of the tower; repair config.json."
            )
        self.inputs = ImageInputs(1 + len(deepstack_layers), self.sections, interleaves_sections=True)

    def _load_merger(self, loader: Loader, name: str, norm_width: int) -> _Merger:
        norm = loader.layer_norm(f"{name}.norm", norm_width, _EPSILON)
        names = f"{name}.linear_fc1", f"{name}.linear_fc2"
        return _Merger(loader, norm, names, self.merged_width, self.text_width)

    def _load_layer(self, loader: Loader, name: str) -> TowerLayer:
        config, width = self.config, self.config.hidden_size
        attention_norm, mlp_norm = (loader.layer_norm(f"{name}.norm{i}", width, _EPSILON) for i in (1, 2))
        mlp = Mlp(
            loader, f"{name}.mlp", width=width, inner=config.intermediate_size, bias=True,
            activation=ACTIVATIONS[config.hidden_act], names=("linear_fc1", "linear_fc2"),
        )  # fmt: skip
        return TowerLayer(attention_norm, self._load_attention(loader, name), mlp_norm, mlp)

    def load(self, loader: Loader) -> None:
        config = self.config
        self._load_patch_embedding(loader, bias=True)
        self.positions = loader.vector("pos_embed.weight", self.side**2, config.hidden_size)
        self.layers = [self._load_layer(loader, f"blocks.{i}") for i in range(config.depth)]
        self.merger = self._load_merger(loader, "merger", config.hidden_size)
        self.deepstack_mergers = {
            layer: self._load_merger(loader, f"deepstack_merger_list.{i}", self.merged_width)
            for i, layer in enumerate(config.deepstack_visual_indexes)
        }

    def _interpolated_positions(self, height: int, width: int) -> Rows:
        """Resize the learned position embeddings to the grid of patches, by bilinear interpolation."""
        table = self.positions.reshape(self.side, self.side, -1)
        # Each pass interpolates along the first axis, and then swaps the axes.
        for size in (height, width):
            coordinates = np.arange(size, dtype=np.float32) * (self.side - 1) / max(1, size - 1)
            below, fraction = coordinates.astype(np.int64), (coordinates % 1)[:, None, None]
            table = table[below] * (1 - fraction) + table[np.minimum(below + 1, self.side - 1)] * fraction
            table = table.swapaxes(0, 1)
        return table.reshape(height * width, -1)

    def encode(self, ops: TowerOperations, pixels: Rows) -> Work[Rows]:
        height, width = (size // self.config.patch_size for size in pixels.shape[:2])
        order = in_squares(height, width, self.config.spatial_merge_size).ravel()
        x = (yield from self._embed(ops, pixels, order)) + self._interpolated_positions(height, width)[order]
        cos_sin, deepstack_levels = self._cos_sin(order, width), []
        for index, layer in enumerate(self.layers):
            x = yield from layer(ops, x, cos_sin)
            if index in self.deepstack_mergers:
                deepstack_levels.append((yield from self.deepstack_mergers[index](ops, x)))
        return np.hstack([(yield from self.merger(ops, x)), *deepstack_levels])


class Qwen35Tower(Qwen3VlTower):
    """Qwen3.5's tower, which is Qwen3-VL's without DeepStack."""

    default_sections = (11, 11, 10)

    def __init__(self, fields: dict[str, Any], text: dict[str, Any], text_width: int) -> None:
        without_deepstack = fields["vision_config"] | {"deepstack_visual_indexes": ()}
        super().__init__(fields | {"vision_config": without_deepstack}, text, text_width)


class _Qwen25Config(_QwenConfig):
    depth: Depth = 32
    hidden_size: Size = 3584
    intermediate_size: Size = 3420
    hidden_act: ActivationName = "silu"
    patch_size: Side = 14
    window_size: Size = 112
    fullatt_block_indexes: tuple[Count, ...] = (7, 15, 23, 31)


class Qwen25VlTower(_QwenTower):
    """Qwen2.5-VL's tower. Most of its layers attend within square windows."""

    config_class = _Qwen25Config
    config: _Qwen25Config
    default_sections = (16, 24, 24)

    def __init__(self, fields: dict[str, Any], text: dict[str, Any], text_width: int) -> None:
        super().__init__(fields, text, text_width)
        self.inputs = ImageInputs(rope_sections=self.sections)
        # The side of a window, in tokens.
        self.window_side = max(1, self.config.window_size // self.shape.token_size)

    def _load_layer(self, loader: Loader, name: str) -> TowerLayer:
        config, width = self.config, self.config.hidden_size
        attention_norm, mlp_norm = (loader.norm(f"{name}.norm{i}", width, _EPSILON) for i in (1, 2))
        inner, activation = config.intermediate_size, ACTIVATIONS[config.hidden_act]
        mlp = GatedMlp(loader, f"{name}.mlp", width=width, inner=inner, bias=True, activation=activation)
        return TowerLayer(attention_norm, self._load_attention(loader, name), mlp_norm, mlp)

    def load(self, loader: Loader) -> None:
        self._load_patch_embedding(loader, bias=False)
        self.layers = [self._load_layer(loader, f"blocks.{i}") for i in range(self.config.depth)]
        norm = loader.norm("merger.ln_q", self.config.hidden_size, _EPSILON)
        names = "merger.mlp.0", "merger.mlp.2"
        self.merger = _Merger(loader, norm, names, self.merged_width, self.text_width)

    def encode(self, ops: TowerOperations, pixels: Rows) -> Work[Rows]:
        merge = self.config.spatial_merge_size
        height, width = (size // self.config.patch_size for size in pixels.shape[:2])
        squares = in_squares(height, width, merge)
        # Sort the tokens by their windows, so that each window's patches are one run of rows.
        rows, columns = np.divmod(np.arange(len(squares)), width // merge)
        window_of_token = rows // self.window_side * width + columns // self.window_side
        token_order = np.argsort(window_of_token, kind="stable")
        _, tokens_per_window = np.unique(window_of_token, return_counts=True)
        windows = (tokens_per_window * merge**2).tolist()
        order = squares[token_order].ravel()
        x = yield from self._embed(ops, pixels, order)
        cos_sin = self._cos_sin(order, width)
        for index, layer in enumerate(self.layers):
            x = yield from layer(
                ops, x, cos_sin, () if index in self.config.fullatt_block_indexes else windows
            )
        merged = yield from self.merger(ops, x)
        # Put the tokens back in reading order.
        return merged[np.argsort(token_order)]
