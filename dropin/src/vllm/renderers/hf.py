from typing import Any


def resolve_chat_template(
    tokenizer: Any,
    chat_template: str | None,
    tools: list[dict[str, Any]] | None,
    *,
    model_config: object = None,
    trust_remote_code: bool = False,
) -> str | None:
    """The template's text. Only image models need the last two, as their processor may have another."""
    if not getattr(tokenizer, "chat_template", None):
        return chat_template
    return str(tokenizer.get_chat_template(chat_template, tools=tools))
