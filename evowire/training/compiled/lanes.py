"""`Lanes`, a Numba type that holds one float32 for each row of a tile in vector registers.

An auto-vectorized loop keeps its running sum in memory between synapses. This type keeps it in
registers, at any SIMD width.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from evowire.algebra import Formula
from evowire.data.rows import TILE_SIZE
from evowire.losses import LOSSES
from evowire.network.neurons import NEURON_TYPES
from evowire.training.compiled.vector_math import (
    FAST_MATH_FLAGS,
    FLOAT_VECTOR_TYPE,
    DualAlgebra,
    DualNumber,
    Vector,
)

PARTIAL_SUM_COUNT = 8  # A sum over rows is stored as this many partial sums until it is read.
_PARTIAL_SUMS_TYPE = ir.VectorType(ir.FloatType(), PARTIAL_SUM_COUNT)
_INT32 = ir.IntType(32)


class _LanesType(types.Type):
    pass


LANES_TYPE = _LanesType("Lanes")


@register_model(_LanesType)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, FLOAT_VECTOR_TYPE)


def _define_intrinsic(
    *parameter_types: Any, return_type: Any = LANES_TYPE
) -> Callable[[Callable[..., Any]], Any]:
    """Return a decorator that makes `emit_code(builder, *arguments)` callable in kernels.

    None in `parameter_types` accepts any type. An array argument is passed as its data pointer.
    """

    def wrap_emitter(emit_code: Callable[..., Any]) -> Any:
        def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            arguments = []
            for argument_type, value in zip(signature.args, values, strict=True):
                if isinstance(argument_type, types.Array):
                    arguments.append(
                        context.make_array(argument_type)(context, builder, value).data
                    )
                else:
                    arguments.append(value)
            result = emit_code(builder, *arguments)
            if isinstance(result, tuple):
                return context.make_tuple(builder, return_type, result)
            return context.get_dummy_value() if result is None else result

        def resolve_signature(*actual_types: Any) -> Any:
            argument_types = [
                declared_type or actual_type
                for declared_type, actual_type in zip(parameter_types, actual_types, strict=True)
            ]
            return return_type(*argument_types), generate_code

        # Numba inspects the typing function's signature, so each arity needs its own.
        resolvers_by_arity = {
            1: lambda context, arg1: resolve_signature(arg1),
            2: lambda context, arg1, arg2: resolve_signature(arg1, arg2),
            3: lambda context, arg1, arg2, arg3: resolve_signature(arg1, arg2, arg3),
            4: lambda context, arg1, arg2, arg3, arg4: resolve_signature(arg1, arg2, arg3, arg4),
        }
        return intrinsic(resolvers_by_arity[len(parameter_types)])

    return wrap_emitter


def _emit_pointer(
    builder: Any, data: Any, offset: Any, vector_type: Any = FLOAT_VECTOR_TYPE
) -> Any:
    return builder.bitcast(builder.gep(data, [offset]), vector_type.as_pointer())


def _emit_partial_sums_pointer(builder: Any, data: Any, index: Any) -> Any:
    offset = builder.mul(index, index.type(PARTIAL_SUM_COUNT))
    return _emit_pointer(builder, data, offset, _PARTIAL_SUMS_TYPE)


def _emit_shuffle(builder: Any, vector: Any, lane_indices: list[int]) -> Any:
    mask = ir.Constant(ir.VectorType(_INT32, len(lane_indices)), lane_indices)
    return builder.shuffle_vector(vector, vector, mask)


def _emit_horizontal_sum(builder: Any, vector: Any) -> Any:
    while vector.type.count > 1:
        half_width = vector.type.count // 2
        low_half = _emit_shuffle(builder, vector, list(range(half_width)))
        high_half = _emit_shuffle(builder, vector, list(range(half_width, 2 * half_width)))
        vector = builder.fadd(low_half, high_half)
    return builder.extract_element(vector, _INT32(0))


def _emit_splat(builder: Any, scalar: Any) -> Any:
    vector = builder.insert_element(ir.Constant(FLOAT_VECTOR_TYPE, None), scalar, _INT32(0))
    return _emit_shuffle(builder, vector, [0] * TILE_SIZE)


splat = _define_intrinsic(types.float32)(_emit_splat)
reduce_sum = _define_intrinsic(LANES_TYPE, return_type=types.float32)(_emit_horizontal_sum)


@_define_intrinsic(None, types.intp, return_type=types.intp)
def load_index(builder: Any, data: Any, index: Any) -> Any:
    """Load `data[index]` from an int32 array, without Numba's check for a negative index."""
    return builder.sext(builder.load(builder.gep(data, [index])), index.type)


@_define_intrinsic(None, types.intp)
def load(builder: Any, data: Any, offset: Any) -> Any:
    return builder.load(_emit_pointer(builder, data, offset), align=4)


