"""The engine's own table of cases, and those of its tests that hold for any device."""

# ruff: noqa: F401 (pytest collects what is imported)

from tests.engine.checks import about, assert_close, for_each_row, pairs
from tests.engine.table import CASES
from tests.engine.table.case import each
from tests.engine.test_attention import (
    test_hidden_keys_and_blind_queries_get_zero_gradients_and_spread_no_nan,
    test_nan_at_a_key_changes_no_bit_for_the_queries_that_cannot_see_it,
    test_nan_that_a_query_sees_reaches_its_result,
)
from tests.engine.test_errors import test_bad_data
from tests.engine.test_gradients import (
    SMOOTH,
    check_against_differences,
    check_against_float64,
    model,
    test_a_constant_row_with_no_epsilon_has_zero_gradient,
    test_a_norm_whose_variance_is_beyond_float32_has_its_gradient,
    test_a_seed_and_a_replaced_constant_reach_the_gradient,
    test_gradient_at_ties_zeros_and_extremes,
    test_graph_gradients_sum_over_uses_and_broadcasts_and_are_zero_where_unused,
)
from tests.engine.test_ops import test_op_on_strided_views, test_the_catalogues_example_runs, unaligned
from tests.engine.test_random_graphs import test_gradients_equal_finite_differences, test_planned_equals_unplanned
from tests.engine.test_recorded import test_recorded_call
from tests.engine.test_running import (
    layer,
    test_a_call_is_explained_without_data,
    test_an_inline_constant_is_read_anew_by_each_call_and_not_kept,
    test_later_runs_never_overwrite_a_result_that_is_still_held,
    test_results_share_memory_with_nothing,
)
from tests.engine.test_sizes import (
    test_a_mask_may_be_as_wide_as_lengths_that_the_graph_computes,
    test_a_shape_may_come_from_an_input,
    test_sizes_that_break_the_compilers_assumptions,
)

from .watch import watched


@for_each_row(CASES)
def test_op(engine, case):
    """Every row in every dtype."""
    for dtype in case.dtypes:
        inputs = case.inputs(dtype)
        # Tensor cores take attention's weights in half precision, which is one more rounding than on the CPU.
        roundings = 2 if "attention" in case.op and dtype in ("float16", "bfloat16") else 1
        with about(dtype):
            actual = watched(engine.bind_op(case.op, each(unaligned, inputs), case.attrs))
            for array, (values, wanted) in pairs(actual, case.expected(inputs, dtype)):
                assert array.flags.c_contiguous and array.flags.writeable
                by_element = case.record["family"] == "elementwise"
                assert_close(array, values, wanted, by_element=by_element, roundings=roundings)


class Watching:
    def __init__(self, engine):
        self.run_op = lambda *call: watched(engine.bind_op(*call))


@for_each_row(SMOOTH)
def test_gradient(engine, case):
    check_against_differences(Watching(engine), case)
    for dtype in {"float32", "float16", "bfloat16"} & set(case.dtypes):
        with about(dtype):
            check_against_float64(Watching(engine), case, dtype)
