"""A family's body with a pooling head in place of its language head."""

import copy
import re

import numpy as np
import tokenizers

from isoserve.backends.cache_layout import LayerSpec
from isoserve.backends.operations import Operations
from isoserve.errors import SetupError
from isoserve.models.encoder import Encoder
from isoserve.models.llama import Llama
from isoserve.models.pooling import head
from isoserve.models.pooling.settings import PoolingSettings
from isoserve.request import Pooling, PoolingInfo, PoolingMode, PoolingTask
from isoserve.weights.loader import Loader
from isoserve.weights.locate import ModelFiles
from isoserve.weights.readers.base import Tensors
from isoserve.weights.readers.safetensors import SINGLE, Checkpoint
from isoserve.weights.readers.synthetic import RandomTensors

# The keys are PyTorch's class names, as sentence-transformers stores them.
_ACTIVATIONS: dict[str, head.HeadLayer] = {
    "Identity": head.identity,
    "Tanh": head.tanh,
    "Sigmoid": head.sigmoid,
    "ReLU": head.relu,
    "GELU": head.gelu,
    "SiLU": head.silu,
}
_ACTIVATION_BY_PROBLEM_TYPE: dict[str | None, head.HeadLayer] = {
    "regression": head.identity,
    "single_label_classification": head.softmax,
    "multi_label_classification": head.sigmoid,
}
_HEAD_TENSORS = re.compile(r"(score|classifier|pre_classifier)\.")


def _activation(name: object) -> head.HeadLayer:
    if (activation := _ACTIVATIONS.get(str(name).rpartition(".")[2])) is None:
        raise SetupError(
            f"The activation {name!r:.200} isn't supported; use one of {', '.join(_ACTIVATIONS)}."
        )
    return activation


