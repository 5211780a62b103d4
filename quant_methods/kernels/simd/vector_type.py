"""`Vectors`, the numba type of a value that is a few registers, and its lane-by-lane operations.

A numba intrinsic is called at compile time, with a typing context and the types of its arguments. It returns its
signature and a function, here always `emit`, which is given the arguments' LLVM values and emits the code.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from quant_methods.kernels.simd import instructions as op

Emitter = tuple[Any, Callable[..., Any]]  # What an intrinsic returns.


class Vectors(types.Type):
    """`count` registers, each with `lanes` lanes of float32 or of int32."""

    def __init__(self, element: types.Type, count: int, lanes: int) -> None:
        self.element = element
        self.count = count
        self.lanes = lanes
        self.register = op.floats(lanes) if element == types.float32 else op.integers(lanes)
        super().__init__(f"Vectors({element}, {count}, {lanes})")


@register_model(Vectors)
class _VectorsModel(models.PrimitiveModel):
    """In LLVM, the value is an array of registers, which the optimizer takes apart."""

    def __init__(self, manager: Any, kind: Vectors) -> None:
        super().__init__(manager, kind, ir.ArrayType(kind.register, kind.count))


def map_registers(builder: ir.IRBuilder, operation: Callable[[Any, Any], Any], values: ir.Value) -> ir.Value:
    """Emit `operation(builder, register)` for each register of a value."""
    results = [operation(builder, register) for register in cgutils.unpack_tuple(builder, values)]
    return cgutils.pack_array(builder, results)


def unary(element: types.Type, operation: Callable[[Any, Any], Any]) -> Any:
    """An intrinsic that applies `operation(builder, register)` to each register, and gives lanes of `element`."""

    @intrinsic
    def apply(_: Any, values: Any) -> Emitter:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return map_registers(builder, operation, args[0])

        return Vectors(element, values.count, values.lanes)(values), emit

    return apply


def binary(operation: Callable[[Any, Any, Any], Any]) -> Any:
    """An intrinsic that applies `operation(builder, a, b)` to the registers of two operands.

    One operand may be a scalar, which fills every lane. The operand with fewer registers repeats.
    """

    @intrinsic
    def apply(_: Any, left: Any, right: Any) -> Emitter:
        vector_types = [side for side in (left, right) if isinstance(side, Vectors)]
        result = max(vector_types, key=lambda side: side.count)

        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            def registers_of(value: Any, kind: Any) -> list[Any]:
                if isinstance(kind, Vectors):
                    return cgutils.unpack_tuple(builder, value)
                scalar = context.cast(builder, value, kind, result.element)
                return [op.fill(builder, scalar, result.lanes)]

            left_value, right_value = args
            left_type, right_type = signature.args
            lefts = registers_of(left_value, left_type)
            rights = registers_of(right_value, right_type)
            results = [operation(builder, lefts[i % len(lefts)], rights[i % len(rights)]) for i in range(result.count)]
            return cgutils.pack_array(builder, results)

        return result(left, right), emit

    return apply


def _define_operator(python_operator: Any, on_integers: Callable[..., Any], on_floats: Any = None) -> None:
    """Make one of Python's operators work on `Vectors`, given the builder's method for each kind of lane."""

    def operation(builder: Any, a: Any, b: Any) -> Any:
        if a.type.element == ir.FloatType():
            return on_floats(builder, a, b, flags=["contract"])  # The flag lets LLVM fuse a product with a sum.
        return on_integers(builder, a, b)

    apply = binary(operation)

    @overload(python_operator, jit_options={"forceinline": True})
    def choose(left: Any, right: Any) -> Any:
        def implementation(left: Any, right: Any) -> Any:
            return apply(left, right)

        return implementation if isinstance(left, Vectors) or isinstance(right, Vectors) else None


_define_operator(operator.add, ir.IRBuilder.add, ir.IRBuilder.fadd)
_define_operator(operator.iadd, ir.IRBuilder.add, ir.IRBuilder.fadd)
_define_operator(operator.sub, ir.IRBuilder.sub, ir.IRBuilder.fsub)
_define_operator(operator.mul, ir.IRBuilder.mul, ir.IRBuilder.fmul)
_define_operator(operator.truediv, ir.IRBuilder.sdiv, ir.IRBuilder.fdiv)
_define_operator(operator.and_, ir.IRBuilder.and_)
_define_operator(operator.lshift, ir.IRBuilder.shl)
_define_operator(operator.rshift, ir.IRBuilder.lshr)  # It shifts zeros in, whatever the sign.
