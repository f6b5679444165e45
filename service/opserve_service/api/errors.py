"""What a caller is told of an exception."""

import logging

from opserve import errors

from ..http.request import Request

log = logging.getLogger("opserve")


def as_api_error(error: Exception, request: Request) -> errors.OpserveError:
    if isinstance(error, errors.Cancelled):
        return request.context.past_deadline()
    if isinstance(error, errors.OpserveError):
        return error
    if isinstance(error, MemoryError):
        return errors.Unavailable("the server is out of memory")
    request_id = request.record.id
    log.error("a request met a fault in the server", exc_info=error, extra={"fields": {"request_id": request_id}})
    return errors.OpserveError(f"the server failed; its log has the cause under the request id {request_id}")
