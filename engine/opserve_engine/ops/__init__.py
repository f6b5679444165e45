"""Every op, by name. Importing a family's module registers its ops."""

from . import activations, attention, elementwise, indexing, layout, nd4j, norms, products, reductions  # noqa: F401
from .gradients import backward_op
from .record import OPS

OPS.update({f"{name}_bp": backward_op(record) for name, record in OPS.items() if record.differentiable})

__all__ = ["OPS"]
