"""DistilBERT, which is BERT under other names and without token types."""

from typing import Any

from isoserve.models import bert
from isoserve.models.pooling import head

_FIELDS = {
    "hidden_size": "dim",
    "intermediate_size": "hidden_dim",
    "num_hidden_layers": "n_layers",
    "num_attention_heads": "n_heads",
    "hidden_act": "activation",
}


class DistilBert(bert.Bert):
    model_type, architecture = "distilbert", "DistilBertModel"
    prefix, unused = "distilbert", ("vocab_",)
    names = bert.LayerNames(
        layers="transformer.layer",
        qkv=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
        output="attention.out_lin",
        attention_norm="sa_layer_norm",
        mlp=("ffn.lin1", "ffn.lin2"),
        mlp_norm="output_layer_norm",
    )
    classifier = "pre_classifier", head.relu, "classifier"

    def __init__(self, fields: dict[str, Any]) -> None:
        renamed = {name: fields.get(own) for name, own in _FIELDS.items()}
        super().__init__(fields | renamed | {"type_vocab_size": 0, "layer_norm_eps": 1e-12})
