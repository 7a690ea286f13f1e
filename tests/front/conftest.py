import pytest

from front.everything import everything as everything
from front.harness import KEY, Server
from toys import WIDE, toy_config, write_toy


@pytest.fixture(scope="package")
def tiny(tiny_model):
    flags = f"""--served-model-name tiny alias --api-key {KEY} second-key --enable-prompt-tokens-details
        --enable-request-id-headers --enable-tokenizer-info-endpoint --root-path /proxy
        --allowed-origins ["https://app.example"] --watchdog-timeout 2"""
    with Server(tiny_model, *flags.split()) as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture(scope="package")
def narrow_model(tiny_model, tmp_path_factory):
    """A model and its flags. Its vocabulary is short, for tests in which logits would be most of the work."""
    config = toy_config(WIDE, vocab_size=1600, hidden_size=32, intermediate_size=32, head_dim=16)
    return write_toy(tmp_path_factory.mktemp("narrow"), config), "--tokenizer", tiny_model


@pytest.fixture(scope="package")
def reference_tokenizer(tiny_model):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(tiny_model)
