"""Checks against llama.cpp's converter and vocabulary files. Set LLAMA_CPP to the folder of its source."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from isoserve.processing.tokenizer.gguf import describe
from isoserve.processing.tokenizer.loading import _parse
from isoserve.weights.readers.gguf.header import read_header
from models.test_families import scores
from support import toy_families
from support.toy_families import FAMILIES, write_family

SOURCE = os.environ.get("LLAMA_CPP", "")
pytestmark = pytest.mark.skipif(not SOURCE, reason="LLAMA_CPP doesn't name llama.cpp's source.")

SEPARATOR = "\n__ggml_vocab_test__\n"
LLAMA_3 = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
NEMOTRON = {"mamba_num_heads": 4, "mamba_head_dim": 16, "rms_norm_eps": 1e-5}
# GGUF drops some settings, so these changes give each toy the values that a published model has.
# The converter doesn't know `ministral`.
CHANGES = {
    **{family: {} for family in FAMILIES if family != "ministral"},
    "mistral": {"sliding_window": None},
    "gemma3": {"num_hidden_layers": 6, "sliding_window_pattern": 6, "query_pre_attn_scalar": 34},
    "qwen3_next": {"mlp_only_layers": []},
    "nemotron_h": NEMOTRON | {"hybrid_override_pattern": "ME*ME"},
    "lfm2_moe": {"rms_norm_eps": 1e-5},
    "llama: 3": {"rope_scaling": LLAMA_3 | {"original_max_position_embeddings": 64}},
}


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    folders = {}
    for name, changes in CHANGES.items():
        folder = folders[name] = tmp_path_factory.mktemp("toy")
        write_family(folder, name.partition(":")[0], **changes)
        skips_prediction = name.startswith(("qwen3_5", "qwen3_next"))
        (folder / "flags.txt").write_text("--no-mtp" if skips_prediction else "")
        # Gemma's converter counts the tokens.
        (folder / "tokenizer.json").write_text(
            json.dumps({"model": {"vocab": [0] * 203}, "added_tokens": []})
        )
    script = Path(toy_families.__file__).with_name("convert_to_gguf.py")
    subprocess.run([sys.executable, "-P", script, SOURCE, *folders.values()], check=True, capture_output=True)
    return folders


@pytest.mark.parametrize("name", CHANGES)
def test_a_converted_model_gives_the_logprobs_of_its_source(converted, name):
    folder = converted[name]
    assert not (folder / "error.txt").exists(), (folder / "error.txt").read_text()[-230:]
    assert np.abs(scores(folder / "model.gguf") - scores(folder)).max() < 1e-4


@pytest.mark.parametrize(
    "name",
    [
        "llama-spm",
        "llama-bpe",
        "phi-3",
        "qwen2",
        "qwen35",
        "gemma-4",
        "gpt-2",
        "mpt",
        "starcoder",
        "command-r",
    ],
)
def test_a_vocabulary_gives_the_ids_that_llama_cpp_expects(name):
    file = Path(SOURCE, "models", f"ggml-vocab-{name}.gguf")
    tokenizer = _parse(describe(read_header([file])).encode())
    texts = Path(f"{file}.inp").read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)
    for text, line in zip(texts, Path(f"{file}.out").read_text().splitlines(), strict=True):
        assert tokenizer.encode(text, False) == list(map(int, line.split())), text
