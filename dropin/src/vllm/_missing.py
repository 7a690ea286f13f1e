"""Names that isoserve lacks, but that libraries import as soon as they see that vLLM is installed."""

from typing import NoReturn

FOLDER_ADVICE = "Call LLM.load_weights, or send a server's /update_weights the path of a saved checkpoint."


def missing(name: str, advice: str = "") -> type:
    """Return a class that can be imported and subclassed, and that raises an error when it is called."""

    def refuse(*arguments: object, **keywords: object) -> NoReturn:
        raise NotImplementedError(f"This vllm package is isoserve's, which has no {name}. {advice}".strip())

    return type(name.rpartition(".")[2], (), {"__new__": refuse})
