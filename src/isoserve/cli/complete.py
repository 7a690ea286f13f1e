"""`isoserve complete`: prompts, continued by a running server."""

from collections.abc import Sequence

from isoserve.cli import terminal


def main(arguments: Sequence[str]) -> None:
    flags = terminal.parser("complete", "Has a running server continue text. Each line is a prompt.")
    session = terminal.Session(terminal.parse(flags, arguments))
    session.run(lambda text: session.reply("/completions", prompt=text))
