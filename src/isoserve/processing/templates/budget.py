"""Limits on what a chat template may cost the thread that renders it.

A template is a program, so its cost can't be known before it runs. A caller that others are waiting for, such
as the server's event loop, passes a budget to `ChatFormat.render`. If the template exceeds the budget, the
caller gets `OverBudget` and can render it again somewhere else.
"""

import math
from typing import NamedTuple


class RenderBudget(NamedTuple):
    """How and for how long a template may run. The default is in the calling thread, without limits."""

    seconds: float = math.inf
    # The length of the rendered text, which the caller goes on to tokenize.
    characters: float = math.inf
    # Render in a subprocess, whose own limits on processor time and memory then apply.
    in_subprocess: bool = False
    # Whether the caller may go on to fetch and decode images.
    takes_images: bool = True


UNLIMITED = RenderBudget()


class HasImages(Exception):
    """The conversation has images, and its `RenderBudget` doesn't allow fetching and decoding them."""


class OverBudget(Exception):
    """The template exceeded its `RenderBudget`, or was about to start work that no clock can interrupt."""
