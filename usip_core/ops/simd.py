"""SIMD intrinsics on vectors of 16 float32, for loops that the compiler does not vectorize.

They are LLVM vectors, and compile to AVX, AVX-512 or NEON. Vectors support +, -, * and /; < and <=
give masks, which support &. Kernels call each intrinsic without its `builder` parameter.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

from usip_core.jit import INLINED_MODULES

INLINED_MODULES.add(__name__)

WIDTH = 16
type Vector = Any

_IR_FLOATS = ir.VectorType(ir.FloatType(), WIDTH)
_IR_MASK = ir.VectorType(ir.IntType(1), WIDTH)
_IR_INTEGERS = ir.VectorType(ir.IntType(32), WIDTH)


class _VectorType(types.Type):
    pass


_FLOATS = _VectorType("simd_floats")
_MASK = _VectorType("simd_mask")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: _VectorType) -> None:
        super().__init__(manager, numba_type, _IR_FLOATS if numba_type == _FLOATS else _IR_MASK)


def _is_compatible(actual: Any, expected: Any) -> bool:
    if expected is types.Array:
        return isinstance(actual, expected) and actual.dtype == types.f4 and actual.layout == "C"
    return actual == expected if expected in (_FLOATS, _MASK) else isinstance(actual, types.Number)


def _define_intrinsic(result: Any, *parameters: Any, overloaded: Any = None) -> Callable[..., Any]:
    """Decorate an IR emitter. `types.Array` stands for a C-contiguous float32 array."""

    def infer_type(a: Any, b: Any = None, c: Any = None) -> Any:
        actual = [argument for argument in (a, b, c) if argument is not None]
        is_match = len(actual) == len(parameters) and all(map(_is_compatible, actual, parameters))
        return result if is_match else None

    def register_emitter(emit: Callable[..., Any]) -> Callable[..., Any]:
        def emit_call(context: Any, builder: Any, signature: Any, values: list[Any]) -> Any:
            def convert_argument(value: Any, actual: Any, expected: Any) -> Any:
                if expected is types.Array:
                    return context.make_array(actual)(context, builder, value).data
                return context.cast(builder, value, actual, expected)

            emitted = emit(builder, *map(convert_argument, values, signature.args, parameters))
            return context.get_dummy_value() if result == types.none else emitted

        type_callable(overloaded or emit)(lambda context: infer_type)
        classes = (_VectorType if item in (_FLOATS, _MASK) else types.Any for item in parameters)
        lower_builtin(overloaded or emit, *classes)(emit_call)
        return emit

    return register_emitter


for _operator, _result, _operand, _emit in (
    (operator.add, _FLOATS, _FLOATS, ir.IRBuilder.fadd),
    (operator.sub, _FLOATS, _FLOATS, ir.IRBuilder.fsub),
    (operator.mul, _FLOATS, _FLOATS, ir.IRBuilder.fmul),
    (operator.truediv, _FLOATS, _FLOATS, ir.IRBuilder.fdiv),
    (operator.and_, _MASK, _MASK, ir.IRBuilder.and_),
    (operator.lt, _MASK, _FLOATS, lambda builder, a, b: builder.fcmp_ordered("<", a, b)),
    (operator.le, _MASK, _FLOATS, lambda builder, a, b: builder.fcmp_ordered("<=", a, b)),
):
    _define_intrinsic(_result, _operand, _operand, overloaded=_operator)(_emit)


@_define_intrinsic(_FLOATS, types.Array, types.intp)
def load(builder: Any, array: Any, start: Any) -> Vector:
    """Return `array.flat[start : start + WIDTH]`, with no bounds check."""
    pointer = builder.bitcast(builder.gep(array, [start]), _IR_FLOATS.as_pointer())
    return builder.load(pointer, align=4)


@_define_intrinsic(types.none, types.Array, types.intp, _FLOATS)
def store(builder: Any, array: Any, start: Any, vector: Vector) -> None:
    """Write `vector` to `array.flat[start : start + WIDTH]`, with no bounds check."""
    pointer = builder.bitcast(builder.gep(array, [start]), _IR_FLOATS.as_pointer())
    builder.store(vector, pointer, align=4)


@_define_intrinsic(_FLOATS, types.float32)
def splat(builder: Any, value: Any) -> Vector:
    """Return a vector with `value` in every element."""
    first = builder.insert_element(_IR_FLOATS(None), value, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, _IR_INTEGERS(None))


@_define_intrinsic(_FLOATS, types.Array, types.intp)
def load_splat(builder: Any, array: Any, index: Any) -> Vector:
    """Return a vector with `array.flat[index]` in every element."""
    return splat(builder, builder.load(builder.gep(array, [index])))


@_define_intrinsic(_FLOATS, _MASK, _FLOATS, _FLOATS)
def where(builder: Any, mask: Any, if_true: Vector, if_false: Vector) -> Vector:
    """Return the elements of `if_true` where `mask` is set, and of `if_false` elsewhere."""
    return builder.select(mask, if_true, if_false)


@_define_intrinsic(_FLOATS, _FLOATS, _FLOATS)
def minimum(builder: Any, a: Vector, b: Vector) -> Vector:
    """Return the element-wise minimum, or `b` where either operand is NaN."""
    return builder.select(builder.fcmp_ordered("<", a, b), a, b)


@_define_intrinsic(_FLOATS, _FLOATS, _FLOATS)
def maximum(builder: Any, a: Vector, b: Vector) -> Vector:
    """Return the element-wise maximum, or `b` where either operand is NaN."""
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


@_define_intrinsic(types.float32, _FLOATS)
def reduce_max(builder: Any, vector: Vector) -> Any:
    """Return the largest element of a vector that holds no NaN."""
    for step in (8, 4, 2, 1):
        permutation = _IR_INTEGERS([index ^ step for index in range(WIDTH)])
        vector = maximum(builder, vector, builder.shuffle_vector(vector, vector, permutation))
    return builder.extract_element(vector, ir.IntType(32)(0))


@_define_intrinsic(types.int64, _MASK)
def to_bits(builder: Any, mask: Any) -> Any:
    """Return an integer whose bit i is element i of `mask`."""
    return builder.zext(builder.bitcast(mask, ir.IntType(WIDTH)), ir.IntType(64))


@_define_intrinsic(types.int64, types.int64)
def find_first_set(builder: Any, bits: Any) -> Any:
    """Return the index of the lowest set bit."""
    return builder.cttz(bits, ir.IntType(1)(0))


@_define_intrinsic(_FLOATS, _FLOATS)
def exp2(builder: Any, powers: Vector) -> Vector:
    """Return `2 ** max(powers, -60)` to float32 precision, for non-positive `powers`."""
    powers = maximum(builder, _IR_FLOATS([-60.0] * WIDTH), powers)
    rint_type = ir.FunctionType(_IR_FLOATS, [_IR_FLOATS])
    rint = cgutils.get_or_insert_function(builder.module, rint_type, f"llvm.rint.v{WIDTH}f32")
    rounded = builder.call(rint, [powers])
    fraction, value = builder.fsub(powers, rounded), _IR_FLOATS([1.5403530e-4] * WIDTH)
    for coefficient in (1.3333558e-3, 9.6181291e-3, 5.5504109e-2, 0.24022651, 0.69314718, 1.0):
        value = builder.fadd(builder.fmul(value, fraction), _IR_FLOATS([coefficient] * WIDTH))
    exponent = builder.shl(builder.fptosi(rounded, _IR_INTEGERS), _IR_INTEGERS([23] * WIDTH))
    return builder.bitcast(builder.add(builder.bitcast(value, _IR_INTEGERS), exponent), _IR_FLOATS)
