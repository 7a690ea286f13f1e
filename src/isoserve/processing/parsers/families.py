"""The tool call syntax of each model family, for a server that has tools turned on and no parser named."""

# This maps each parser to the values of `model_type` that use it.
_FAMILIES = {
    "hermes": (
        "qwen2",
        "qwen3",
        "qwen3_moe",
        "qwen3_next",
        "qwen2_5_vl",
        "qwen3_vl",
        "qwen3_vl_moe",
        "smollm3",
        "granitemoehybrid",
    ),
    "qwen3_coder": ("qwen3_5", "qwen3_5_moe", "nemotron_h"),
    "llama3_json": ("llama",),
    "mistral": ("mistral", "mixtral", "mistral3", "ministral", "ministral3"),
    "pythonic": ("gemma3",),
    "gemma4": ("gemma4",),
    "deepseek_v31": ("deepseek_v3",),
    "deepseek_v32": ("deepseek_v32",),
    "kimi_k2": ("kimi_k2", "kimi_k25"),
    "glm47": ("glm4_moe", "glm4_moe_lite", "glm_moe_dsa"),
    "minimax_m2": ("minimax_m2",),
    "openai": ("gpt_oss",),
    "lfm2": ("lfm2", "lfm2_moe"),
    "phi4_mini_json": ("phi3",),
    "granite": ("granite",),
    "olmo3": ("olmo3",),
}
_PARSERS = {family: parser for parser, families in _FAMILIES.items() for family in families}
# Some models of a family write another syntax. For each usual parser, this maps a piece of text to the parser
# to use instead if the model's chat template contains that text.
_EXCEPTIONS = {
    "hermes": {"<function=": "qwen3_coder"},
    "llama3_json": {"<tool_call>": "hermes", "[TOOL_CALLS]": "mistral"},
    "granite": {"</tool_call>": "hermes"},
    "deepseek_v31": {"```json": "deepseek_v3"},
    "glm47": {"</arg_key>\n": "glm45"},
    # A GGUF file gives Qwen3-Next the family of Qwen3.5.
    "qwen3_coder": {'<tool_call>\\n{\\"name': "hermes"},
}


def tool_parser_of(model_type: str, template: str) -> str | None:
    """Return the value of `--tool-call-parser` for a model, or None if its family has no syntax for calls."""
    parser = _PARSERS.get(model_type.removesuffix("_text"))
    for text, other_parser in _EXCEPTIONS.get(parser or "", {}).items():
        if text in template:
            return other_parser
    return parser
