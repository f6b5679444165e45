"""OpenAI's form of an error."""

from typing import Any

from pydantic import BaseModel, Field

from opserve.errors import OpserveError

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
}


class ErrorDetail(BaseModel):
    message: str
    type: str
    param: str | None = Field(description="The field at fault, such as `input[3]`.")
    code: str = Field(description="The same stable word as on the other routes.")


class OpenAIError(BaseModel):
    error: ErrorDetail


def error_form(error: OpserveError) -> dict[str, Any]:
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "server_error")
    return {"error": {"message": error.message, "type": kind, "param": error.where, "code": error.code}}
