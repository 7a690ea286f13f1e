"""`--help` for the commands that take the server's flags. It imports next to nothing, so it is instant."""

import re
import textwrap
from collections.abc import Iterator, Sequence

from isoserve.config.flags import ALIASES, SUPPORTED, as_flag
from isoserve.config.settings import GROUPS
from isoserve.config.vllm_flags import NO_EFFECT, REFUSED
from isoserve.errors import SetupError

_SYNOPSES = {
    "serve": """MODEL [flags]

Serves a model over OpenAI's and Anthropic's APIs.""",
    "inspect": """MODEL [flags]

Says whether a model is supported, and how much memory it needs with these flags.""",
    "run-batch": """MODEL -i INPUT -o OUTPUT [flags]

Answers a file of requests in OpenAI's batch format. Run it again to resume.

  --input-file, -i X                     a path or URL, with one JSON request on each line
  --output-file, -o X                    where the results go, in the same order
  --overwrite                            replace that file, whatever it holds""",
    "verify": """MODEL [flags]
       isoserve verify --url URL
       isoserve verify --url URL --requests FILE --against URL2

Checks that one request gets one answer: in the deployment that `serve` would start with these flags, on
any running OpenAI-style server, or for your own requests on two servers.

  --checks X,Y                           only these rows of the table
  --model X, --api-key X                 for URL (default: its first model; VLLM_API_KEY, unless --against)
  --requests FILE                        a chat or completion body, or a batch line, on each line
  --against-model X, --against-api-key X for URL2
  --tolerance X                          with --url: the most that rounding may move a logprob (0.5)

Exit status: 0 identical, 1 couldn't check, 2 only logprobs differ, 3 tokens differ at a near tie,
4 another difference or a failed request, 5 too large for rounding or another request's answer.

With MODEL, it takes the server's flags:""",
}
_PLACEHOLDERS = {
    "switch": "",
    "value": " X",
    "optional": " [X]",
    "values": " X...",
    "repeated": " X",
    "size": " SIZE",
    "json": " JSON",
}
_MORE = """Flags are spelled as in vLLM, and each switch also has a --no- form.
  --config FILE                          a YAML file of flags; the command line wins
  --help=all, --help=WORD                every flag; a group, or the flags with that word"""


def usage(command: str, arguments: Sequence[str]) -> str | None:
    """Return the help that the arguments ask for, or None if they ask for none."""
    asked = (re.fullmatch("-h|--(?:he|hel|help)(?:=(.*))?", argument) for argument in arguments)
    match = next(filter(None, asked), None)
    if command not in _SYNOPSES or not match:
        return None
    topic = (match[1] or "").lower().lstrip("-").replace("-", "_")
    if topic in ("", "all"):
        names = [name for name, each in SUPPORTED.items() if topic or each.flag.common]
        return "\n\n".join([f"usage: isoserve {command} {_SYNOPSES[command]}", *_groups(names), _MORE])
    names = [name for name, each in SUPPORTED.items() if topic in name or topic in each.flag.group.lower()]
    sections = [
        *_groups(names),
        *_section("accepted, with no effect", [f"  {as_flag(name)}" for name in NO_EFFECT if topic in name]),
        *_section("refused", [_line(as_flag(n), flag.reason) for n, flag in REFUSED.items() if topic in n]),
    ]
    if not sections:
        raise SetupError(f"No flag has {match[1]!r} in its name; see isoserve {command} --help=all.")
    return "\n\n".join(sections)


def _groups(names: Sequence[str]) -> Iterator[str]:
    for title in GROUPS:
        yield from _section(title, [_describe(name) for name in names if SUPPORTED[name].flag.group == title])


def _section(title: str, lines: list[str]) -> list[str]:
    return ["\n".join([f"{title}:", *lines])] if lines else []


def _describe(name: str) -> str:
    alias = f", {ALIASES[name]}" if name in ALIASES else ""
    return _line(as_flag(name) + alias + _PLACEHOLDERS[SUPPORTED[name].syntax], SUPPORTED[name].help)


def _line(flag: str, text: str) -> str:
    indent = " " * 41
    body = textwrap.fill(text, 110, initial_indent=indent, subsequent_indent=indent, break_on_hyphens=False)
    return f"  {flag:38} {body.lstrip()}" if len(flag) <= 38 else f"  {flag}\n{body}"
