"""`isoserve chat`: a conversation with a running server."""

from collections.abc import Sequence

from isoserve.cli import terminal


def main(arguments: Sequence[str]) -> None:
    flags = terminal.parser("chat", "Chats with a running server. Each line is a message.")
    flags.add_argument("--system-prompt", metavar="TEXT", help="the conversation's first message")
    flags.add_argument("--history-penalty", type=float, metavar="X", help="1 keeps replies from repeating")
    options = terminal.parse(flags, arguments)
    session = terminal.Session(options)
    messages = [] if options.system_prompt is None else [{"role": "system", "content": options.system_prompt}]

    def answer(text: str) -> None:
        question = {"role": "user", "content": text}
        reply = session.reply("/chat/completions", messages=[*messages, question])
        # A turn that failed or was stopped leaves the conversation as it was.
        messages.extend([question, {"role": "assistant", "content": reply}])

    session.run(answer)
