"""What a model asks of a back end: the operations of a forward pass, and the values that they take."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from isoserve.backends.recurrent import RecurrentWeights

Activation = Literal[
    "none", "silu", "gelu", "gelu_erf", "quick_gelu", "clamped_silu", "relu2", "sigmoid", "tanh"
]
"""`gelu` is the tanh approximation.

`clamped_silu` is gpt-oss's gate, which also changes what it multiplies.
"""


class Tensor(Protocol):
    """A traced activation. It has a row for each of a step's tokens, or only for the logits rows."""

    @property
    def width(self) -> int: ...


class Linear(Protocol):
    """A weight matrix on the device. It carries its own format, bias and gating."""

    @property
    def bytes(self) -> int: ...


@dataclass(frozen=True)
class Concatenated:
    """A `Linear` whose parts differ in format. They run one by one, and their outputs lie side by side."""

    parts: Sequence[Linear]
    # If this is set, the first half of the outputs gates the second.
    gate: Activation | None = None

    @property
    def bytes(self) -> int:
        return sum(part.bytes for part in self.parts)


@dataclass(frozen=True)
class Norm:
    """An RMS norm or a layer norm, usually fused into the operation that reads its result."""

    weight: NDArray[np.float32]
    epsilon: float
    # A layer norm subtracts the mean first, and may add a bias last.
    centered: bool = False
    bias: NDArray[np.float32] | None = None


@dataclass(frozen=True, kw_only=True)
class Routing:
    """How a router's logits choose and weigh `top` experts. Ties go to the lowest."""

    top: int
    # Scores are a softmax over the experts, or each one's sigmoid.
    sigmoid: bool = False
    # The bias affects which experts are chosen, but not their weights.
    bias: NDArray[np.float32] | None = None
    # Experts come only from the best `top_groups` groups. A group's score is the sum of its `group_top` best.
    groups: int = 1
    top_groups: int = 1
    group_top: int = 1
    # Whether the chosen scores are divided by their sum, before the scale.
    normalize: bool
    scale: float = 1.0
    # A further factor for each expert's weight.
    expert_scales: NDArray[np.float32] | None = None


