"""Every op, by name. Importing a family's module registers its ops."""

from . import (  # noqa: F401
    activations,
    attention,
    distances,
    elementwise,
    experts,
    indexing,
    layout,
    nd4j,
    norms,
    products,
    quantization,
    recurrent,
    reductions,
    resize,
    scatter,
    windows,
)
from .gradients import backward_op
from .record import OPS

OPS.update({f"{name}_bp": backward_op(record) for name, record in OPS.items() if record.differentiable})

__all__ = ["OPS"]