@_define_intrinsic(None, types.intp, LANES_TYPE, return_type=types.void)
def store(builder: Any, data: Any, offset: Any, lanes: Any) -> None:
    builder.store(lanes, _emit_pointer(builder, data, offset), align=4)


@_define_intrinsic(None, types.intp)
def load_splat(builder: Any, data: Any, index: Any) -> Any:
    return _emit_splat(builder, builder.load(builder.gep(data, [index])))


@_define_intrinsic(None, types.intp, LANES_TYPE, LANES_TYPE, return_type=types.void)
def accumulate_products(builder: Any, data: Any, index: Any, left: Any, right: Any) -> None:
    """Add the dot product of `left` and `right` to the partial sums of accumulator `index`."""
    pointer = _emit_partial_sums_pointer(builder, data, index)
    partial_sums = builder.load(pointer, align=4)
    for start in range(0, TILE_SIZE, PARTIAL_SUM_COUNT):
        lane_indices = list(range(start, start + PARTIAL_SUM_COUNT))
        left_slice = _emit_shuffle(builder, left, lane_indices)
        right_slice = _emit_shuffle(builder, right, lane_indices)
        products = builder.fmul(left_slice, right_slice, flags=FAST_MATH_FLAGS)
        partial_sums = builder.fadd(partial_sums, products, flags=FAST_MATH_FLAGS)
    builder.store(partial_sums, pointer, align=4)


@_define_intrinsic(None, types.intp, return_type=types.float32)
def pop_accumulated_sum(builder: Any, data: Any, index: Any) -> Any:
    """Return the total of the partial sums of accumulator `index`, and reset them to zero."""
    pointer = _emit_partial_sums_pointer(builder, data, index)
    partial_sums = builder.load(pointer, align=4)
    builder.store(ir.Constant(_PARTIAL_SUMS_TYPE, None), pointer, align=4)
    return _emit_horizontal_sum(builder, partial_sums)


@_define_intrinsic(LANES_TYPE, LANES_TYPE, LANES_TYPE, LANES_TYPE)
def where_greater(builder: Any, x: Any, threshold: Any, if_true: Any, if_false: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", x, threshold), if_true, if_false)


@_define_intrinsic(LANES_TYPE)
def exp(builder: Any, x: Any) -> Any:
    return Vector(builder, x).exp().register


@_define_intrinsic(LANES_TYPE)
def log(builder: Any, x: Any) -> Any:
    return Vector(builder, x).log().register


@_define_intrinsic(LANES_TYPE)
def sqrt(builder: Any, x: Any) -> Any:
    return Vector(builder, x).call_intrinsic("sqrt").register


def _emit_formula_switch(
    formulas: list[Formula], builder: Any, formula_code: Any, argument: Any
) -> Any:
    """Emit a switch on `formula_code`; return that formula's value and derivative at `argument`."""
    case_blocks = [builder.append_basic_block("formula") for _ in formulas]
    exit_block = builder.append_basic_block("activated")
    switch = builder.switch(formula_code, case_blocks[0])
    builder.position_at_end(exit_block)
    value = builder.phi(FLOAT_VECTOR_TYPE)
    derivative = builder.phi(FLOAT_VECTOR_TYPE)
    x = Vector(builder, argument)
    for case_index, (block, formula) in enumerate(zip(case_blocks, formulas, strict=True)):
        switch.add_case(_INT32(case_index), block)
        builder.position_at_end(block)
        result = formula(DualNumber(x, x.to_vector(1.0)), DualAlgebra())
        builder.branch(exit_block)
        value.add_incoming(result.value.register, block)
        derivative.add_incoming(result.derivative.register, block)
    builder.position_at_end(exit_block)
    return value, derivative


_define_formula_intrinsic = _define_intrinsic(
    types.int32, LANES_TYPE, return_type=types.UniTuple(LANES_TYPE, 2)
)
evaluate_activation = _define_formula_intrinsic(
    partial(_emit_formula_switch, [neuron.formula for neuron in NEURON_TYPES.values()])
)
evaluate_pointwise_loss = _define_formula_intrinsic(
    partial(_emit_formula_switch, [loss.residual_formula for loss in LOSSES.values()])
)


def _define_operator(binary_operator: Any, in_place_operator: Any) -> None:
    def infer_result_type(left_type: Any, right_type: Any) -> Any:
        return LANES_TYPE if left_type == right_type == LANES_TYPE else None

    def generate_code(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        left, right = operands
        return binary_operator(Vector(builder, left), Vector(builder, right)).register

    for function in (binary_operator, in_place_operator):
        type_callable(function)(lambda context: infer_result_type)
        lower_builtin(function, LANES_TYPE, LANES_TYPE)(generate_code)


_define_operator(operator.add, operator.iadd)
_define_operator(operator.sub, operator.isub)
_define_operator(operator.mul, operator.imul)
_define_operator(operator.truediv, operator.itruediv)
