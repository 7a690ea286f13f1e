"""Kimi K2, and the text model of K2.5: DeepSeek V3 under another name."""

from isoserve.models import deepseek


class KimiK2(deepseek.DeepseekV3):
    model_type, architecture = "kimi_k2", "DeepseekV3ForCausalLM"
