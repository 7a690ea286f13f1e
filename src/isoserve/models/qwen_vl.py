"""The text models of Qwen2.5-VL and Qwen3-VL.

They are Qwen2 and Qwen3 under other names, with other defaults.
"""

from typing import Any

from isoserve.models import qwen2, qwen3, qwen3_moe


class Qwen25VlText(qwen2.Qwen2):
    model_type, architecture = "qwen2_5_vl_text", "Qwen2_5_VLTextModel"
    default_theta = 1e6

    def __init__(self, fields: dict[str, Any]) -> None:
        # `mrope` is an older name for the default type, with sections that only images use.
        ropes = {
            key: {name: "default" if value == "mrope" else value for name, value in fields[key].items()}
            for key in ("rope_scaling", "rope_parameters")
            if isinstance(fields.get(key), dict)
        }
        super().__init__({"rms_norm_eps": 1e-5} | fields | ropes)


class Qwen3VlText(qwen3.Qwen3):
    model_type, architecture = "qwen3_vl_text", "Qwen3VLTextModel"
    default_theta = 5e5


class Qwen3VlMoeText(qwen3_moe.Qwen3Moe):
    model_type, architecture = "qwen3_vl_moe_text", "Qwen3VLMoeTextModel"
    default_theta = 5e5

    def __init__(self, fields: dict[str, Any]) -> None:
        # This model always normalizes the weights of the chosen experts.
        super().__init__(fields | {"norm_topk_prob": True})
