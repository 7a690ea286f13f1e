import gc
import os
import shutil
from pathlib import Path

import pytest

from toys import ODD, WIDE, toy_config, write_toy

# Only scripts/test-gpu uses a GPU. Otherwise `--device auto` is the CPU, and `--device cuda` the interpreter.
if not os.environ.get("ISOSERVE_TEST_GPU"):
    os.environ.update(CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET="1")


def pytest_collection_finish():
    # A collection that walks PyTorch and transformers takes as long as a stream that a test must interrupt.
    gc.freeze()


@pytest.fixture(scope="session")
def real_model():
    return "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="session")
def tiny_model(real_model, tmp_path_factory):
    """Random weights behind the real model's tokenizer and template."""
    from huggingface_hub import snapshot_download

    folder = tmp_path_factory.mktemp("tiny")
    names = ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "generation_config.json"]
    source = Path(snapshot_download(real_model, allow_patterns=names))
    for name in names:
        shutil.copy(source / name, folder)
    shape = dict(
        hidden_size=64, intermediate_size=128, num_attention_heads=4, num_key_value_heads=2, head_dim=16
    )
    return write_toy(folder, toy_config(shape, vocab_size=49152, max_position_embeddings=8192))


@pytest.fixture(scope="session")
def odd_model(tmp_path_factory):
    return write_toy(tmp_path_factory.mktemp("odd"), toy_config(ODD))


@pytest.fixture(scope="session")
def wide_model(tmp_path_factory):
    return write_toy(tmp_path_factory.mktemp("wide"), toy_config(WIDE))
