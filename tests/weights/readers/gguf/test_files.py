"""GGUF files load as they are, in every type, and a broken one gets a clear refusal."""

import hashlib
import random
import struct
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest

from isoserve import LLM, SamplingParams
from isoserve.backends.cpu.kernels import supported
from isoserve.cli import main
from isoserve.config import Config
from isoserve.errors import SetupError
from isoserve.models.source import ModelSource
from isoserve.processing.model_text import ModelText
from isoserve.weights.readers.gguf.header import read_header
from isoserve.weights.readers.gguf.location import find_gguf
from support.driver import all_scores, start
from support.gguf_files import KERNEL_TYPES, write_gguf
from support.toys import tokens

PROMPT = tokens(40)
MIXED = ("Q6_K", "Q4_K", "Q5_0", "F16", "Q8_0", "IQ4_XS", "Q4_1")
# The logits of `test_digests`. They are part of the arithmetic `cpu-1`.
DIGESTS = {
    "Q4_K": "236b6685ac77", "Q5_K": "5022da379eab", "Q6_K": "dde9aaca88c5", "Q8_0": "e6284cefcf67",
    "Q4_0": "ffd638f1c8ad", "Q4_1": "ee23f2f36010", "Q5_0": "902f66a88469", "Q5_1": "151c3836f73d",
    "IQ4_NL": "1955a25bef91", "IQ4_XS": "4a215f74766d", "MXFP4": "54b1cb714694",
}  # fmt: skip


def logits(model, **settings):
    return all_scores(start(str(model), logprobs_mode="raw_logits", **settings), PROMPT)


@pytest.mark.parametrize("kind", [*KERNEL_TYPES, "F32", "F16", "BF16", "TQ2_0", "mixed"])
def test_weights_decode_as_in_the_gguf_package(tmp_path, kind, caplog):
    file = write_gguf(tmp_path / "m.gguf", *MIXED if kind == "mixed" else [kind], source=tmp_path / "source")
    expected = logits(tmp_path / "source", dtype="float32")
    assert np.array_equal(logits(file, dtype="float32"), expected)
    # The integer kernels round only the inputs.
    assert np.abs(logits(file) - expected).mean() < 0.06 * np.abs(expected).mean()
    assert ("TQ2_0 has no kernel" in caplog.text) == (kind == "TQ2_0")


@pytest.mark.parametrize("instruction_set", supported())
@pytest.mark.parametrize("kind", KERNEL_TYPES)
def test_digests(tmp_path, monkeypatch, kind, instruction_set):
    monkeypatch.setenv("ISOSERVE_ISA", instruction_set)
    digest = hashlib.sha256(logits(write_gguf(tmp_path / "m.gguf", kind)).tobytes()).hexdigest()[:12]
    assert digest == DIGESTS[kind]


def test_mixed_types_give_the_same_bits_in_any_chunks_and_on_any_ranks(tmp_path):
    file = write_gguf(tmp_path / "m.gguf", *MIXED)
    cold = logits(file)
    for settings in (
        {"max_num_batched_tokens": 3, "max_num_seqs": 1},
        {"threads": 5},
        {"tensor_parallel_size": 3},
    ):
        assert np.array_equal(logits(file, **settings), cold), settings


@pytest.mark.parametrize("kind", ["Q4_K", "Q6_K", "Q8_0", "MXFP4"])
def test_weights_keep_their_size_and_inspect_knows_it(tmp_path, kind):
    file = write_gguf(tmp_path / "m.gguf", kind)
    size = sum(entry.size for entry in read_header([Path(file)]).entries.values())
    estimate = ModelSource(file, None, {}, Config(model=file), fetch=False).estimate_memory().bytes
    assert start(file).info.weight_bytes < 1.15 * size and size <= estimate < 1.1 * size


def test_the_file_alone_gives_the_tokenizer_template_ends_and_defaults(tmp_path, tiny_model):
    file = write_gguf(tmp_path / "m.gguf", "Q8_0")
    llm = LLM(file)
    [result] = llm.chat([{"role": "user", "content": "hi"}], SamplingParams(max_tokens=1), use_tqdm=False)
    assert result.prompt_token_ids == [257, 256, 259] and llm.get_tokenizer().encode("hi") == [257, 256]
    assert llm.get_default_sampling_params().temperature == 0.6
    assert start(file).info.eos_token_ids == (258, 259)
    own = LLM(file, tokenizer=tiny_model).get_tokenizer()
    assert own.get_vocab() == LLM(tiny_model).get_tokenizer().get_vocab()


def test_a_sentencepiece_vocabulary_merges_by_score(tmp_path):
    pieces = {"<unk>": 0, "<s>": 0, "\u2581": -9, "a": -9, "b": -9, "\u2581a": -2, "ab": -1, "<0x21>": 0}
    own = {
        "model": "llama",
        "tokens": list(pieces),
        "scores": list(map(float, pieces.values())),
        "bos_token_id": 1,
    }
    own["token_type"] = [2, 3, 1, 1, 1, 1, 1, 6]
    file = write_gguf(
        tmp_path / "m.gguf", "Q8_0", metadata={f"tokenizer.ggml.{key}": own[key] for key in own}
    )
    tokenizer = ModelText(Config(model=file)).tokenizer
    assert tokenizer.encode("ab a!", True) == [1, 2, 6, 5, 7] and tokenizer.decode([2, 6, 5, 7]) == "ab a!"


