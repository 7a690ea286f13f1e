"""The tool parsers, one file for each syntax. Each reads its syntax and also describes it as a grammar."""

from isoserve.processing.parsers.tool_parsers.base import ToolParser
from isoserve.processing.parsers.tool_parsers.deepseek import DeepSeekV3ToolParser, DeepSeekV31ToolParser
from isoserve.processing.parsers.tool_parsers.gemma4 import Gemma4ToolParser
from isoserve.processing.parsers.tool_parsers.harmony import HarmonyToolParser
from isoserve.processing.parsers.tool_parsers.hermes import HermesToolParser
from isoserve.processing.parsers.tool_parsers.json_list import GraniteToolParser, Phi4MiniToolParser
from isoserve.processing.parsers.tool_parsers.kimi_k2 import KimiK2ToolParser
from isoserve.processing.parsers.tool_parsers.llama3_json import Llama3JsonToolParser
from isoserve.processing.parsers.tool_parsers.mistral import MistralToolParser
from isoserve.processing.parsers.tool_parsers.pythonic import (
    Lfm2ToolParser,
    Olmo3ToolParser,
    PythonicToolParser,
)
from isoserve.processing.parsers.tool_parsers.qwen3_coder import Qwen3CoderToolParser
from isoserve.processing.parsers.tool_parsers.tagged import (
    DeepSeekV32ToolParser,
    Glm45ToolParser,
    Glm47ToolParser,
    MiniMaxM2ToolParser,
)

TOOL_PARSERS: dict[str, ToolParser] = {
    "hermes": HermesToolParser(),
    "llama3_json": Llama3JsonToolParser(),
    "llama4_json": Llama3JsonToolParser(),
    "mistral": MistralToolParser(),
    "deepseek_v31": DeepSeekV31ToolParser(),
    "deepseek_v3": DeepSeekV3ToolParser(),
    "qwen3_coder": Qwen3CoderToolParser(),
    "qwen3_xml": Qwen3CoderToolParser(),
    "pythonic": PythonicToolParser(),
    "qwen3_json": HermesToolParser(),
    "openai": HarmonyToolParser(),
    "gemma4": Gemma4ToolParser(),
    "glm45": Glm45ToolParser(),
    "glm47": Glm47ToolParser(),
    "minimax_m2": MiniMaxM2ToolParser(),
    "kimi_k2": KimiK2ToolParser(),
    "deepseek_v32": DeepSeekV32ToolParser(),
    "lfm2": Lfm2ToolParser(),
    "olmo3": Olmo3ToolParser(),
    "phi4_mini_json": Phi4MiniToolParser(),
    "granite": GraniteToolParser(),
    "granite4": HermesToolParser(),
}
"""The values of `--tool-call-parser`."""
