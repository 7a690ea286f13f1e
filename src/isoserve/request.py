"""What goes into the engine and what comes out. The engine trusts it: the front end validates."""

from collections.abc import Sequence
from typing import Literal

import msgspec


class Sampling(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How to choose and score tokens, with every default resolved."""

    # With the prompt, at most the context length. 0 only scores the prompt.
    max_tokens: int
    min_tokens: int = 0
    # A signed 64-bit integer.
    seed: int = 0
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: dict[int, float] = {}
    # Tokens that end the reply, EOS included. They are banned until `min_tokens`.
    stop_token_ids: tuple[int, ...] = ()
    # Banned until `min_tokens` too, though they don't end the reply: EOS under `ignore_eos`.
    ignored_eos_token_ids: tuple[int, ...] = ()
    # Some token must survive all the masks: the allowed ones, less every bad word's last
    # token, less the two lists above if `min_tokens` is set.
    allowed_token_ids: tuple[int, ...] | None = None
    bad_words: tuple[tuple[int, ...], ...] = ()
    # How many of the best tokens to report beside the chosen one: 0 to the vocabulary's size.
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    # These implement `history_penalty`. `history` has the tokens of earlier replies, each reply after a -1,
    # and each token has a weight. If the reply ends with n tokens that also occur in the history, the logit
    # of the token that followed there drops by `weight * history_curve[n - 1]`. Only the largest drop
    # applies, a longer match uses the curve's last value, and the reply's start matches a -1.
    history: tuple[int, ...] = ()
    history_weights: tuple[float, ...] = ()
    history_curve: tuple[float, ...] = ()
    # An llguidance grammar that the reply must follow. The engine must have been given a `Vocabulary`.
    grammar: str | None = None
    # The grammar starts once the reply has had one of these runs of tokens, or at once if there are none.
    grammar_after: tuple[tuple[int, ...], ...] = ()
    # Report these in place of the best tokens. Needs `logprobs`.
    logprob_token_ids: tuple[int, ...] = ()


PoolingTask = Literal["embed", "classify", "token_embed", "token_classify"]
PoolingMode = Literal["cls", "last", "mean", "mean_sqrt_len", "max", "all"]
"""How an input's rows become one. With `all` they don't, and each gives a result."""


class Pooling(msgspec.Struct, frozen=True, kw_only=True):
    """How to turn an input's rows into its result, with every default resolved."""

    mode: PoolingMode
    # How many of an embedding's first values to keep, or None for all.
    dimensions: int | None = None
    # Whether an embedding is scaled to a length of 1, and whether logits become probabilities.
    use_activation: bool = True


class PromptImage(msgspec.Struct, frozen=True, kw_only=True):
    """One input of the vision tower: a resized image, or one of the tiles that an image was cut into."""

    # Rows of red, green and blue bytes.
    pixels: bytes
    height: int
    width: int
    # The tower reads a byte as `(byte * rescale_factor - mean) / deviation`, with a mean for each colour.
    rescale_factor: float
    mean: tuple[float, float, float]
    deviation: tuple[float, float, float]
    # The SHA-256 of all the above.
    digest: bytes = b""
    # Where its tokens lie in the prompt: the start and the length of each run of them.
    runs: tuple[tuple[int, int], ...] = ()

    @property
    def start(self) -> int:
        return self.runs[0][0]

    @property
    def end(self) -> int:
        return sum(self.runs[-1])


class Request(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One sequence to continue. A request for `n` choices becomes `n` of these."""

    id: int
    prompt: list[int]
    sampling: Sampling
    priority: int = 0
    cache_salt: str | None = None
    # The digest that the engine gave when it loaded the adapter.
    adapter: str | None = None
    # After a restart, the tokens that the reply already has. The engine continues it without resending them.
    output: list[int] = []
    # An audit comes after all other requests, and neither reads nor fills the prefix cache.
    audit: bool = False
    # The choices of one client request have the same number. They get one request's share of the engine, and
    # one compilation of their grammar. None is a request on its own.
    group: int | None = None
    # Every request to a model that pools has this, and a `max_tokens` of 0.
    pooling: Pooling | None = None
    # In the order of their positions.
    images: tuple[PromptImage, ...] = ()


class Vocabulary(msgspec.Struct, frozen=True, kw_only=True):
    """What grammars need of a tokenizer."""

    # By id. It may be shorter than the model's vocabulary.
    tokens: list[bytes]
    # Text in a grammar never matches these. It names them as `<[id]>`.
    special_ids: list[int]
    # Those that may end a reply whose grammar is complete.
    eos_ids: list[int]


class Logprobs(msgspec.Struct, frozen=True, array_like=True):
    """One position: its own token, then the others asked for, which may name it again."""

    token_ids: list[int]
    values: list[float]
    ranks: list[int]


class Output(msgspec.Struct, frozen=True, omit_defaults=True):
    """What one step added to one request."""

    id: int
    token_ids: list[int] = []
    logprobs: Sequence[Logprobs] | None = None
    # `stop` means that the last token is a stop token. `error` comes with a message.
    finish_reason: Literal["stop", "length", "error"] | None = None
    error: str | None = None
    # These three are set only in a request's first output. The prompt's first token has no logprobs.
    prompt_logprobs: Sequence[Logprobs] | None = None
    cached_tokens: int | None = None
    queued_seconds: float | None = None
    # Whether the error is the request's own fault, so that trying again can't help.
    refused: bool = False
    # The result of a request that pools, as little-endian float32.
    pooled: bytes = b""


class Stats(msgspec.Struct, array_like=True):
    """The engine's load after a step, and what the step did."""

    running: int = 0
    waiting: int = 0
    cache_usage: float = 0.0
    rows: int = 0
    preemptions: int = 0
    drafts: int = 0
    draft_tokens: int = 0
    accepted_tokens: int = 0
    # The states of recurrent layers that sequences hold, and the snapshots that the prefix cache has.
    held_states: int = 0
    snapshots: int = 0


class Step(msgspec.Struct, frozen=True, array_like=True):
    """The result of one forward pass."""

    outputs: list[Output]
    stats: Stats


class RankInfo(msgspec.Struct, frozen=True, kw_only=True):
    """The resources that one rank uses."""

    instruction_set: str
    threads: int
    weight_bytes: int
    cache_bytes: int
    # The part of the cache that holds the states of recurrent layers.
    state_bytes: int = 0


class PoolingInfo(msgspec.Struct, frozen=True, kw_only=True):
    """What the front end must know of a model that pools."""

    # The first is the default.
    tasks: tuple[PoolingTask, ...]
    # The number of values in a vector, or of labels.
    width: int
    # Only a classifier has these.
    labels: tuple[str, ...]
    # The defaults for `Pooling`.
    mode: PoolingMode
    use_activation: bool
    dimensions: int | None
    # Whether a vector may be cut to its first values. If any sizes are listed, only those are allowed.
    is_matryoshka: bool
    matryoshka_dimensions: tuple[int, ...]
    is_encoder: bool
    # The engine takes a token of type `t` as its id plus `t` times the vocabulary's size.
    num_token_types: int
    lowercases: bool


class ImageShape(msgspec.Struct, frozen=True):
    """The images that a tower takes."""

    # Which of the front end's ways of resizing and marking up images it needs.
    kind: str
    patch_size: int
    # A token stands for a square with this many patches on a side.
    merge_size: int
    # The side of an image in pixels, or the longest that it may be. It is 0 if the tower sets none.
    image_size: int = 0

    @property
    def token_size(self) -> int:
        return self.patch_size * self.merge_size


class VisionInfo(msgspec.Struct, frozen=True):
    """What the front end must know of a vision tower."""

    shape: ImageShape
    digest: str
    # The most tokens that one input may have, or 0 for any number.
    max_tokens: int = 0


class EngineInfo(msgspec.Struct, frozen=True, kw_only=True):
    """Describes an engine that has started: its model, its arithmetic and its resources."""

    fingerprint: str
    vocab_size: int
    max_model_len: int
    # From `config.json`.
    eos_token_ids: tuple[int, ...]
    dtype: str
    arithmetic: str
    instruction_set: str
    # These three are sums over the ranks.
    threads: int
    weight_bytes: int
    cache_bytes: int
    # The cache has the memory for this many pages of tokens in every layer.
    pages: int
    # With recurrent layers, it also has this many states, which take this much of it.
    states: int = 0
    state_bytes: int = 0
    max_num_seqs: int = 0
    ranks: tuple[RankInfo, ...] = ()
    # None for a model that generates.
    pooling: PoolingInfo | None = None
    # None for a model that reads only text.
    vision: VisionInfo | None = None
    # Where the model and any draft model were found, by their names. See `Config.folders`.
    folders: dict[str, bytes] = {}

    def has_weights_of(self, other: "EngineInfo") -> bool:
        """Return whether two engines give the same replies, to images too."""
        return (self.fingerprint, self.vision) == (other.fingerprint, other.vision)


def reply_fingerprint(info: EngineInfo, request: Request) -> str:
    """Return the `system_fingerprint`: everything but the request's own fields that determines its reply."""
    vision = f"-vision-{info.vision.digest}" if request.images and info.vision else ""
    return info.fingerprint + vision + (f"-lora-{request.adapter}" if request.adapter else "")
