import pytest

from front.harness import KEY, Server


@pytest.fixture(scope="package")
def tiny(tiny_model):
    flags = f"""--served-model-name tiny alias --api-key {KEY} second-key --enable-prompt-tokens-details
        --enable-request-id-headers --enable-tokenizer-info-endpoint --root-path /proxy
        --allowed-origins ["https://app.example"] --watchdog-timeout 2"""
    with Server(tiny_model, *flags.split()) as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture(scope="package")
def reference_tokenizer(tiny_model):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(tiny_model)
