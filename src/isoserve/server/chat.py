"""`/v1/chat/completions`."""

from collections.abc import Mapping
from itertools import islice
from typing import Any

from isoserve.errors import RequestError
from isoserve.sampling_params import check_integer
from isoserve.server import wire
from isoserve.server.generation import LOGPROB_FLOOR, Generation, Json, ending
from isoserve.server.job import Choice
from isoserve.server.service import Service
from isoserve.text.chat import texts_of
from isoserve.text.reply import Reply, entries


class ChatCompletion(Generation):
    ID_PREFIX = "chatcmpl-"
    OBJECT = "chat.completion"
    CHUNK_OBJECT = "chat.completion.chunk"

    def __init__(self, service: Service, fields: Mapping[str, Any], header_id: str | None) -> None:
        body, chat = wire.convert(fields, wire.ChatBody), wire.convert(fields, wire.Conversation)
        wire.check_fields(fields, wire.ChatBody, wire.Conversation)
        super().__init__(service, body, header_id)
        _check_tools(body, chat)
        if service.config.server.exclude_tools_when_tool_choice_none:
            chat.tools = None
        self.check_max_tokens("max_tokens", body.max_tokens)
        self.check_max_tokens("max_completion_tokens", body.max_completion_tokens)
        if check_integer("top_logprobs", body.top_logprobs, -1) and not body.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        params = self.sampling_params(
            fields,
            max_tokens=body.max_completion_tokens
            or body.max_tokens
            or service.processor.defaults.get("max_tokens"),
            logprobs=body.top_logprobs if body.logprobs else None,
        )
        prompt = service.render(chat)
        self.plan([prompt], params, chat.add_special_tokens)
        text = None
        if body.return_prompt_text:
            tokenizer = service.processor.need_tokenizer("messages")
            text = prompt if isinstance(prompt, str) else tokenizer.decode(prompt)

        self._with_logprobs = body.logprobs
        self._with_prompt_logprobs = params.prompt_logprobs is not None
        self._top = None if params.logprob_token_ids or body.top_logprobs == -1 else body.top_logprobs
        self._prompt_fields = {
            "prompt_token_ids": self.prompts[0].token_ids if self.with_ids else None,
            "prompt_text": text,
        }
        last = chat.messages[-1]
        opens_turn = not chat.continue_final_message and chat.add_generation_prompt is not False
        self._role = service.config.server.response_role if opens_turn else last["role"]
        self._echo = (
            "\n".join(texts_of(last.get("content"))) if body.echo and last["role"] == self._role else ""
        )

    def whole(self) -> Json:
        unused = ("refusal", "annotations", "audio", "function_call", "reasoning", "reasoning_content")
        choices = [
            {
                "index": index,
                "message": {"role": self._role, "content": self._echo + reply.text, "tool_calls": []}
                | dict.fromkeys(unused),
                "logprobs": self._logprobs(reply, 0) if self._with_logprobs else None,
            }
            | ending(reply, self.with_ids)
            for index, reply in enumerate(self.replies)
        ]
        scores = self.prompt_logprobs(self.replies[0].prompt_logprobs) if self._with_prompt_logprobs else None
        return {"choices": choices, "prompt_logprobs": scores} | self._prompt_fields

    def opening(self, choice: Choice) -> bytes:
        rest = {"index": choice.index, "logprobs": None, "finish_reason": None}
        events = self.event(
            choice, {"delta": {"role": self._role, "content": ""}} | rest, self._prompt_fields
        )
        return (
            events + self.event(choice, {"delta": {"content": self._echo}} | rest) if self._echo else events
        )

    def delta(self, choice: Choice) -> Json:
        reply, start = choice.reply, choice.sent
        return {
            "index": choice.index,
            "delta": {"content": "".join(reply.pieces[start:])},
            "logprobs": self._logprobs(reply, start) if self._with_logprobs else None,
            "finish_reason": reply.finish_reason,
            "token_ids": reply.token_ids[start:] if self.with_ids else None,
        }

    def _logprobs(self, reply: Reply, start: int) -> Json:
        content = [
            self._token(position.token_ids[0], position.values[0])
            | {
                "top_logprobs": [
                    self._token(t, value) for t, value, _ in islice(entries(position), self._top)
                ]
            }
            for position in reply.logprobs[start:]
        ]
        return {"content": content}

    def _token(self, token: int, value: float) -> Json:
        data = self.service.processor.need_tokenizer("messages").bytes_of(token)
        return {"token": self.label(token), "logprob": max(value, LOGPROB_FLOOR), "bytes": list(data)}


def _check_tools(body: wire.ChatBody, chat: wire.Conversation) -> None:
    if chat.tools == []:
        raise RequestError("tools must not be empty; list a tool or leave the field out.", "tools")
    if (body.tool_choice or ("auto" if chat.tools else "none")) != "none":
        if not chat.tools:
            raise RequestError('tool_choice needs tools, unless it is "none".', "tool_choice")
        raise RequestError(
            'Tool calls are not supported; leave out tools, or set tool_choice to "none".', "tool_choice"
        )
