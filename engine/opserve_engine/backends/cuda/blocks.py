"""Weights that come quantized in blocks, widened by PyTorch calls. native/kernels/blocks.cpp explains the layouts."""

import torch
from torch import Tensor

from ..._native import BLOCK_FORMATS, LEVELS
from ...ops.quantization import DEQUANTIZE_BLOCKS
from .steps import CudaStep, lowers


@lowers(DEQUANTIZE_BLOCKS, scratch=lambda step: 16 * step.size)
def _dequantize_blocks(step: CudaStep, x: Tensor) -> Tensor:
    format = step.attrs["format"]
    levels, scales, minimums = _parse(x.reshape(-1, BLOCK_FORMATS[format].bytes), format)
    values = torch.unflatten(levels - BLOCK_FORMATS[format].zero, 1, (scales.shape[1], -1)) * scales.unsqueeze(2)
    return (values if minimums is None else values - minimums.unsqueeze(2)).reshape(step.shape)


def _parse(x: Tensor, format: str) -> tuple[Tensor, Tensor, Tensor | None]:
    """The levels of each block's values, and the scales and minimums of its equal parts."""

    def number(at: int, dtype: torch.dtype) -> Tensor:
        return x[:, at : at + dtype.itemsize].clone(memory_format=torch.contiguous_format).view(dtype).float()

    def half(at: int) -> Tensor:
        return number(at, torch.float16)

    def fields(at: int, count: int, bits: int, run: int) -> Tensor:
        runs = torch.unflatten(x[:, at : at + count * bits // 8], 1, (-1, run))
        return torch.stack([runs >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], 2).flatten(1).short()

    def levels(codes: Tensor) -> Tensor:
        found = torch.zeros_like(codes)
        for code, level in enumerate(LEVELS):  # a table would have to be sent to the device
            found.masked_fill_(codes == code, level)
        return found

    match format:
        case "q8_0":
            return (x[:, 2:] ^ 128).short(), half(0), None
        case "q4_0":
            return fields(2, 32, 4, 16), half(0), None
        case "q4_1":
            return fields(4, 32, 4, 16), half(0), -half(2)
        case "q5_0":
            return fields(6, 32, 4, 16) | fields(2, 32, 1, 1) << 4, half(0), None
        case "q5_1":
            return fields(8, 32, 4, 16) | fields(4, 32, 1, 1) << 4, half(0), -half(2)
        case "q6_k":
            codes = fields(0, 256, 4, 64) | fields(128, 256, 2, 32) << 4
            return codes, half(208) * x[:, 192:208].view(torch.int8), None
        case "iq4_nl":
            return levels(fields(2, 32, 4, 16)), half(0), None
        case "iq4_xs":
            return levels(fields(8, 256, 4, 16)), half(0) * ((fields(4, 8, 4, 1) | fields(2, 8, 2, 1) << 4) - 32), None
    if format.startswith("u"):
        block, bits, at = BLOCK_FORMATS[format], int(format[1]), 2 if format.endswith("f16") else 4
        codes = fields(at + 1, block.values, bits, 1) - x[:, at : at + 1] + block.zero
        return codes, half(0) if at == 2 else number(0, torch.float32), None
    first, last = x[:, 4:12].reshape(-1, 2, 4), fields(12, 8, 4, 4).reshape(-1, 2, 4)
    scales, minimums = torch.cat([first & 63, last | first >> 6 << 4], 2).unbind(1)
    codes = fields(16, 256, 4, 32) if format == "q4_k" else fields(48, 256, 4, 32) | fields(16, 256, 1, 32) << 4
    return codes, half(0) * scales, half(2) * minimums
