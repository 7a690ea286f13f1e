"""SigLIP, which reads squares of one size, as Idefics3 (SmolVLM) and Gemma 3 use it."""

import math
from typing import Any, Literal

import msgspec

from isoserve.backends.images import Rows, TowerOperations, Work
from isoserve.errors import SetupError
from isoserve.models.base import Size, parse
from isoserve.models.encoder import ACTIVATIONS, ActivationName, Epsilon
from isoserve.models.layers.encoder_attention import EncoderAttention
from isoserve.models.layers.mlp import Mlp
from isoserve.models.vision.base import Tower
from isoserve.models.vision.layers import Depth, Side, TowerLayer, check_heads
from isoserve.models.vision.patches import average_squares, cut_patches, in_squares
from isoserve.request import ImageShape
from isoserve.weights.identity import config_identity
from isoserve.weights.loader import Loader


class SiglipConfig(msgspec.Struct):
    hidden_size: Size = 768
    intermediate_size: Size = 3072
    num_hidden_layers: Depth = 12
    num_attention_heads: Size = 12
    num_channels: Literal[3] = 3
    image_size: Side = 224
    patch_size: Side = 16
    hidden_act: ActivationName = "gelu_pytorch_tanh"
    layer_norm_eps: Epsilon = 1e-6

    def __post_init__(self) -> None:
        check_heads(self.hidden_size, self.num_attention_heads, 1)
        if self.image_size % self.patch_size:
            raise ValueError("patch_size must divide image_size")


class Siglip(Tower):
    """The SigLIP encoder. A subclass joins each square of `merge` by `merge` patches into one token."""

    def _configure(self, kind: str, config: SiglipConfig, merge: int, text_width: int) -> None:
        self.config, self.merge, self.text_width = config, merge, text_width
        self.side = config.image_size // config.patch_size
        if not merge or self.side % merge:
            raise SetupError("The tower's patches don't divide into its tokens; repair config.json.")
        self.head_dim = config.hidden_size // config.num_attention_heads
        self.identity = f"{config_identity(config, kind + '_vision')} {merge}"
        self.shape = ImageShape(kind, config.patch_size, merge, config.image_size)
        self.max_tokens = (self.side // merge) ** 2
        self.patch_width = 10 * config.hidden_size

    def _load_layer(self, loader: Loader, name: str) -> TowerLayer:
        config, width = self.config, self.config.hidden_size
        return TowerLayer(
            loader.layer_norm(f"{name}.layer_norm1", width, config.layer_norm_eps),
            EncoderAttention(
                loader, f"{name}.self_attn", ("q_proj", "k_proj", "v_proj"), "out_proj",
                width=width, heads=config.num_attention_heads, bias=True,
            ),
            loader.layer_norm(f"{name}.layer_norm2", width, config.layer_norm_eps),
            Mlp(
                loader, f"{name}.mlp", width=width, inner=config.intermediate_size, bias=True,
                activation=ACTIVATIONS[config.hidden_act], names=("fc1", "fc2"),
            ),
        )  # fmt: skip

    def load(self, loader: Loader) -> None:
        config, width, size = self.config, self.config.hidden_size, self.config.patch_size
        self.patch_embedding = loader.convolution(
            "embeddings.patch_embedding", width, 3, size, size, bias=True
        )
        self.positions = loader.vector("embeddings.position_embedding.weight", self.side**2, width)
        self.layers = [
            self._load_layer(loader, f"encoder.layers.{i}") for i in range(config.num_hidden_layers)
        ]
        self.norm = loader.layer_norm("post_layernorm", width, config.layer_norm_eps)

    def _encode_patches(self, ops: TowerOperations, pixels: Rows) -> Work[Rows]:
        patches = cut_patches(pixels, self.config.patch_size)
        positions = self.positions.reshape(self.side**2, -1)
        x = ops.linear(patches, self.patch_embedding, residual=positions)
        for layer in self.layers:
            x = yield from layer(ops, x)
        return ops.normalize(x, self.norm)


class _Idefics3VisionConfig(SiglipConfig):
    hidden_size: Size = 1152
    num_attention_heads: Size = 16
    patch_size: Side = 32


class _Idefics3Config(msgspec.Struct):
    vision_config: _Idefics3VisionConfig
    scale_factor: Side = 2


class Idefics3Tower(Siglip):
    """A token is the projection of its patches side by side, which transformers calls a pixel shuffle."""

    prefix = r"model\.(vision_model|connector)\."

    def __init__(self, fields: dict[str, Any], text: dict[str, Any], text_width: int) -> None:
        config = parse(fields, _Idefics3Config)
        self._configure("idefics3", config.vision_config, config.scale_factor, text_width)

    def load(self, loader: Loader) -> None:
        super().load(loader)
        inputs = self.config.hidden_size * self.merge**2
        self.projection = loader.linear({"modality_projection.proj": self.text_width}, inputs, bias=False)

    def encode(self, ops: TowerOperations, pixels: Rows) -> Work[Rows]:
        x = yield from self._encode_patches(ops, pixels)
        squares = in_squares(self.side, self.side, self.merge)
        return ops.linear(x[squares].reshape(len(squares), -1), self.projection)


class _Gemma3Config(msgspec.Struct):
    vision_config: SiglipConfig
    mm_tokens_per_image: Size = 256


class Gemma3Tower(Siglip):
    """A token is the projection of the average of its patches."""

    prefix = r"(model\.)?(vision_tower(\.vision_model)?|multi_modal_projector)\."

    def __init__(self, fields: dict[str, Any], text: dict[str, Any], text_width: int) -> None:
        config = parse(fields, _Gemma3Config)
        vision = config.vision_config
        merge = vision.image_size // vision.patch_size // math.isqrt(config.mm_tokens_per_image)
        self._configure("gemma3", vision, merge, text_width)

    def rename(self, tensor: str) -> str | None:
        name = super().rename(tensor)
        # SigLIP's own pooling head isn't used.
        if name is None or name.startswith("head."):
            return None
        return name.replace("mm_input_projection_weight", "mm_input_projection.weight")

    def load(self, loader: Loader) -> None:
        super().load(loader)
        width = self.config.hidden_size
        self.projection_norm = loader.norm("mm_soft_emb_norm", width, self.config.layer_norm_eps, offset=1)
        self.projection = loader.fuse(
            [loader.transposed_projection("mm_input_projection", self.text_width, width, bias=False)]
        )

    def encode(self, ops: TowerOperations, pixels: Rows) -> Work[Rows]:
        x = average_squares((yield from self._encode_patches(ops, pixels)), self.side, self.side, self.merge)
        return ops.linear(x, self.projection, norm=self.projection_norm)
