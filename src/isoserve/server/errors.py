"""Error replies."""

import msgspec

HUNG_UP = 499


class ApiError(Exception):
    """An error reply with another status than a bad value's."""

    def __init__(self, status: int, kind: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.kind, self.param = status, kind, param


def busy(reason: str) -> ApiError:
    return ApiError(503, "Service Unavailable", f"{reason}; try again shortly.")


def hung_up() -> ApiError:
    return ApiError(HUNG_UP, "BadRequestError", "The client closed the connection.")


def error_body(error: ApiError) -> bytes:
    return msgspec.json.encode(
        {"error": {"message": str(error), "type": error.kind, "param": error.param, "code": error.status}}
    )
