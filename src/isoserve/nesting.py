"""How deep a parsed value may go. Left to Python's recursion limit, that would depend on the caller."""

from typing import Any

MAX_DEPTH = 128


def deeper_than(value: Any, depth: int, text: str | None = None) -> bool:
    """Whether its lists and dicts nest more than `depth` deep. Its `text` as JSON may spare the walk."""
    if text is not None and text.count("[") + text.count("{") <= depth:
        return False
    level = [value] if isinstance(value, dict | list) else []
    while level and depth:
        children = (outer.values() if isinstance(outer, dict) else outer for outer in level)
        level = [child for group in children for child in group if isinstance(child, (dict, list))]
        depth -= 1
    return bool(level)
