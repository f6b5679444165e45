"""Admission, the queue, dynamic batching and the workers. It knows nothing of HTTP."""

from .context import NO_DEADLINE, HungUp, RequestContext, Steps
from .scheduler import Binder, Scheduler

__all__ = ["NO_DEADLINE", "Binder", "HungUp", "RequestContext", "Scheduler", "Steps"]
