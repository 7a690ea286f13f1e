"""Errors that are the user's to fix. Each message is one sentence that says what to do."""


class SetupError(ValueError):
    """The engine can't start with this model, these flags or this machine."""


class RequestError(ValueError):
    """A request is refused. `param` names the field at fault, if one is."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param
