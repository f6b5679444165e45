"""Anthropic's form of an error."""

from typing import Any, Literal

from pydantic import BaseModel, Field

from opserve.errors import OpserveError

from ...tasks.generate import PastTheWindow

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}


class AnthropicErrorDetail(BaseModel):
    type: str
    message: str
    param: str | None = Field(description="The field at fault, such as `messages[3].content`.")
    code: str = Field(description="The same stable word as on the other routes.")


class AnthropicError(BaseModel):
    type: Literal["error"]
    error: AnthropicErrorDetail


def error_form(error: OpserveError) -> dict[str, Any]:
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "api_error")
    # Anthropic's clients know by these words that they should shorten the conversation.
    message = f"prompt is too long: {error}" if isinstance(error, PastTheWindow) else str(error)
    detail: dict[str, Any] = {"type": kind, "message": message, "param": error.where, "code": error.code}
    if error.where == "thread":  # their tool runner asks for one by default, and at this code goes on without
        detail["details"] = {"error_code": "thread_unsupported_request"}
    return {"type": "error", "error": detail}