def test_a_file_that_names_its_pooling_embeds(tmp_path):
    file = write_gguf(tmp_path / "m.gguf", "Q8_0", metadata={"llama.pooling_type": 1})
    assert start(file).info.pooling.mode == "mean"


def test_a_split_file_and_a_folder_are_the_same_model(tmp_path):
    whole = start(write_gguf(tmp_path / "whole.gguf", "Q4_0")).info.fingerprint
    (folder := tmp_path / "parts").mkdir()
    write_gguf(folder / "m-Q4_0.gguf", "Q4_0", split_max_tensors=5)
    (folder / "mmproj-F16.gguf").touch()
    parts = sorted(folder.glob("m-*"))
    assert {start(str(name)).info.fingerprint for name in (*parts[:2], folder, f"{folder}:q4_0")} == {whole}
    write_gguf(folder / "m-Q8_0.gguf", "Q8_0")
    with pytest.raises(SetupError, match=r"several GGUF models.*m-Q8_0\.gguf"):
        start(str(folder))
    parts[1].unlink()
    with pytest.raises(SetupError, match="00002-of-00003"):
        start(str(parts[0]))


def test_a_hub_id_with_a_type_downloads_only_that_file(tmp_path, monkeypatch):
    listing = ["m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf", "m-BF16.gguf", "mmproj-F16.gguf", "README.md"]
    listing += [f"F16/m-F16-0000{part}-of-00002.gguf" for part in (1, 2)]
    asked = []
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda *_, **__: listing)
    monkeypatch.setattr(
        huggingface_hub,
        "snapshot_download",
        lambda _, **options: asked.append(options["allow_patterns"]) or tmp_path,
    )
    assert find_gguf("a/b:Q4_K_M", None, Config(model="")) == [tmp_path / listing[0]]
    assert find_gguf("a/b:f16", None, Config(model="")) == [tmp_path / name for name in listing[5:]]
    assert asked == [["m-Q4_K_M.gguf"], ["F16/m-F16-*-of-00002.gguf"]]
    listing.append("another-model-Q4_K_M.gguf")
    with pytest.raises(SetupError, match="several GGUF models"):
        find_gguf("a/b:Q4_K_M", None, Config(model=""))
    with pytest.raises(SetupError, match=r"no GGUF file of the type Q2_K.*m-BF16"):
        find_gguf("a/b:Q2_K", None, Config(model=""))


@pytest.mark.parametrize("name", ["./m.gguf", "m.GGUF", "models/m.gguf", "/no/such", "../none:Q8_0", "a/b/c"])
def test_a_missing_path_is_reported_as_a_path(name, capsys):
    assert main(["inspect", name]) == 1
    assert "doesn't exist" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"tokenizer.ggml.pre": "new-rule"}, "'new-rule'.*set tokenizer"),
        ({"tokenizer.ggml.merges": ["h x"]}, "tokenizer is broken"),
        ({"general.architecture": "rwkv7"}, "'rwkv7'"),
        ({"llama.attention.head_count": 0}, "attention_head_count"),
        ({"llama.attention.causal": False}, "attention_causal"),
        ({"llama.feed_forward_length": 256}, "ffn_gate.weight' has shape"),
        ({"llama.block_count": 2}, r"layers\.1\."),
    ],
)
def test_metadata_that_cannot_be_honoured_is_refused_by_name(tmp_path, metadata, message):
    with pytest.raises(SetupError, match=message):
        LLM(write_gguf(tmp_path / "m.gguf", "Q8_0", metadata=metadata))


def test_a_damaged_file_loads_or_is_refused_and_never_crashes(tmp_path):
    file = Path(write_gguf(tmp_path / "m.gguf", *MIXED))
    whole, draw, refused = file.read_bytes(), random.Random(0), 0
    header_bytes = min(entry.offset for entry in read_header([file]).entries.values())
    # The vocabulary fills the middle of the header, and damage there says little.
    places = [*range(520), *range(header_bytes - 1000, header_bytes)]
    for trial in range(400):
        at = draw.choice(places)
        damage = draw.choice(
            [draw.randbytes(1), struct.pack("<Q", 2 ** draw.randrange(64)), b"\xff" * 8, bytes(4)]
        )
        if trial % 10:
            file.write_bytes(whole[:at] + damage + whole[at + len(damage) :])
        else:
            # Every tenth trial cuts the file short instead.
            file.write_bytes(whole[: draw.choice([at, 99 * at])])
        try:
            start(str(file), max_model_len=64)
        except SetupError:
            refused += 1
    assert 250 < refused < 400
