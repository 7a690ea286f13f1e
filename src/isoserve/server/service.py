"""The objects that every route shares."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from isoserve.client.adapters import Adapter
from isoserve.client.engine_client import EngineClient
from isoserve.config import Config, served_names
from isoserve.errors import RequestError
from isoserve.processing.processor import Processor, PromptSource
from isoserve.processing.templates.budget import RenderBudget
from isoserve.server.admission import Queue
from isoserve.server.bounded_executor import Turns
from isoserve.server.errors import ApiError
from isoserve.server.grammars import Grammars
from isoserve.server.metrics import Metrics
from isoserve.server.protocol import Body, Conversation

_MAX_NAMES_SHOWN = 10


class RequestContext(NamedTuple):
    """What a route's handler is told about a request, besides its body."""

    # The X-Request-Id header.
    header_id: str | None
    budget: RenderBudget


def template_variables(chat: Conversation) -> dict[str, Any]:
    variables: dict[str, Any] = {}
    if chat.documents is not None:
        variables["documents"] = chat.documents
    if chat.reasoning_effort is not None:
        variables["reasoning_effort"] = chat.reasoning_effort
        variables["enable_thinking"] = chat.reasoning_effort != "none"
    return variables | chat.chat_template_kwargs


@dataclass(frozen=True)
class Service:
    """Gives a route one model's config, processor, engine client and metrics."""

    config: Config
    processor: Processor
    client: EngineClient
    metrics: Metrics
    # The services of all the server's models, this one included. They share the one list.
    services: list["Service"] = field(default_factory=list, repr=False, compare=False)

    def __post_init__(self) -> None:
        self.services.append(self)

    @property
    def names(self) -> list[str]:
        """The names that this service answers to: its model's, and then its adapters'."""
        return [*served_names(self.config), *self.client.adapters.named]

    def serving(self, name: object) -> "Service":
        """Returns the service of the model with this name. Any other request is left to this one."""
        return next((each for each in self.services[1:] if name in each.names), self)

    @cached_property
    def queue(self) -> Queue:
        return Queue(self.config.server)

    @cached_property
    def turns(self) -> Turns:
        return Turns()

    @cached_property
    def grammars(self) -> Grammars:
        return Grammars(self.processor, self.client, self.config.server)

    def check_model(self, body: Body) -> Adapter | None:
        """Returns the adapter that `model` names at this moment, or None for the base model."""
        if not body.model or body.model in served_names(self.config):
            return None
        if adapter := self.client.adapters.named.get(body.model):
            return adapter
        raise self.unknown_model(body.model)

    def unknown_model(self, name: str) -> ApiError:
        names = [own for service in self.services for own in service.names]
        shown = ", ".join(f"`{each}`" for each in names[:_MAX_NAMES_SHOWN])
        rest = ", and others that /v1/models lists" if len(names) > _MAX_NAMES_SHOWN else ""
        message = f"The model `{name[:200]}` does not exist. This server has {shown}{rest}."
        return ApiError(404, "NotFoundError", message, "model")

    def render(self, chat: Conversation, budget: RenderBudget) -> PromptSource:
        """Renders a conversation with the chat template, and returns its prompt."""
        if chat.chat_template is not None and not self.config.server.trust_request_chat_template:
            raise RequestError(
                "chat_template needs a server started with --trust-request-chat-template.", "chat_template"
            )
        opens_turn = chat.add_generation_prompt
        return self.processor.render(
            chat.messages,
            chat.mm_processor_kwargs,
            source=chat.chat_template,
            add_generation_prompt=not chat.continue_final_message if opens_turn is None else opens_turn,
            continue_final_message=chat.continue_final_message,
            tools=chat.tools,
            variables=template_variables(chat),
            budget=budget,
        )