class Operations(Protocol):
    """The `ops` that a model's `forward` calls. `Tracer` implements it for every back end.

    The calls are recorded once and replayed in each step, so a model can't branch on data. A step has a row
    for each token. Its *logits rows* are those whose logits are needed, to sample or for prompt logprobs.
    """

    def embed(
        self, table: Linear, scale: float = 1.0, *, token_types: NDArray[np.float32] | None = None
    ) -> Tensor:
        """Look up each row's token among the outputs of `table`, and multiply it by `scale`.

        With `token_types`, an id is a word plus the vocabulary's size times a type, and that type's row is
        added.
        """

    def embed_positions(self, table: NDArray[np.float32], period: int = 1) -> Tensor:
        """Give each row the row `position // period` of `table`, or the last one for a later position."""

    def place_images(self, x: Tensor, level: int) -> None:
        """Change the rows of `x` that are parts of images. `embed` gives those rows token 0.

        An image's embeddings have one or more levels side by side, each as wide as `x`. Level 0 replaces a
        row, and a later one is added to it.
        """

    def rope_cos_sin(
        self, frequencies: NDArray[np.float32], scale: float = 1.0, axes: Sequence[int] = ()
    ) -> Tensor:
        """Return RoPE's cosines and then its sines at each row's position, multiplied by `scale`.

        Attention rotates two dimensions for each frequency, from the start of a head. There may be none.
        For multimodal RoPE, `axes` says whether each frequency follows time (0), height (1) or width (2).
        """

    def linear(
        self, x: Tensor, weights: Linear, *, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        """Return `residual + weights(norm(x))`. Gated weights give `activation(gate) * up`."""

    def per_head(self, x: Tensor, weights: Sequence[Linear | None], size: int) -> Tensor:
        """Multiply each head's slice of `x` by that head's matrix, which gives `size` outputs.

        A matrix with fewer inputs than the slice reads its start. Another rank's head has None.
        """

    def add_normed(self, x: Tensor, norm: Norm, residual: Tensor) -> Tensor:
        """Return `residual + norm(x)`."""

    def columns(self, x: Tensor, *widths: int) -> list[Tensor]:
        """Return views of `x`'s first columns, cut into parts of these widths."""

    def normalize(self, x: Tensor, *norms: Norm) -> Tensor:
        """Cut each row into an equal group for each norm, and apply them. They differ only in weights."""

    def combine(
        self,
        x: Tensor,
        *,
        gate: Tensor | None = None,
        activation: Activation = "none",
        scale: float = 1.0,
        residual: Tensor | None = None,
    ) -> Tensor:
        """Return `residual + scale * (activation(gate) * x)`. A gate of one column serves the whole row."""

    def recurrence(self, x: Tensor, weights: RecurrentWeights, *, layer: int) -> Tensor:
        """Run the recurrence of this layer's `RecurrentSpec`, whose inputs are the first columns of `x`."""

    def experts(
        self,
        x: Tensor,
        logits: Tensor,
        experts: Sequence[tuple[Linear, Linear]],
        routing: Routing,
        *,
        norm: Norm | None,
        residual: Tensor | None,
    ) -> Tensor:
        """Add the routed experts' weighted results to `residual`. Each expert is `(gate_up, down)`."""

    def attention(
        self,
        qkv: Tensor | Sequence[Tensor],
        cos_sin: Tensor,
        *,
        layer: int,
        heads: int,
        scale: float,
        logits_rows_only: bool,
        norms: tuple[Norm, Norm | None] | None = None,
        cache_scales: tuple[float, float] = (1.0, 1.0),
        sinks: NDArray[np.float32] | None = None,
    ) -> Tensor:
        """Cache every row's keys and values, and then attend for all rows or only the logits rows.

        The layer's spec in the cache layout gives its window. The norms apply to each query and key
        before RoPE. An FP8 cache holds keys and values divided by `cache_scales`. A head's sink joins its
        softmax as one more score, whose value is zero.

        `qkv` is one tensor or three. A layer that shares another's cache gives only queries, and those and
        `cos_sin` may hold only the logits rows.
        """

    def latent_attention(
        self,
        queries: Tensor,
        absorbed: Tensor,
        keys: Tensor,
        cos_sin: Tensor,
        *,
        layer: int,
        heads: int,
        scale: float,
        logits_rows_only: bool,
        norm: Norm,
        interleaved: bool,
        cache_scale: float,
        mask: Tensor | None = None,
    ) -> Tensor:
        """Like `attention`, for multi-head latent attention (MLA), where all heads share one key.

        The key is a latent, which is normed and is also the value, followed by a part that takes RoPE.
        A head's query is its slice of `absorbed`, followed by the end of its slice of `queries`.
        """

    def encoder_attention(
        self,
        qkv: Tensor,
        cos_sin: Tensor | None,
        *,
        heads: int,
        scale: float,
        reach: int,
        biases: NDArray[np.float32] | None,
    ) -> Tensor:
        """Attend in both directions, with no cache. The engine then gives each input to one step, whole.

        A position sees `reach` others on each side, or all for 0. Each head has a row of `biases` for its
        scores, by the key's position less the query's: the middle one is for 0, and the outer two serve
        beyond.
        """

    def sparse_mask(
        self,
        queries: Tensor,
        keys: Tensor,
        head_weights: Tensor,
        cos_sin: Tensor,
        *,
        layer: int,
        top: int,
        norm: Norm,
        interleaved: bool,
        max_length: int,
    ) -> Tensor:
        """Run a sparse indexer, and return the `mask` for latent attention: each row's `top` best positions.

        Keys are normed, take RoPE and are cached. A position's score is the sum over the heads of
        `head_weight * max(0, query . key)`, and ties go to the lowest position.
        """

    def select_logits_rows(self, x: Tensor) -> Tensor:
        """Return only the logits rows of `x`."""

    def return_rows(self, x: Tensor) -> None:
        """End the pass without sampling. `Program.rows` then gives the logits rows of `x`."""

    def sample(self, x: Tensor, head: Linear, *, norm: Norm, logit_cap: float = 0.0) -> None:
        """End the pass: compute the logits of `x`, which holds only the logits rows, and choose tokens.

        A `logit_cap` turns each logit into `cap * tanh(logit / cap)`.
        """
