"""How much of its weights a run reads. In a mixture of experts that grows with the count of tokens."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from ..ops.experts import EXPERT_MATMUL
from .backend import Program
from .matching import beneath_views
from .variant import weights_of


@dataclass(frozen=True)
class WeightReads:
    by_share: Mapping[float, int]  # bytes, by the share of them that one token reads

    def __call__(self, tokens: int) -> int:
        """The bytes to expect, if the tokens choose their experts at random."""
        return round(sum(nbytes * (1 - (1 - share) ** tokens) for share, nbytes in self.by_share.items()))


def weight_reads(program: Program) -> WeightReads:
    shares = {}
    for node in (stage.node for stage in program.stages if stage.node.primitive.name == EXPERT_MATMUL.name):
        used, count = node.out.shape[-2], node.attrs["count"]
        if isinstance(used, int) and isinstance(count, int) and used < count:
            shares[beneath_views(node.inputs[1]).key] = used / count
    by_share = Counter[float]()
    for key, nbytes in weights_of(program).items():
        by_share[shares.get(key, 1)] += nbytes
    return WeightReads(by_share)
