"""Decides whether a checkpoint pools and how, from the flags and from its own files."""

from typing import Annotated, Any, Literal, NamedTuple

import msgspec

from isoserve.config import Config
from isoserve.errors import SetupError
from isoserve.models.base import Size, parse
from isoserve.request import PoolingMode, PoolingTask
from isoserve.weights.locate import ModelFiles
from isoserve.weights.sentence_transformers import Pipeline, has_pooling, read_pipeline

HeadKind = Literal["embedder", "classifier", "token_classifier", "reward"]

# The ending of an architecture's name decides the head. The last four have no head that pooling uses.
SUFFIXES: dict[str, HeadKind] = {
    "ForSequenceClassification": "classifier",
    "ForTokenClassification": "token_classifier",
    "ForRewardModel": "reward",
    "ForMaskedLM": "embedder",
    "ForPreTraining": "embedder",
    "ForCausalLM": "embedder",
    "Model": "embedder",
}
_MODES: dict[str, PoolingMode] = {"CLS": "cls", "LAST": "last", "MEAN": "mean", "ALL": "all"}


class PoolerConfig(msgspec.Struct, forbid_unknown_fields=True):
    """The keys of `--pooler-config`."""

    task: PoolingTask | None = None
    pooling_type: Literal["CLS", "LAST", "MEAN", "ALL"] | None = None
    seq_pooling_type: Literal["CLS", "LAST", "MEAN"] | None = None
    tok_pooling_type: Literal["ALL"] | None = None
    use_activation: bool | None = None
    # vLLM's earlier name for `use_activation`.
    normalize: bool | None = None
    dimensions: Size | None = None
    logit_mean: float | None = None
    logit_sigma: Annotated[float, msgspec.Meta(gt=0)] | None = None
    enable_chunked_processing: Literal[False] = False

    @property
    def mode(self) -> PoolingMode | None:
        return _MODES.get(self.seq_pooling_type or self.pooling_type or "")


class HeadFields(msgspec.Struct):
    """The fields of `config.json` that describe what follows pooling."""

    id2label: dict[str, str] | None = None
    num_labels: Size | None = None
    problem_type: (
        Literal["regression", "single_label_classification", "multi_label_classification"] | None
    ) = None
    # A cross-encoder names its activation in one of these.
    sentence_transformers: dict[str, Any] = {}
    sbert_ce_default_activation_function: str | None = None
    # These five fields are vLLM's. The first makes a classifier of a language model's logits for some tokens.
    classifier_from_token: list[str] = []
    is_original_qwen3_reranker: bool = False
    method: Literal["from_2_way_softmax", "no_post_processing"] | None = None
    is_matryoshka: bool = False
    matryoshka_dimensions: list[Size] | None = None
    # Some embedders give a decoder bidirectional attention, which isn't supported.
    is_causal: Literal[True] = True


class PoolingSettings(NamedTuple):
    """All that a `PoolingModel` needs besides its body."""

    kind: HeadKind
    fields: HeadFields
    pipeline: Pipeline
    flags: PoolerConfig


def split_architecture(name: str) -> tuple[str, str]:
    """Split a name such as `BertForMaskedLM` into the family's part and the head's."""
    suffix = next((suffix for suffix in SUFFIXES if name.endswith(suffix)), "")
    return name.removesuffix(suffix), suffix


def pooling_settings(
    config: Config, fields: dict[str, Any], files: ModelFiles, suffix: str, is_encoder: bool
) -> PoolingSettings | None:
    """Return None for a model that generates. `suffix` is the head's part of the architecture's name."""
    converts = config.convert in ("embed", "classify")
    must_pool = is_encoder or suffix not in ("ForCausalLM", "")
    if config.runner == "generate" and (must_pool or converts):
        raise SetupError("A model that embeds or classifies can't generate; remove --runner generate.")
    stored_mode = fields.get("gguf_pooling_type")
    may_pool = config.runner != "generate"
    pools = may_pool and (
        must_pool or converts or config.runner == "pooling" or stored_mode or has_pooling(files)
    )
    if not pools:
        if config.pooler_config:
            raise SetupError("--pooler-config needs a model that pools; add --runner pooling.")
        return None
    kind = SUFFIXES.get(suffix, "embedder")
    if config.convert == "embed":
        kind = "embedder"
    elif config.convert == "classify" and kind == "embedder":
        kind = "classifier"
    try:
        flags = msgspec.convert(
            {"pooling_type": stored_mode} | config.pooler_config, PoolerConfig, strict=False
        )
    except msgspec.ValidationError as error:
        raise SetupError(
            f"--pooler-config is not valid ({error}); its keys are "
            f"{', '.join(PoolerConfig.__struct_fields__)}."
        ) from error
    if kind == "embedder" and (flags.logit_mean or flags.logit_sigma):
        raise SetupError("An embedder has no logits; remove logit_mean and logit_sigma from --pooler-config.")
    return PoolingSettings(kind, parse(fields, HeadFields), read_pipeline(files), flags)
