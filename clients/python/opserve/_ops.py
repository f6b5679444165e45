"""Every op as a typed method. Written by generate_ops.py from the engine's catalogue: do not edit."""
# fmt: off
# ruff: noqa: E501
# mypy: disable-error-code="no-any-return"

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Generic, Literal, TypeVar, Unpack, overload

from ._op_calls import OpMethods, Options, Size, Sizes

In = TypeVar("In")
One = TypeVar("One")
Several = TypeVar("Several")
Listed = TypeVar("Listed")


class Ops(OpMethods, Generic[In, One, Several, Listed]):
    def abs(self, x: In, **options: Unpack[Options]) -> One:
        """The absolute value."""
        return self._apply("abs", locals())
    def abs_bp(self, x: In, grad: In, **options: Unpack[Options]) -> One:
        """The gradient of `abs` for each floating input, given `grad` at its result."""
        return self._apply("abs_bp", locals(), "d_x")
    def add(self, a: In, b: In, **options: Unpack[Options]) -> One:
        """a + b."""
        return self._apply("add", locals())
    def add_bp(self, a: In, b: In, grad: In, **options: Unpack[Options]) -> Several:
        """The gradient of `add` for each floating input, given `grad` at its result. Returns (d_a, d_b)."""
        return self._apply("add_bp", locals(), "d_a d_b", as_tuple=True)
    def and_(self, a: In, b: In, **options: Unpack[Options]) -> One:
        """Whether both are true."""
        return self._apply("and", locals())
    def arg_max(self, x: In, *, axis: int = 0, keepdims: bool = True, select_last_index: bool = False, **options: Unpack[Options]) -> One:
        """The int64 index of the largest element along `axis`. NaN counts as the largest."""
        return self._apply("arg_max", locals())
    def arg_min(self, x: In, *, axis: int = 0, keepdims: bool = True, select_last_index: bool = False, **options: Unpack[Options]) -> One:
        """The int64 index of the smallest element along `axis`. NaN counts as the largest."""
        return self._apply("arg_min", locals())
    @overload
    def attention(self, q: In, k: In, v: In, mask: In | None = None, key_mask: In | None = None, key_lengths: In | None = None, bias: In | None = None, *, scale: float | None = None, causal: bool = False, align: Literal["top_left", "bottom_right"] = "top_left", window: Sequence[int] = (-1, -1), softcap: float | None = None, layout: Literal["bhtd", "bthd"] = "bhtd", with_weights: Literal[False] = False, **options: Unpack[Options]) -> One: ...
    @overload
    def attention(self, q: In, k: In, v: In, mask: In | None = None, key_mask: In | None = None, key_lengths: In | None = None, bias: In | None = None, *, scale: float | None = None, causal: bool = False, align: Literal["top_left", "bottom_right"] = "top_left", window: Sequence[int] = (-1, -1), softcap: float | None = None, layout: Literal["bhtd", "bthd"] = "bhtd", with_weights: Literal[True], **options: Unpack[Options]) -> Several: ...
    @overload
    def attention(self, q: In, k: In, v: In, mask: In | None = None, key_mask: In | None = None, key_lengths: In | None = None, bias: In | None = None, *, scale: float | None = None, causal: bool = False, align: Literal["top_left", "bottom_right"] = "top_left", window: Sequence[int] = (-1, -1), softcap: float | None = None, layout: Literal["bhtd", "bthd"] = "bhtd", with_weights: bool = False, **options: Unpack[Options]) -> One | Several: ...
    def attention(self, q: In, k: In, v: In, mask: In | None = None, key_mask: In | None = None, key_lengths: In | None = None, bias: In | None = None, *, scale: float | None = None, causal: bool = False, align: Literal["top_left", "bottom_right"] = "top_left", window: Sequence[int] = (-1, -1), softcap: float | None = None, layout: Literal["bhtd", "bthd"] = "bhtd", with_weights: bool = False, **options: Unpack[Options]) -> Any:
        """softmax(softcap(scale · q·k) + bias) · v, for q [B,H,Tq,D], k [B,Hk,Tk,D] and v [B,Hk,Tk,Dv], or with heads after time if `layout` is "bthd". `scale` is 1/√D by default. Neighbouring query heads share a key head, and a batch of 1 broadcasts. Query i sees key j only if all of these allow it: `mask` (broadcast to [B,H,Tq,Tk]) and `key_mask` ([B,Tk]), where 0 hides; j < `key_lengths[b]`; `bias`, which hides only where it is −Inf; `causal` (j ≤ p); and `window` (p − left ≤ j ≤ p + right, where −1 is no bound). The position p is i, or with `align: "bottom_right"` i + (the row's key length, else Tk) − Tq. A query with no visible key gives zeros, and a NaN or Inf at a hidden key or value changes nothing. `weights` is [B,H,Tq,Tk]. With one head, q, k and v may be [B,T,D]; then H is left out of `mask`, `bias` and the results too. With one row as well they may be [T,D], and so may B be left out."""
        return self._apply("attention", locals(), "out weights:with_weights")
    def attention_bp(self, q: In, k: In, v: In, mask: In | None = None, key_mask: In | None = None, key_lengths: In | None = None, bias: In | None = None, *, grad: In, grad_weights: In | None = None, scale: float | None = None, causal: bool = False, align: Literal["top_left", "bottom_right"] = "top_left", window: Sequence[int] = (-1, -1), softcap: float | None = None, layout: Literal["bhtd", "bthd"] = "bhtd", with_weights: bool = False, **options: Unpack[Options]) -> Several:
        """The gradient of `attention` for each floating input, given `grad` at its result. Returns (d_q, d_k, d_v, d_bias)."""
        return self._apply("attention_bp", locals(), "d_q d_k d_v d_bias:bias", as_tuple=True)
    def average_pool(self, x: In, kernel_shape: Sequence[int], *, strides: Sequence[int] | None = None, pads: Sequence[int] | None = None, dilations: Sequence[int] | None = None, auto_pad: Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"] = "NOTSET", ceil_mode: bool = False, count_include_pad: bool = False, **options: Unpack[Options]) -> One:
        """The mean of each window of `x` [B,C,...], as `max_pool` places them. Padding counts, as zeros, only with `count_include_pad`."""
        return self._apply("average_pool", locals())
    def average_pool_bp(self, x: In, grad: In, kernel_shape: Sequence[int], *, strides: Sequence[int] | None = None, pads: Sequence[int] | None = None, dilations: Sequence[int] | None = None, auto_pad: Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"] = "NOTSET", ceil_mode: bool = False, count_include_pad: bool = False, **options: Unpack[Options]) -> One:
        """The gradient of `average_pool` for each floating input, given `grad` at its result."""
        return self._apply("average_pool_bp", locals(), "d_x")
    def batch_norm(self, x: In, gain: In, bias: In, mean: In, variance: In, *, epsilon: float = 1e-05, **options: Unpack[Options]) -> One:
        """(x − mean) / √(variance + epsilon), times `gain`, plus `bias`, all four along axis 1: batch normalisation with the statistics that training left."""
        return self._apply("batch_norm", locals())
    def batch_norm_bp(self, x: In, gain: In, bias: In, mean: In, variance: In, grad: In, *, epsilon: float = 1e-05, **options: Unpack[Options]) -> Several:
        """The gradient of `batch_norm` for each floating input, given `grad` at its result. Returns (d_x, d_gain, d_bias, d_mean, d_variance)."""
        return self._apply("batch_norm_bp", locals(), "d_x d_gain d_bias d_mean d_variance", as_tuple=True)
    def batched_gemm(self, a: Sequence[In], b: Sequence[In], alphas: In | None = None, betas: In | None = None, c: Sequence[In] | None = None, *, transpose_a: bool = False, transpose_b: bool = False, **options: Unpack[Options]) -> Listed:
        """The list of alphas[i] · a[i] · b[i] + betas[i] · c[i], for matrices whose shapes may differ from pair to pair. `alphas` are 1 and `betas` 0 by default."""
        return self._apply("batched_gemm", locals())
    def batched_gemm_bp(self, a: Sequence[In], b: Sequence[In], alphas: In | None = None, betas: In | None = None, c: Sequence[In] | None = None, *, grad: Sequence[In], transpose_a: bool = False, transpose_b: bool = False, **options: Unpack[Options]) -> Any:
        """The gradient of `batched_gemm` for each floating input, given `grad` at its result. Returns (d_a, d_b, d_alphas, d_betas, d_c)."""
        return self._apply("batched_gemm_bp", locals(), "d_a d_b d_alphas:alphas d_betas:betas d_c:c", as_tuple=True)
    def cast(self, x: In, to: str, **options: Unpack[Options]) -> One:
        """`x` in another dtype. Floats round toward zero to become integers, and integers wrap around."""
        return self._apply("cast", locals())
    def cast_bp(self, x: In, grad: In, to: str, **options: Unpack[Options]) -> One:
        """The gradient of `cast` for each floating input, given `grad` at its result."""
        return self._apply("cast_bp", locals(), "d_x")
    def cast_like(self, x: In, target_type: In, **options: Unpack[Options]) -> One:
        """`x` in the dtype of `target_type`."""
        return self._apply("cast_like", locals())
    def cast_like_bp(self, x: In, target_type: In, grad: In, **options: Unpack[Options]) -> One:
        """The gradient of `cast_like` for each floating input, given `grad` at its result."""
        return self._apply("cast_like_bp", locals(), "d_x")
    def causal_conv(self, x: In, filters: In, bias: In | None = None, mask: In | None = None, *, activation: Literal["none", "swish"] = "none", **options: Unpack[Options]) -> One:
        """Convolves each channel of `x` [B,T,C] with its own row of `filters` [C,K], over a token and the K − 1 before it: out[t] = activation(Σ filters[j] · x[t − K + 1 + j] + `bias`). Tokens before the first, and those where `mask` [B,T] is 0, count as zeros."""
        return self._apply("causal_conv", locals())
    def causal_conv_bp(self, x: In, filters: In, bias: In | None = None, mask: In | None = None, *, grad: In, activation: Literal["none", "swish"] = "none", **options: Unpack[Options]) -> Several:
        """The gradient of `causal_conv` for each floating input, given `grad` at its result. Returns (d_x, d_filters, d_bias)."""
        return self._apply("causal_conv_bp", locals(), "d_x d_filters d_bias:bias", as_tuple=True)
    def ceil(self, x: In, **options: Unpack[Options]) -> One:
        """Rounds up."""
        return self._apply("ceil", locals())
    def ceil_bp(self, x: In, grad: In, **options: Unpack[Options]) -> One:
        """The gradient of `ceil` for each floating input, given `grad` at its result."""
        return self._apply("ceil_bp", locals(), "d_x")
    def clip(self, x: In, min: In | None = None, max: In | None = None, **options: Unpack[Options]) -> One:
        """`x` held within `min` and `max`."""
        return self._apply("clip", locals())
    def clip_bp(self, x: In, min: In | None = None, max: In | None = None, *, grad: In, **options: Unpack[Options]) -> Several:
        """The gradient of `clip` for each floating input, given `grad` at its result. Returns (d_x, d_min, d_max)."""
        return self._apply("clip_bp", locals(), "d_x d_min:min d_max:max", as_tuple=True)
    def concat(self, x: Sequence[In], axis: int, **options: Unpack[Options]) -> One:
        """Joins a list of tensors along `axis`."""
        return self._apply("concat", locals())
    def concat_bp(self, x: Sequence[In], grad: In, axis: int, **options: Unpack[Options]) -> Listed:
        """The gradient of `concat` for each floating input, given `grad` at its result."""
        return self._apply("concat_bp", locals(), "d_x")
    def constant_of_shape(self, shape: Sizes | In, *, value: bool | int | float = 0, dtype: str = "float32", **options: Unpack[Options]) -> One:
        """A tensor filled with `value`."""
        return self._apply("constant_of_shape", locals())
    def conv(self, x: In, filters: In, bias: In | None = None, *, strides: Sequence[int] | None = None, pads: Sequence[int] | None = None, dilations: Sequence[int] | None = None, group: int = 1, auto_pad: Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"] = "NOTSET", **options: Unpack[Options]) -> One:
        """Convolution, without flipping, of `x` [B,C,...] with `filters` [O,C/group,...] over one to three axes, plus `bias` [O]. `pads` holds the count of zeros before each axis, then the count after each."""
        return self._apply("conv", locals())
    def conv_bp(self, x: In, filters: In, bias: In | None = None, *, grad: In, strides: Sequence[int] | None = None, pads: Sequence[int] | None = None, dilations: Sequence[int] | None = None, group: int = 1, auto_pad: Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"] = "NOTSET", **options: Unpack[Options]) -> Several:
        """The gradient of `conv` for each floating input, given `grad` at its result. Returns (d_x, d_filters, d_bias)."""
        return self._apply("conv_bp", locals(), "d_x d_filters d_bias:bias", as_tuple=True)
    def cos(self, x: In, **options: Unpack[Options]) -> One:
        """The cosine, of radians."""
        return self._apply("cos", locals())
    def cos_bp(self, x: In, grad: In, **options: Unpack[Options]) -> One:
        """The gradient of `cos` for each floating input, given `grad` at its result."""
        return self._apply("cos_bp", locals(), "d_x")
    def cum_sum(self, x: In, axis: Size | In, *, exclusive: bool = False, reverse: bool = False, **options: Unpack[Options]) -> One:
        """Running sums along `axis`. `exclusive` leaves each element out of its own sum."""
        return self._apply("cum_sum", locals())
    def cum_sum_bp(self, x: In, grad: In, axis: Size | In, *, exclusive: bool = False, reverse: bool = False, **options: Unpack[Options]) -> One:
        """The gradient of `cum_sum` for each floating input, given `grad` at its result."""
        return self._apply("cum_sum_bp", locals(), "d_x")
    def dequantize_blocks(self, x: In, format: Literal["q8_0", "q4_0", "q4_1", "q5_0", "q5_1", "q4_k", "q5_k", "q6_k", "iq4_nl", "iq4_xs", "u4_16_f16", "u4_16_f32", "u4_32_f16", "u4_32_f32", "u4_128_f32", "u8_16_f32", "u8_32_f32"], *, exact: bool = False, **options: Unpack[Options]) -> One:
        """The float32 values of rows that are quantized in blocks, and held along the last axis as a GGUF file holds them. A block of `u4_32_f16` and its like has a float16 scale, a zero point in a byte, and 32 codes of 4 bits, low bits first. A matrix product with the transpose of such a constant reads it with no second rounding. In a graph with no precision of its own, that product rounds its other operand to int8, unless `exact` is set."""
        return self._apply("dequantize_blocks", locals())
    def dequantize_linear(self, x: In, scale: In, zero_point: In | None = None, *, axis: int = 1, block_size: int = 0, **options: Unpack[Options]) -> One:
        """(x − zero_point) · scale. The two are each one number, or one for each place on `axis`, or have the shape of `x` with one number for each `block_size` places on `axis`. In a graph with no precision of its own, a matrix product whose constant weights come from this op runs in int8."""
        return self._apply("dequantize_linear", locals())
    def dequantize_linear_bp(self, x: In, scale: In, zero_point: In | None = None, *, grad: In, axis: int = 1, block_size: int = 0, **options: Unpack[Options]) -> One:
        """The gradient of `dequantize_linear` for each floating input, given `grad` at its result."""
        return self._apply("dequantize_linear_bp", locals(), "d_scale")
    def distance_bias(self, q: In, k: In, for_q: In, for_k: In, *, layout: Literal["bhtd", "bthd"] = "bhtd", **options: Unpack[Options]) -> One:
        """A `bias` [B,H,T,T] for `attention`, as in DeBERTa: qᵢ · for_q[r] + kⱼ · for_k[r], where r is j − i + F, held within 0 and 2F. `q` and `k` are [B,H,T,D], or have heads after time if `layout` is "bthd". The two tables are [H,2F+1,D], with a row for each distance from −F to F."""
        return self._apply("distance_bias", locals())
    def distance_bias_bp(self, q: In, k: In, for_q: In, for_k: In, grad: In, *, layout: Literal["bhtd", "bthd"] = "bhtd", **options: Unpack[Options]) -> Several:
        """The gradient of `distance_bias` for each floating input, given `grad` at its result. Returns (d_q, d_k, d_for_q, d_for_k)."""
        return self._apply("distance_bias_bp", locals(), "d_q d_k d_for_q d_for_k", as_tuple=True)
    def div(self, a: In, b: In, **options: Unpack[Options]) -> One:
        """a / b. Integers round toward zero, and dividing one by zero is an error."""
        return self._apply("div", locals())
    def div_bp(self, a: In, b: In, grad: In, **options: Unpack[Options]) -> Several:
        """The gradient of `div` for each floating input, given `grad` at its result. Returns (d_a, d_b)."""
        return self._apply("div_bp", locals(), "d_a d_b", as_tuple=True)
    @overload
    def dot_product_attention(self, queries: In, keys: In, values: In, mask: In | None = None, *, scaled: bool = True, with_weights: Literal[False] = False, **options: Unpack[Options]) -> One: ...
    @overload
    def dot_product_attention(self, queries: In, keys: In, values: In, mask: In | None = None, *, scaled: bool = True, with_weights: Literal[True], **options: Unpack[Options]) -> Several: ...
    @overload
    def dot_product_attention(self, queries: In, keys: In, values: In, mask: In | None = None, *, scaled: bool = True, with_weights: bool = False, **options: Unpack[Options]) -> One | Several: ...
    def dot_product_attention(self, queries: In, keys: In, values: In, mask: In | None = None, *, scaled: bool = True, with_weights: bool = False, **options: Unpack[Options]) -> Any:
        """Attention of queries [B,(H),F,Tq] over keys [B,(H),F,Tk] and values [B,(H),Fv,Tk], giving [B,(H),Fv,Tq] and `weights` [B,(H),Tk,Tq]. Scores are divided by √F if `scaled`. `mask` is [B,Tk] in any dtype: 1 keeps a key, 0 drops it, and any other value is an error."""
        return self._apply("dot_product_attention", locals(), "out weights:with_weights")
    def dot_product_attention_bp(self, queries: In, keys: In, values: In, mask: In | None = None, *, grad: In, grad_weights: In | None = None, scaled: bool = True, with_weights: bool = False, **options: Unpack[Options]) -> Several:
        """The gradient of `dot_product_attention` for each floating input, given `grad` at its result. Returns (d_queries, d_keys, d_values)."""
        return self._apply("dot_product_attention_bp", locals(), "d_queries d_keys d_values", as_tuple=True)
    def equal(self, a: In, b: In, **options: Unpack[Options]) -> One:
        """a = b, as bool."""
        return self._apply("equal", locals())
    def erf(self, x: In, **options: Unpack[Options]) -> One:
        """The error function."""
        return self._apply("erf", locals())
    def erf_bp(self, x: In, grad: In, **options: Unpack[Options]) -> One:
        """The gradient of `erf` for each floating input, given `grad` at its result."""
        return self._apply("erf_bp", locals(), "d_x")
    def exp(self, x: In, **options: Unpack[Options]) -> One:
        """e to the power `x`."""
        return self._apply("exp", locals())
    def exp_bp(self, x: In, grad: In, **options: Unpack[Options]) -> One:
        """The gradient of `exp` for each floating input, given `grad` at its result."""
        return self._apply("exp_bp", locals(), "d_x")
    def expand(self, x: In, shape: Sizes | In, **options: Unpack[Options]) -> One:
        """`x` broadcast against `shape`."""
        return self._apply("expand", locals())
    def expand_bp(self, x: In, grad: In, shape: Sizes | In, **options: Unpack[Options]) -> One:
        """The gradient of `expand` for each floating input, given `grad` at its result."""
        return self._apply("expand_bp", locals(), "d_x")
    def expert_matmul(self, a: In, b: In, experts: In, *, transpose_b: bool = False, **options: Unpack[Options]) -> One:
        """For each index in `experts`, a row of `a` times that one of the matrices `b`, which are [experts, K, N]. The rows broadcast to the indices, so `a` of [tokens, 1, K] and `experts` of [tokens, k] give [tokens, k, N]. Only the chosen matrices are read. Negative indices count from the end, and one out of range is an error."""
        return self._apply("expert_matmul", locals())
    def expert_matmul_bp(self, a: In, b: In, experts: In, grad: In, *, transpose_b: bool = False, **options: Unpack[Options]) -> Several:
        """The gradient of `expert_matmul` for each floating input, given `grad` at its result. Returns (d_a, d_b)."""
        return self._apply("expert_matmul_bp", locals(), "d_a d_b", as_tuple=True)
    def flatten(self, x: In, *, axis: int = 1, **options: Unpack[Options]) -> One:
        """A matrix whose rows are the axes before `axis`, and whose columns are the rest."""
        return self._apply("flatten", locals())
    def flatten_bp(self, x: In, grad: In, *, axis: int = 1, **options: Unpack[Options]) -> One:
        """The gradient of `flatten` for each floating input, given `grad` at its result."""
        return self._apply("flatten_bp", locals(), "d_x")
    def floor(self, x: In, **options: Unpack[Options]) -> One:
        """Rounds down."""
        return self._apply("floor", locals())
    def floor_bp(self, x: In, grad: In, **options: Unpack[Options]) -> One:
        """The gradient of `floor` for each floating input, given `grad` at its result."""
        return self._apply("floor_bp", locals(), "d_x")
    @overload
    def gated_delta_rule(self, q: In, k: In, v: In, decay: In, beta: In, state: In | None = None, mask: In | None = None, *, scale: float | None = None, normalize: bool = False, with_state: Literal[False] = False, **options: Unpack[Options]) -> One: ...
    @overload
    def gated_delta_rule(self, q: In, k: In, v: In, decay: In, beta: In, state: In | None = None, mask: In | None = None, *, scale: float | None = None, normalize: bool = False, with_state: Literal[True], **options: Unpack[Options]) -> Several: ...
    @overload
    def gated_delta_rule(self, q: In, k: In, v: In, decay: In, beta: In, state: In | None = None, mask: In | None = None, *, scale: float | None = None, normalize: bool = False, with_state: bool = False, **options: Unpack[Options]) -> One | Several: ...
    def gated_delta_rule(self, q: In, k: In, v: In, decay: In, beta: In, state: In | None = None, mask: In | None = None, *, scale: float | None = None, normalize: bool = False, with_state: bool = False, **options: Unpack[Options]) -> Any:
        """Gated DeltaNet's linear attention, for q and k [B,T,Hk,D], v [B,T,H,Dv], and `decay` and `beta` [B,T,H]. Neighbouring heads of v share a head of q and k. Each has a matrix S, which starts as `state` [B,H,D,Dv] or zeros. For each token in turn, S ← exp(decay) · S, then S ← S + beta · k ⊗ (v − k·S), and out = scale · q·S. `scale` is 1/√D by default. `normalize` first divides q and k by √(Σx² + 1e-6). A token where `mask` [B,T] is 0 leaves S as it is, and gives zeros. `last_state` is S after the last token."""
        return self._apply("gated_delta_rule", locals(), "out last_state:with_state")
    def gated_delta_rule_bp(self, q: In, k: In, v: In, decay: In, beta: In, state: In | None = None, mask: In | None = None, *, grad: In, grad_last_state: In | None = None, scale: float | None = None, normalize: bool = False, with_state: bool = False, **options: Unpack[Options]) -> Several:
        """The gradient of `gated_delta_rule` for each floating input, given `grad` at its result. Returns (d_q, d_k, d_v, d_decay, d_beta, d_state)."""
        return self._apply("gated_delta_rule_bp", locals(), "d_q d_k d_v d_decay d_beta d_state:state", as_tuple=True)
    def gather(self, x: In, indices: In, *, axis: int = 0, **options: Unpack[Options]) -> One:
        """The slices of `x` at `indices` along `axis`, as in an embedding lookup. Negative indices count from the end, and one out of range is an error, unless the result is empty."""
        return self._apply("gather", locals())
    def gather_bp(self, x: In, indices: In, grad: In, *, axis: int = 0, **options: Unpack[Options]) -> One:
        """The gradient of `gather` for each floating input, given `grad` at its result."""
        return self._apply("gather_bp", locals(), "d_x")
    def gather_elements(self, x: In, indices: In, *, axis: int = 0, **options: Unpack[Options]) -> One:
        """For each index, the element of `x` at the index's own place, with its position on `axis` replaced."""
        return self._apply("gather_elements", locals())
    def gather_elements_bp(self, x: In, indices: In, grad: In, *, axis: int = 0, **options: Unpack[Options]) -> One:
        """The gradient of `gather_elements` for each floating input, given `grad` at its result."""
        return self._apply("gather_elements_bp", locals(), "d_x")
    def gather_nd(self, x: In, indices: In, *, batch_dims: int = 0, **options: Unpack[Options]) -> One:
        """The slices of `x` at the coordinates along the last axis of `indices`. The two share `batch_dims` axes."""
        return self._apply("gather_nd", locals())
    def gather_nd_bp(self, x: In, indices: In, grad: In, *, batch_dims: int = 0, **options: Unpack[Options]) -> One:
        """The gradient of `gather_nd` for each floating input, given `grad` at its result."""
        return self._apply("gather_nd_bp", locals(), "d_x")
    def gelu(self, x: In, *, approximate: Literal["none", "tanh"] = "none", **options: Unpack[Options]) -> One:
        """`x` times the normal distribution function of `x`, or its approximation by tanh."""
        return self._apply("gelu", locals())
    def gelu_bp(self, x: In, grad: In, *, approximate: Literal["none", "tanh"] = "none", **options: Unpack[Options]) -> One:
        """The gradient of `gelu` for each floating input, given `grad` at its result."""
        return self._apply("gelu_bp", locals(), "d_x")
    def gemm(self, a: In, b: In, c: In | None = None, *, alpha: float = 1.0, beta: float = 1.0, trans_a: bool = False, trans_b: bool = False, **options: Unpack[Options]) -> One:
        """alpha · a · b + beta · c, for two matrices and a `c` that broadcasts to their product."""
        return self._apply("gemm", locals())
    def gemm_bp(self, a: In, b: In, c: In | None = None, *, grad: In, alpha: float = 1.0, beta: float = 1.0, trans_a: bool = False, trans_b: bool = False, **options: Unpack[Options]) -> Several:
        """The gradient of `gemm` for each floating input, given `grad` at its result. Returns (d_a, d_b, d_c)."""
        return self._apply("gemm_bp", locals(), "d_a d_b d_c:c", as_tuple=True)
    def greater(self, a: In, b: In, **options: Unpack[Options]) -> One:
        """a > b, as bool."""
        return self._apply("greater", locals())
    def greater_or_equal(self, a: In, b: In, **options: Unpack[Options]) -> One:
        """a ≥ b, as bool."""
        return self._apply("greater_or_equal", locals())
    def identity(self, x: In, **options: Unpack[Options]) -> One:
        """`x` itself."""
        return self._apply("identity", locals())
    def identity_bp(self, x: In, grad: In, **options: Unpack[Options]) -> One:
        """The gradient of `identity` for each floating input, given `grad` at its result."""
        return self._apply("identity_bp", locals(), "d_x")
    def if_(self, then: In, otherwise: In, condition: Size | In, **options: Unpack[Options]) -> One:
        """`then` unless `condition` is 0, and else `otherwise`, which may have another shape. In a graph, nodes that only the other one needs are neither checked nor run."""
        return self._apply("if", locals())
    def if_bp(self, then: In, otherwise: In, grad: In, condition: Size | In, **options: Unpack[Options]) -> Several:
        """The gradient of `if` for each floating input, given `grad` at its result. Returns (d_then, d_otherwise)."""
        return self._apply("if_bp", locals(), "d_then d_otherwise", as_tuple=True)
    def instance_norm(self, x: In, gain: In | None = None, bias: In | None = None, *, epsilon: float = 1e-05, **options: Unpack[Options]) -> One:
        """`layer_norm` of each channel of each row of `x` [B,C,...], with a `gain` and `bias` [C]."""
        return self._apply("instance_norm", locals())
    def instance_norm_bp(self, x: In, gain: In | None = None, bias: In | None = None, *, grad: In, epsilon: float = 1e-05, **options: Unpack[Options]) -> Several:
        """The gradient of `instance_norm` for each floating input, given `grad` at its result. Returns (d_x, d_gain, d_bias)."""
        return self._apply("instance_norm_bp", locals(), "d_x d_gain:gain d_bias:bias", as_tuple=True)
    def is_inf(self, x: In, *, detect_negative: bool = True, detect_positive: bool = True, **options: Unpack[Options]) -> One:
        """Whether `x` is an infinity of a detected sign."""
        return self._apply("is_inf", locals())
    def is_nan(self, x: In, **options: Unpack[Options]) -> One:
        """Whether `x` is NaN."""
        return self._apply("is_nan", locals())
    def layer_norm(self, x: In, gain: In | None = None, bias: In | None = None, axes: Sizes | In = (-1,), *, epsilon: float = 1e-05, channels_first: bool = False, **options: Unpack[Options]) -> One:
        """(x − mean) / √(variance + epsilon) over `axes`, times `gain`, plus `bias`. A gain or bias of one axis runs along axis 1 if `channels_first`, else along the last; other ranks broadcast. `epsilon: 0` is ND4J's op, where a constant group gives the bias."""
        return self._apply("layer_norm", locals())
    def layer_norm_bp(self, x: In, gain: In | None = None, bias: In | None = None, axes: Sizes | In = (-1,), *, grad: In, epsilon: float = 1e-05, channels_first: bool = False, **options: Unpack[Options]) -> Several:
        """The gradient of `layer_norm` for each floating input, given `grad` at its result. Returns (d_x, d_gain, d_bias)."""
        return self._apply("layer_norm_bp", locals(), "d_x d_gain:gain d_bias:bias", as_tuple=True)
    def leaky_relu(self, x: In, *, alpha: float = 0.01, **options: Unpack[Options]) -> One:
        """`x`, times `alpha` where it is negative."""
        return self._apply("leaky_relu", locals())
    def leaky_relu_bp(self, x: In, grad: In, *, alpha: float = 0.01, **options: Unpack[Options]) -> One:
        """The gradient of `leaky_relu` for each floating input, given `grad` at its result."""
        return self._apply("leaky_relu_bp", locals(), "d_x")
    def less(self, a: In, b: In, **options: Unpack[Options]) -> One:
        """a < b, as bool."""
        return self._apply("less", locals())
    def less_or_equal(self, a: In, b: In, **options: Unpack[Options]) -> One:
        """a ≤ b, as bool."""
        return self._apply("less_or_equal", locals())
    def log(self, x: In, **options: Unpack[Options]) -> One:
        """The natural logarithm."""
        return self._apply("log", locals())
    def log_bp(self, x: In, grad: In, **options: Unpack[Options]) -> One:
        """The gradient of `log` for each floating input, given `grad` at its result."""
        return self._apply("log_bp", locals(), "d_x")
    def log_softmax(self, x: In, *, axis: int = -1, **options: Unpack[Options]) -> One:
        """The logarithm of `softmax`, without its underflow."""
        return self._apply("log_softmax", locals())
    def log_softmax_bp(self, x: In, grad: In, *, axis: int = -1, **options: Unpack[Options]) -> One:
        """The gradient of `log_softmax` for each floating input, given `grad` at its result."""
        return self._apply("log_softmax_bp", locals(), "d_x")
    def lp_normalization(self, x: In, *, axis: int = -1, p: Literal[1, 2] = 2, **options: Unpack[Options]) -> One:
        """`x` over its L1 or L2 norm along `axis`. A vector of zeros stays zeros."""
        return self._apply("lp_normalization", locals())
    def lp_normalization_bp(self, x: In, grad: In, *, axis: int = -1, p: Literal[1, 2] = 2, **options: Unpack[Options]) -> One:
        """The gradient of `lp_normalization` for each floating input, given `grad` at its result."""
        return self._apply("lp_normalization_bp", locals(), "d_x")
    def matmul(self, a: In, b: In, *, transpose_a: bool = False, transpose_b: bool = False, **options: Unpack[Options]) -> One:
        """The matrix product, with NumPy's broadcasting and its rules for vectors. The transposes swap the last two axes first."""
        return self._apply("matmul", locals())
    def matmul_bp(self, a: In, b: In, grad: In, *, transpose_a: bool = False, transpose_b: bool = False, **options: Unpack[Options]) -> Several:
        """The gradient of `matmul` for each floating input, given `grad` at its result. Returns (d_a, d_b)."""
        return self._apply("matmul_bp", locals(), "d_a d_b", as_tuple=True)
    def max(self, a: In, b: In, **options: Unpack[Options]) -> One:
        """The larger of the two, or NaN if either is."""
        return self._apply("max", locals())
    def max_bp(self, a: In, b: In, grad: In, **options: Unpack[Options]) -> Several:
        """The gradient of `max` for each floating input, given `grad` at its result. Returns (d_a, d_b)."""
        return self._apply("max_bp", locals(), "d_a d_b", as_tuple=True)
    def max_pool(self, x: In, kernel_shape: Sequence[int], *, strides: Sequence[int] | None = None, pads: Sequence[int] | None = None, dilations: Sequence[int] | None = None, auto_pad: Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"] = "NOTSET", ceil_mode: bool = False, **options: Unpack[Options]) -> One:
        """The largest element in each window of `x` [B,C,...]. With `ceil_mode`, the last window may hang over the end."""
        return self._apply("max_pool", locals())
    def max_pool_bp(self, x: In, grad: In, kernel_shape: Sequence[int], *, strides: Sequence[int] | None = None, pads: Sequence[int] | None = None, dilations: Sequence[int] | None = None, auto_pad: Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"] = "NOTSET", ceil_mode: bool = False, **options: Unpack[Options]) -> One:
        """The gradient of `max_pool` for each floating input, given `grad` at its result."""
        return self._apply("max_pool_bp", locals(), "d_x")
    def min(self, a: In, b: In, **options: Unpack[Options]) -> One:
        """The smaller of the two, or NaN if either is."""
        return self._apply("min", locals())
    def min_bp(self, a: In, b: In, grad: In, **options: Unpack[Options]) -> Several:
        """The gradient of `min` for each floating input, given `grad` at its result. Returns (d_a, d_b)."""
        return self._apply("min_bp", locals(), "d_a d_b", as_tuple=True)
    def mod(self, a: In, b: In, *, fmod: bool = False, **options: Unpack[Options]) -> One:
        """The remainder of a / b, with the sign of `b`, or with `fmod` that of `a`."""
        return self._apply("mod", locals())
    def mod_bp(self, a: In, b: In, grad: In, *, fmod: bool = False, **options: Unpack[Options]) -> Several:
        """The gradient of `mod` for each floating input, given `grad` at its result. Returns (d_a, d_b)."""
        return self._apply("mod_bp", locals(), "d_a d_b", as_tuple=True)
    def mul(self, a: In, b: In, **options: Unpack[Options]) -> One:
        """a × b."""
        return self._apply("mul", locals())
    def mul_bp(self, a: In, b: In, grad: In, **options: Unpack[Options]) -> Several:
        """The gradient of `mul` for each floating input, given `grad` at its result. Returns (d_a, d_b)."""
        return self._apply("mul_bp", locals(), "d_a d_b", as_tuple=True)
    @overload
    def multi_head_dot_product_attention(self, queries: In, keys: In, values: In, wq: In, wk: In, wv: In, wo: In, mask: In | None = None, *, scaled: bool = True, with_weights: Literal[False] = False, **options: Unpack[Options]) -> One: ...
    @overload
    def multi_head_dot_product_attention(self, queries: In, keys: In, values: In, wq: In, wk: In, wv: In, wo: In, mask: In | None = None, *, scaled: bool = True, with_weights: Literal[True], **options: Unpack[Options]) -> Several: ...
    @overload
    def multi_head_dot_product_attention(self, queries: In, keys: In, values: In, wq: In, wk: In, wv: In, wo: In, mask: In | None = None, *, scaled: bool = True, with_weights: bool = False, **options: Unpack[Options]) -> One | Several: ...
    def multi_head_dot_product_attention(self, queries: In, keys: In, values: In, wq: In, wk: In, wv: In, wo: In, mask: In | None = None, *, scaled: bool = True, with_weights: bool = False, **options: Unpack[Options]) -> Any:
        """Projects queries, keys and values ([B,F,T]) with wq, wk ([H,P,F]) and wv ([H,Pv,F]), attends as `dot_product_attention` does, joins the heads as row h·Pv + p, and applies wo [H·Pv,O]. Gives [B,O,Tq] and `weights` [B,H,Tk,Tq]."""
        return self._apply("multi_head_dot_product_attention", locals(), "out weights:with_weights")
    def multi_head_dot_product_attention_bp(self, queries: In, keys: In, values: In, wq: In, wk: In, wv: In, wo: In, mask: In | None = None, *, grad: In, grad_weights: In | None = None, scaled: bool = True, with_weights: bool = False, **options: Unpack[Options]) -> Several:
        """The gradient of `multi_head_dot_product_attention` for each floating input, given `grad` at its result. Returns (d_queries, d_keys, d_values, d_wq, d_wk, d_wv, d_wo)."""
        return self._apply("multi_head_dot_product_attention_bp", locals(), "d_queries d_keys d_values d_wq d_wk d_wv d_wo", as_tuple=True)
    def multi_head_project(self, x: In, weights: In, **options: Unpack[Options]) -> One:
        """Projects x [B,F,T] with weights [H,P,F] to [B,H,P,T]."""
        return self._apply("multi_head_project", locals())
    def multi_head_project_bp(self, x: In, weights: In, grad: In, **options: Unpack[Options]) -> Several:
        """The gradient of `multi_head_project` for each floating input, given `grad` at its result. Returns (d_x, d_weights)."""
        return self._apply("multi_head_project_bp", locals(), "d_x d_weights", as_tuple=True)
    def neg(self, x: In, **options: Unpack[Options]) -> One:
        """−x."""
        return self._apply("neg", locals())
    def neg_bp(self, x: In, grad: In, **options: Unpack[Options]) -> One:
        """The gradient of `neg` for each floating input, given `grad` at its result."""
        return self._apply("neg_bp", locals(), "d_x")
    def not_(self, x: In, **options: Unpack[Options]) -> One:
        """Whether `x` is false."""
        return self._apply("not", locals())
    def one_hot(self, indices: In, depth: Size | In, values: In | None = None, *, axis: int = -1, **options: Unpack[Options]) -> One:
        """A new axis of size `depth` that is `values[1]` at each index and `values[0]` elsewhere: by default float32 1 and 0. Negative indices count from the end."""
        return self._apply("one_hot", locals())
    def or_(self, a: In, b: In, **options: Unpack[Options]) -> One:
        """Whether either is true."""
        return self._apply("or", locals())
    def pad(self, x: In, pads: Sizes | In, constant_value: In | None = None, axes: Sizes | In | None = None, *, mode: Literal["constant", "edge", "reflect", "wrap"] = "constant", **options: Unpack[Options]) -> One:
        """Pads with `constant_value`, or zero, or by `mode` with elements of `x`. `pads` holds the count before each axis, then the count after each; a negative count cuts."""
        return self._apply("pad", locals())
    def pad_bp(self, x: In, pads: Sizes | In, constant_value: In | None = None, axes: Sizes | In | None = None, *, grad: In, mode: Literal["constant", "edge", "reflect", "wrap"] = "constant", **options: Unpack[Options]) -> Several:
        """The gradient of `pad` for each floating input, given `grad` at its result. Returns (d_x, d_constant_value)."""
        return self._apply("pad_bp", locals(), "d_x d_constant_value:constant_value", as_tuple=True)
    def pow(self, a: In, b: In, **options: Unpack[Options]) -> One:
        """`a` to the power `b`."""
        return self._apply("pow", locals())
    def pow_bp(self, a: In, b: In, grad: In, **options: Unpack[Options]) -> Several:
        """The gradient of `pow` for each floating input, given `grad` at its result. Returns (d_a, d_b)."""
        return self._apply("pow_bp", locals(), "d_a d_b", as_tuple=True)
    def quantize_linear(self, x: In, scale: In, zero_point: In | None = None, *, to: Literal["uint8", "int8", "int16"] = "uint8", axis: int = 1, block_size: int = 0, **options: Unpack[Options]) -> One:
        """round(x / scale) + zero_point, held within the dtype `to`. The inverse of `dequantize_linear`."""
        return self._apply("quantize_linear", locals())
    def range(self, limit: Size | In, *, start: Size | In = 0, delta: Size | In = 1, dtype: str = "int64", **options: Unpack[Options]) -> One:
        """The whole numbers from `start` up to but not including `limit`, in steps of `delta`."""
        return self._apply("range", locals())
    def reciprocal(self, x: In, **options: Unpack[Options]) -> One:
        """1 / x."""
        return self._apply("reciprocal", locals())
    def reciprocal_bp(self, x: In, grad: In, **options: Unpack[Options]) -> One:
        """The gradient of `reciprocal` for each floating input, given `grad` at its result."""
        return self._apply("reciprocal_bp", locals(), "d_x")
    def reduce_l1(self, x: In, axes: Sizes | In | None = None, *, keepdims: bool = True, noop_with_empty_axes: bool = False, **options: Unpack[Options]) -> One:
        """The sum of absolute values over `axes`, by default all of them."""
        return self._apply("reduce_l1", locals())
    def reduce_l1_bp(self, x: In, grad: In, axes: Sizes | In | None = None, *, keepdims: bool = True, noop_with_empty_axes: bool = False, **options: Unpack[Options]) -> One:
        """The gradient of `reduce_l1` for each floating input, given `grad` at its result."""
        return self._apply("reduce_l1_bp", locals(), "d_x")
    def reduce_l2(self, x: In, axes: Sizes | In | None = None, *, keepdims: bool = True, noop_with_empty_axes: bool = False, **options: Unpack[Options]) -> One:
        """The Euclidean length over `axes`, by default all of them."""
        return self._apply("reduce_l2", locals())
    def reduce_l2_bp(self, x: In, grad: In, axes: Sizes | In | None = None, *, keepdims: bool = True, noop_with_empty_axes: bool = False, **options: Unpack[Options]) -> One:
        """The gradient of `reduce_l2` for each floating input, given `grad` at its result."""
        return self._apply("reduce_l2_bp", locals(), "d_x")
    def reduce_log_sum(self, x: In, axes: Sizes | In | None = None, *, keepdims: bool = True, noop_with_empty_axes: bool = False, **options: Unpack[Options]) -> One:
        """The logarithm of the sum over `axes`, by default all of them."""
        return self._apply("reduce_log_sum", locals())
    def reduce_log_sum_bp(self, x: In, grad: In, axes: Sizes | In | None = None, *, keepdims: bool = True, noop_with_empty_axes: bool = False, **options: Unpack[Options]) -> One:
        """The gradient of `reduce_log_sum` for each floating input, given `grad` at its result."""
        return self._apply("reduce_log_sum_bp", locals(), "d_x")
    def reduce_log_sum_exp(self, x: In, axes: Sizes | In | None = None, *, keepdims: bool = True, noop_with_empty_axes: bool = False, **options: Unpack[Options]) -> One:
        """The logarithm of the sum of exponentials over `axes`, by default all of them."""
        return self._apply("reduce_log_sum_exp", locals())
    def reduce_log_sum_exp_bp(self, x: In, grad: In, axes: Sizes | In | None = None, *, keepdims: bool = True, noop_with_empty_axes: bool = False, **options: Unpack[Options]) -> One:
        """The gradient of `reduce_log_sum_exp` for each floating input, given `grad` at its result."""
        return self._apply("reduce_log_sum_exp_bp", locals(), "d_x")
    def reduce_max(self, x: In, axes: Sizes | In | None = None, *, keepdims: bool = True, noop_with_empty_axes: bool = False, **options: Unpack[Options]) -> One:
        """The largest element over `axes`, by default all of them."""
        return self._apply("reduce_max", locals())
    def reduce_max_bp(self, x: In, grad: In, axes: Sizes | In | None = None, *, keepdims: bool = True, noop_with_empty_axes: bool = False, **options: Unpack[Options]) -> One:
        """The gradient of `reduce_max` for each floating input, given `grad` at its result."""
        return self._apply("reduce_max_bp", locals(), "d_x")
    def reduce_mean(self, x: In, axes: Sizes | In | None = None, *, keepdims: bool = True, noop_with_empty_axes: bool = False, **options: Unpack[Options]) -> One:
        """The mean over `axes`, by default all of them."""
        return self._apply("reduce_mean", locals())
    def reduce_mean_bp(self, x: In, grad: In, axes: Sizes | In | None = None, *, keepdims: bool = True, noop_with_empty_axes: bool = False, **options: Unpack[Options]) -> One:
        """The gradient of `reduce_mean` for each floating input, given `grad` at its result."""
        return self._apply("reduce_mean_bp", locals(), "d_x")
    def reduce_min(self, x: In, axes: Sizes | In | None = None, *, keepdims: bool = True, noop_with_empty_axes: bool = False, **options: Unpack[Options]) -> One:
        """The smallest element over `axes`, by default all of them."""
        return self._apply("reduce_min", locals())
    def reduce_min_bp(self, x: In, grad: In, axes: Sizes | In | None = None, *, keepdims: bool = True, noop_with_empty_axes: bool = False, **options: Unpack[Options]) -> One:
        """The gradient of `reduce_min` for each floating input, given `grad` at its result."""
        return self._apply("reduce_min_bp", locals(), "d_x")
    def reduce_prod(self, x: In, axes: Sizes | In | None = None, *, keepdims: bool = True, noop_with_empty_axes: bool = False, **options: Unpack[Options]) -> One:
        """The product over `axes`, by default all of them."""
        return self._apply("reduce_prod", locals())
    def reduce_prod_bp(self, x: In, grad: In, axes: Sizes | In | None = None, *, keepdims: bool = True, noop_with_empty_axes: bool = False, **options: Unpack[Options]) -> One:
        """The gradient of `reduce_prod` for each floating input, given `grad` at its result."""
        return self._apply("reduce_prod_bp", locals(), "d_x")
    def reduce_sum(self, x: In, axes: Sizes | In | None = None, *, keepdims: bool = True, noop_with_empty_axes: bool = False, **options: Unpack[Options]) -> One:
        """The sum over `axes`, by default all of them."""
        return self._apply("reduce_sum", locals())
    def reduce_sum_bp(self, x: In, grad: In, axes: Sizes | In | None = None, *, keepdims: bool = True, noop_with_empty_axes: bool = False, **options: Unpack[Options]) -> One:
        """The gradient of `reduce_sum` for each floating input, given `grad` at its result."""
        return self._apply("reduce_sum_bp", locals(), "d_x")
    def reduce_sum_square(self, x: In, axes: Sizes | In | None = None, *, keepdims: bool = True, noop_with_empty_axes: bool = False, **options: Unpack[Options]) -> One:
        """The sum of squares over `axes`, by default all of them."""
        return self._apply("reduce_sum_square", locals())
    def reduce_sum_square_bp(self, x: In, grad: In, axes: Sizes | In | None = None, *, keepdims: bool = True, noop_with_empty_axes: bool = False, **options: Unpack[Options]) -> One:
        """The gradient of `reduce_sum_square` for each floating input, given `grad` at its result."""
        return self._apply("reduce_sum_square_bp", locals(), "d_x")
    def relu(self, x: In, **options: Unpack[Options]) -> One:
        """max(x, 0)."""
        return self._apply("relu", locals())
    def relu_bp(self, x: In, grad: In, **options: Unpack[Options]) -> One:
        """The gradient of `relu` for each floating input, given `grad` at its result."""
        return self._apply("relu_bp", locals(), "d_x")
    def reshape(self, x: In, shape: Sizes | In, *, allowzero: bool = False, **options: Unpack[Options]) -> One:
        """The same elements in another shape. One size may be -1 (whatever fits), and a 0 keeps the size of `x` on that axis unless `allowzero`."""
        return self._apply("reshape", locals())
    def reshape_bp(self, x: In, grad: In, shape: Sizes | In, *, allowzero: bool = False, **options: Unpack[Options]) -> One:
        """The gradient of `reshape` for each floating input, given `grad` at its result."""
        return self._apply("reshape_bp", locals(), "d_x")
    def resize(self, x: In, sizes: Sizes | In, scales: In | None = None, axes: Sizes | In | None = None, *, mode: Literal["nearest", "linear", "cubic"] = "nearest", coordinate_transformation_mode: Literal["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"] = "half_pixel", nearest_mode: Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"] = "round_prefer_floor", cubic_coeff_a: float = -0.75, exclude_outside: bool = False, antialias: bool = False, **options: Unpack[Options]) -> One:
        """`x` interpolated to `sizes` along `axes`, by default all of them. Where the sizes were rounded from factors, `scales` holds those factors, which then place the results. Only "nearest" takes integers."""
        return self._apply("resize", locals())
    def resize_bp(self, x: In, sizes: Sizes | In, scales: In | None = None, axes: Sizes | In | None = None, *, grad: In, mode: Literal["nearest", "linear", "cubic"] = "nearest", coordinate_transformation_mode: Literal["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"] = "half_pixel", nearest_mode: Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"] = "round_prefer_floor", cubic_coeff_a: float = -0.75, exclude_outside: bool = False, antialias: bool = False, **options: Unpack[Options]) -> One:
        """The gradient of `resize` for each floating input, given `grad` at its result."""
        return self._apply("resize_bp", locals(), "d_x")
    def rms_norm(self, x: In, gain: In | None = None, axes: Sizes | In = (-1,), *, epsilon: float = 1e-05, **options: Unpack[Options]) -> One:
        """x / √(mean of x² + epsilon) over `axes`, times `gain`."""
        return self._apply("rms_norm", locals())
    def rms_norm_bp(self, x: In, gain: In | None = None, axes: Sizes | In = (-1,), *, grad: In, epsilon: float = 1e-05, **options: Unpack[Options]) -> Several:
        """The gradient of `rms_norm` for each floating input, given `grad` at its result. Returns (d_x, d_gain)."""
        return self._apply("rms_norm_bp", locals(), "d_x d_gain:gain", as_tuple=True)
    def rotary_embedding(self, x: In, cos_cache: In, sin_cache: In, position_ids: In | None = None, *, interleaved: bool = False, num_heads: int = 0, rotary_embedding_dim: int = 0, **options: Unpack[Options]) -> One:
        """Rotates pairs of features by their position's angles. `x` is [B,H,T,D], or [B,T,H·D] with `num_heads`. The first R = `rotary_embedding_dim` features turn, by default all: neighbours if `interleaved`, else the two halves. The caches are [B,T,R/2], or [positions,R/2] with `position_ids` [B,T]."""
        return self._apply("rotary_embedding", locals())
    def rotary_embedding_bp(self, x: In, cos_cache: In, sin_cache: In, position_ids: In | None = None, *, grad: In, interleaved: bool = False, num_heads: int = 0, rotary_embedding_dim: int = 0, **options: Unpack[Options]) -> Several:
        """The gradient of `rotary_embedding` for each floating input, given `grad` at its result. Returns (d_x, d_cos_cache, d_sin_cache)."""
        return self._apply("rotary_embedding_bp", locals(), "d_x d_cos_cache d_sin_cache", as_tuple=True)
    def round(self, x: In, **options: Unpack[Options]) -> One:
        """Rounds to the nearest whole number, and halves to the even one."""
        return self._apply("round", locals())
    def round_bp(self, x: In, grad: In, **options: Unpack[Options]) -> One:
        """The gradient of `round` for each floating input, given `grad` at its result."""
        return self._apply("round_bp", locals(), "d_x")
    def scatter_elements(self, x: In, indices: In, updates: In, *, axis: int = 0, reduction: Literal["none", "add", "mul", "max", "min", "mean"] = "none", **options: Unpack[Options]) -> One:
        """`x` with each update written where `gather_elements` would read it, or combined with what is there by `reduction`. Of several updates written to one place, the last stays. A "mean" of integers is rounded down."""
        return self._apply("scatter_elements", locals())
    def scatter_elements_bp(self, x: In, indices: In, updates: In, grad: In, *, axis: int = 0, reduction: Literal["none", "add", "mul", "max", "min", "mean"] = "none", **options: Unpack[Options]) -> Several:
        """The gradient of `scatter_elements` for each floating input, given `grad` at its result. Returns (d_x, d_updates)."""
        return self._apply("scatter_elements_bp", locals(), "d_x d_updates", as_tuple=True)
    def scatter_nd(self, x: In, indices: In, updates: In, *, reduction: Literal["none", "add", "mul", "max", "min", "mean"] = "none", **options: Unpack[Options]) -> One:
        """`x` with each slice of `updates` written where `gather_nd` would read it, or combined with what is there by `reduction`. Of several slices written to one place, the last stays."""
        return self._apply("scatter_nd", locals())
    def scatter_nd_bp(self, x: In, indices: In, updates: In, grad: In, *, reduction: Literal["none", "add", "mul", "max", "min", "mean"] = "none", **options: Unpack[Options]) -> Several:
        """The gradient of `scatter_nd` for each floating input, given `grad` at its result. Returns (d_x, d_updates)."""
        return self._apply("scatter_nd_bp", locals(), "d_x d_updates", as_tuple=True)
    def sequence_mask(self, lengths: In, maxlen: Size | In | None = None, *, dtype: str = "bool", **options: Unpack[Options]) -> One:
        """out[..., j] = j < lengths[...]. The width is `maxlen` or the longest length if larger: it never truncates."""
        return self._apply("sequence_mask", locals())
    def shape(self, x: In, *, start: int = 0, end: int | None = None, **options: Unpack[Options]) -> One:
        """The sizes of `x` from axis `start` up to `end`, as int64."""
        return self._apply("shape", locals())
    def sigmoid(self, x: In, **options: Unpack[Options]) -> One:
        """1 / (1 + exp(−x))."""
        return self._apply("sigmoid", locals())
    def sigmoid_bp(self, x: In, grad: In, **options: Unpack[Options]) -> One:
        """The gradient of `sigmoid` for each floating input, given `grad` at its result."""
        return self._apply("sigmoid_bp", locals(), "d_x")
    def sign(self, x: In, **options: Unpack[Options]) -> One:
        """−1, 0 or 1, by the sign of `x`."""
        return self._apply("sign", locals())
    def sign_bp(self, x: In, grad: In, **options: Unpack[Options]) -> One:
        """The gradient of `sign` for each floating input, given `grad` at its result."""
        return self._apply("sign_bp", locals(), "d_x")
    def sin(self, x: In, **options: Unpack[Options]) -> One:
        """The sine, of radians."""
        return self._apply("sin", locals())
    def sin_bp(self, x: In, grad: In, **options: Unpack[Options]) -> One:
        """The gradient of `sin` for each floating input, given `grad` at its result."""
        return self._apply("sin_bp", locals(), "d_x")
    def size(self, x: In, **options: Unpack[Options]) -> One:
        """The number of elements, as int64."""
        return self._apply("size", locals())
    def slice(self, x: In, starts: Sizes | In, ends: Sizes | In, axes: Sizes | In | None = None, steps: Sizes | In | None = None, **options: Unpack[Options]) -> One:
        """Slices several axes, the first ones by default. Negative positions count from the end, and all are clamped."""
        return self._apply("slice", locals())
    def slice_bp(self, x: In, grad: In, starts: Sizes | In, ends: Sizes | In, axes: Sizes | In | None = None, steps: Sizes | In | None = None, **options: Unpack[Options]) -> One:
        """The gradient of `slice` for each floating input, given `grad` at its result."""
        return self._apply("slice_bp", locals(), "d_x")
    def softmax(self, x: In, *, axis: int = -1, **options: Unpack[Options]) -> One:
        """exp(x) over its sum along `axis`."""
        return self._apply("softmax", locals())
    def softmax_bp(self, x: In, grad: In, *, axis: int = -1, **options: Unpack[Options]) -> One:
        """The gradient of `softmax` for each floating input, given `grad` at its result."""
        return self._apply("softmax_bp", locals(), "d_x")
    def softplus(self, x: In, **options: Unpack[Options]) -> One:
        """log(1 + exp(x))."""
        return self._apply("softplus", locals())
    def softplus_bp(self, x: In, grad: In, **options: Unpack[Options]) -> One:
        """The gradient of `softplus` for each floating input, given `grad` at its result."""
        return self._apply("softplus_bp", locals(), "d_x")
    def split(self, x: In, split: Sizes | In | None = None, *, axis: int = 0, num_outputs: int | None = None, **options: Unpack[Options]) -> Listed:
        """Cuts `x` along `axis`, into the sizes in `split` or into `num_outputs` equal parts, the last maybe smaller."""
        return self._apply("split", locals())
    def split_bp(self, x: In, grad: Sequence[In], split: Sizes | In | None = None, *, axis: int = 0, num_outputs: int | None = None, **options: Unpack[Options]) -> One:
        """The gradient of `split` for each floating input, given `grad` at its result."""
        return self._apply("split_bp", locals(), "d_x")
    def sqrt(self, x: In, **options: Unpack[Options]) -> One:
        """The square root."""
        return self._apply("sqrt", locals())
    def sqrt_bp(self, x: In, grad: In, **options: Unpack[Options]) -> One:
        """The gradient of `sqrt` for each floating input, given `grad` at its result."""
        return self._apply("sqrt_bp", locals(), "d_x")
    def squeeze(self, x: In, axes: Sizes | In | None = None, **options: Unpack[Options]) -> One:
        """Removes axes of size 1: those in `axes`, or else all of them."""
        return self._apply("squeeze", locals())
    def squeeze_bp(self, x: In, grad: In, axes: Sizes | In | None = None, **options: Unpack[Options]) -> One:
        """The gradient of `squeeze` for each floating input, given `grad` at its result."""
        return self._apply("squeeze_bp", locals(), "d_x")
    def standardize(self, x: In, axes: Sizes | In = (-1,), **options: Unpack[Options]) -> One:
        """`layer_norm` with no gain, bias or epsilon."""
        return self._apply("standardize", locals())
    def standardize_bp(self, x: In, grad: In, axes: Sizes | In = (-1,), **options: Unpack[Options]) -> One:
        """The gradient of `standardize` for each floating input, given `grad` at its result."""
        return self._apply("standardize_bp", locals(), "d_x")
    def sub(self, a: In, b: In, **options: Unpack[Options]) -> One:
        """a − b."""
        return self._apply("sub", locals())
    def sub_bp(self, a: In, b: In, grad: In, **options: Unpack[Options]) -> Several:
        """The gradient of `sub` for each floating input, given `grad` at its result. Returns (d_a, d_b)."""
        return self._apply("sub_bp", locals(), "d_a d_b", as_tuple=True)
    def swish(self, x: In, *, alpha: float = 1.0, **options: Unpack[Options]) -> One:
        """x · sigmoid(alpha · x), also known as SiLU."""
        return self._apply("swish", locals())
    def swish_bp(self, x: In, grad: In, *, alpha: float = 1.0, **options: Unpack[Options]) -> One:
        """The gradient of `swish` for each floating input, given `grad` at its result."""
        return self._apply("swish_bp", locals(), "d_x")
    def tanh(self, x: In, **options: Unpack[Options]) -> One:
        """The hyperbolic tangent."""
        return self._apply("tanh", locals())
    def tanh_bp(self, x: In, grad: In, **options: Unpack[Options]) -> One:
        """The gradient of `tanh` for each floating input, given `grad` at its result."""
        return self._apply("tanh_bp", locals(), "d_x")
    def tile(self, x: In, repeats: Sizes | In, **options: Unpack[Options]) -> One:
        """Repeats `x` along each axis."""
        return self._apply("tile", locals())
    def tile_bp(self, x: In, grad: In, repeats: Sizes | In, **options: Unpack[Options]) -> One:
        """The gradient of `tile` for each floating input, given `grad` at its result."""
        return self._apply("tile_bp", locals(), "d_x")
    def top_k(self, x: In, k: Size | In, *, axis: int = -1, largest: bool = True, sorted: bool = True, **options: Unpack[Options]) -> Several:
        """The `k` largest or smallest elements along `axis`, always in order, and their int64 `indices`. The earlier of equal elements comes first, and NaN counts as the largest. Returns (out, indices)."""
        return self._apply("top_k", locals(), "out indices", as_tuple=True)
    def top_k_bp(self, x: In, grad: In, k: Size | In, *, axis: int = -1, largest: bool = True, sorted: bool = True, **options: Unpack[Options]) -> One:
        """The gradient of `top_k` for each floating input, given `grad` at its result."""
        return self._apply("top_k_bp", locals(), "d_x")
    def transpose(self, x: In, *, perm: Sequence[int] | None = None, **options: Unpack[Options]) -> One:
        """Reorders the axes: by `perm`, or else in reverse."""
        return self._apply("transpose", locals())
    def transpose_bp(self, x: In, grad: In, *, perm: Sequence[int] | None = None, **options: Unpack[Options]) -> One:
        """The gradient of `transpose` for each floating input, given `grad` at its result."""
        return self._apply("transpose_bp", locals(), "d_x")
    def trilu(self, x: In, k: Size | In = 0, *, upper: bool = True, **options: Unpack[Options]) -> One:
        """Keeps the upper or lower triangle of the last two axes, from diagonal `k`, and zeroes the rest."""
        return self._apply("trilu", locals())
    def trilu_bp(self, x: In, grad: In, k: Size | In = 0, *, upper: bool = True, **options: Unpack[Options]) -> One:
        """The gradient of `trilu` for each floating input, given `grad` at its result."""
        return self._apply("trilu_bp", locals(), "d_x")
    def unsqueeze(self, x: In, axes: Sizes | In, **options: Unpack[Options]) -> One:
        """Inserts axes of size 1, at these positions of the result."""
        return self._apply("unsqueeze", locals())
    def unsqueeze_bp(self, x: In, grad: In, axes: Sizes | In, **options: Unpack[Options]) -> One:
        """The gradient of `unsqueeze` for each floating input, given `grad` at its result."""
        return self._apply("unsqueeze_bp", locals(), "d_x")
    def where(self, condition: In, a: In, b: In, **options: Unpack[Options]) -> One:
        """`a` where `condition` is true or not zero, and `b` elsewhere."""
        return self._apply("where", locals())
    def where_bp(self, condition: In, a: In, b: In, grad: In, **options: Unpack[Options]) -> Several:
        """The gradient of `where` for each floating input, given `grad` at its result. Returns (d_a, d_b)."""
        return self._apply("where_bp", locals(), "d_a d_b", as_tuple=True)
    def xor(self, a: In, b: In, **options: Unpack[Options]) -> One:
        """Whether exactly one is true."""
        return self._apply("xor", locals())