class PoolingModel:
    """An embedder, a reranker or a classifier. It implements `Model`, and `ModelSource` makes it.

    Its program returns the body's hidden rows. The engine pools those, and passes the result to `finish`.
    """

    def __init__(
        self, body: Encoder | Llama, settings: PoolingSettings, files: ModelFiles, has_weights: bool
    ) -> None:
        self.body, self._settings, self._classifies = body, settings, settings.kind != "embedder"
        if isinstance(body, Llama):
            body.generates = False
        self.vocab_size, self.head_dim, self.row_width = body.vocab_size, body.head_dim, body.row_width
        self.max_length = body.max_length
        self._label_tokens = self._find_label_tokens(files) if has_weights and self._classifies else []
        self._labels = self._label_names()
        self._dense: list[head.HeadLayer] = []
        self._dense_digests: list[str] = []
        width = len(self._labels) or self._read_dense(files, has_weights)
        self._activation = self._last_activation()
        self.info = self._describe(width)

    @property
    def identity(self) -> str:
        info, flags = self.info, self._settings.flags
        steps = (
            self._settings.kind,
            info.mode,
            info.use_activation,
            info.dimensions,
            self._activation.__name__,
        )
        more = self._label_tokens, info.width, self._dense_digests, flags.logit_mean, flags.logit_sigma
        return f"{self.body.identity} pooling {steps} {more}"

    def _compares_two_tokens(self) -> bool:
        """Return whether the score is the difference of two tokens' logits, as in Qwen3's rerankers."""
        fields = self._settings.fields
        return fields.is_original_qwen3_reranker or fields.method == "from_2_way_softmax"

    def _find_label_tokens(self, files: ModelFiles) -> list[int]:
        """Return the ids of the tokens whose logits a language model gives as its labels' scores."""
        if not (words := self._settings.fields.classifier_from_token):
            return []
        try:
            tokenizer = tokenizers.Tokenizer.from_file(
                str(files.download(["tokenizer.json"]) / "tokenizer.json")
            )
        except Exception as error:
            raise SetupError(f"classifier_from_token needs the model's tokenizer.json ({error}).") from error
        tokens = [token for token in map(tokenizer.token_to_id, words) if token is not None]
        if len(tokens) < len(words) or max(tokens) >= self.vocab_size:
            raise SetupError(
                "classifier_from_token must list tokens of the vocabulary; check their spelling."
            )
        if self._compares_two_tokens() and len(tokens) != 2:
            raise SetupError('classifier_from_token must list two tokens, such as ["no", "yes"].')
        return tokens

    def _label_names(self) -> list[str]:
        """Return a name for each of a classifier's outputs. An embedder has none."""
        fields = self._settings.fields
        if not self._classifies:
            return []
        names = fields.id2label or {}
        count = len(fields.classifier_from_token) or fields.num_labels or len(names) or 2
        if self._settings.kind == "reward" or self._compares_two_tokens():
            count = 1
        return [names.get(str(index), f"LABEL_{index}") for index in range(count)]

    def _read_dense(self, files: ModelFiles, has_weights: bool) -> int:
        """Read the dense layers of a sentence-transformers folder, and return the last one's width."""
        width: int = self.body.config.hidden_size
        for module in self._settings.pipeline.dense:
            if module.in_features != width:
                raise SetupError(
                    f"{module.path} takes {module.in_features} values and gets {width}; repair it."
                )
            tensors: Tensors = RandomTensors()
            if has_weights:
                tensors = Checkpoint(files.download([f"{module.path}/{SINGLE}"]) / module.path)
            width = module.out_features
            weights = tensors.read_vector("linear.weight", width, module.in_features).reshape(width, -1)
            bias = tensors.read_vector("linear.bias", width) if module.bias else None
            self._dense += (
                head.Dense(np.ascontiguousarray(weights.T), bias),
                _activation(module.activation_function),
            )
            self._dense_digests += tensors.finish(), self._dense[-1].__name__
        return width

    def _last_activation(self) -> head.HeadLayer:
        """Return the function that `use_activation` turns on. For an embedder it is L2 normalization."""
        fields = self._settings.fields
        if not self._classifies:
            return head.unit_length
        named = self._settings.pipeline.activation or fields.sentence_transformers.get("activation_fn")
        if named := named or fields.sbert_ce_default_activation_function:
            return _activation(named)
        if fields.problem_type:
            return _ACTIVATION_BY_PROBLEM_TYPE[fields.problem_type]
        if self._settings.kind == "reward":
            return head.identity
        return head.sigmoid if len(self._labels) == 1 else head.softmax

    def _describe(self, width: int) -> PoolingInfo:
        body, (kind, fields, pipeline, flags) = self.body, self._settings
        default_mode: PoolingMode = "last"
        if isinstance(body, Encoder):
            default_mode = body.classifier_pooling if self._classifies else "cls"
        mode = flags.mode or pipeline.mode or default_mode
        tasks: tuple[PoolingTask, ...] = (
            ("classify", "token_classify") if self._classifies else ("embed", "token_embed")
        )
        if mode == "all" or kind in ("token_classifier", "reward"):
            # Such a model has only the task that gives a result for each token.
            tasks = tasks[1:]
        if flags.task and flags.task not in tasks:
            raise SetupError(
                f"This model can't {flags.task}; set the task in --pooler-config to {' or '.join(tasks)}."
            )
        if flags.dimensions and (self._classifies or flags.dimensions > width):
            raise SetupError(f"dimensions in --pooler-config needs an embedder, and may be at most {width}.")
        # Only a sentence-transformers folder without a Normalize module leaves its vectors as they are.
        by_default = self._classifies or pipeline.normalizes or not pipeline.mode
        choices = flags.use_activation, flags.normalize, by_default
        return PoolingInfo(
            # The task in `--pooler-config` goes first, which makes it the default.
            tasks=tuple(sorted(tasks, key=lambda task: task != flags.task)),
            mode=mode,
            width=width,
            labels=tuple(self._labels),
            use_activation=next(choice for choice in choices if choice is not None),
            dimensions=flags.dimensions,
            is_matryoshka=fields.is_matryoshka or bool(fields.matryoshka_dimensions),
            matryoshka_dimensions=tuple(fields.matryoshka_dimensions or ()),
            is_encoder=isinstance(body, Encoder),
            num_token_types=body.num_token_types if isinstance(body, Encoder) else 1,
            lowercases=pipeline.lowercases,
        )

    def cache_spec(self) -> list[LayerSpec]:
        return self.body.cache_spec()

    def fit_context(self, max_model_len: int | None) -> None:
        self.body.fit_context(max_model_len)
        # A sentence-transformers folder's length is only a default, which `--max-model-len` overrides.
        folder_length = None if max_model_len else self._settings.pipeline.max_length
        self.max_length = min(self.body.max_length, folder_length or self.body.max_length)

    def rename(self, tensor: str) -> str | None:
        if _HEAD_TENSORS.match(tensor):
            return tensor if self._classifies else None
        if tensor.startswith("lm_head."):
            return tensor if self._label_tokens else None
        if isinstance(self.body, Llama) and not tensor.startswith(("model.", "backbone.", "mtp.")):
            # A decoder that was saved without a head has no prefix.
            tensor = f"model.{tensor}"
        return self.body.rename(tensor)

    def load(self, loader: Loader) -> None:
        # The memory estimator loads a shallow copy of this model, which must not share the body.
        self.body = body = copy.copy(self.body)
        body.load(loader)
        if not self._classifies:
            self._layers = self._dense
        elif isinstance(body, Encoder):
            self._layers = body.load_classifier(
                loader, len(self._labels), self._settings.kind == "token_classifier"
            )
        else:
            self._layers = self._load_score(loader, body.config.hidden_size)

    def _load_score(self, loader: Loader, width: int) -> list[head.HeadLayer]:
        """Load a decoder's classifier."""
        if self._settings.kind == "reward":
            return [
                head.Dense.load(loader, "score.0", width, width),
                head.relu,
                head.Dense.load(loader, "score.2", 1, width),
            ]
        if not self._label_tokens:
            has_bias = "score.bias" in loader.tensors
            return [head.Dense.load(loader, "score", len(self._labels), width, bias=has_bias)]
        # The classifier is the label tokens' rows of the language head, which may be tied to the embeddings.
        name = "lm_head" if "lm_head.weight" in loader.tensors else "model.embed_tokens"
        rows = loader.matrix_rows(name, self.vocab_size, width, self._label_tokens)
        if self._compares_two_tokens():
            # The sigmoid of the difference of two logits equals their softmax.
            rows = rows[1:] - rows[:1]
        return [head.Dense(np.ascontiguousarray(rows.T))]

    def forward(self, ops: Operations) -> None:
        self.body.forward(ops)

    def finish(self, row: head.Vector, pooling: Pooling) -> head.Vector:
        """Take one pooled row through the head, and return its vector or its scores in float32."""
        flags = self._settings.flags
        for layer in self._layers:
            row = layer(row)
        if self._classifies:
            row = (row - (flags.logit_mean or 0)) / (flags.logit_sigma or 1)
        row = row[: pooling.dimensions]
        return (self._activation(row) if pooling.use_activation else row).astype(np.float32)
