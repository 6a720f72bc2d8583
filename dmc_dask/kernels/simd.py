"""Eight float64 lanes as one value, for kernels that must keep their sums in registers.

LLVM maps a `Vec` onto whatever vectors the processor has. Inside a kernel, + - * and / work
lane by lane, and a scalar on either side is repeated. Loads and stores check no bounds.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import binding, ir
from numba import extending, types
from numba.core import cgutils
from numba.extending import models, overload, register_model

intrinsic: Any = extending.intrinsic  # its annotations count the typing context as an argument

LANES = 8
# With AVX-512, 32 vectors fit in the registers, and it takes eight running sums to keep the
# processor busy. Elsewhere a vector takes several registers, and more than four sums would spill.
EIGHT_SUMS = bool(binding.get_host_cpu_features().get("avx512f"))
_DOUBLES = ir.VectorType(ir.DoubleType(), LANES)
_WORDS = ir.VectorType(ir.IntType(64), LANES)


class VecType(types.Type):
    def __init__(self) -> None:
        super().__init__(name="Vec")


Vec = VecType()


@register_model(VecType)
class _VecModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _DOUBLES)


def _shuffle(builder: Any, value: Any, lanes: list[int]) -> Any:
    mask = ir.Constant(ir.VectorType(ir.IntType(32), len(lanes)), lanes)
    return builder.shuffle_vector(value, value, mask)


def _as_vec(context: Any, builder: Any, value: Any, kind: Any) -> Any:
    if kind == Vec:
        return value
    scalar = context.cast(builder, value, kind, types.float64)
    first = builder.insert_element(_DOUBLES(ir.Undefined), scalar, ir.IntType(32)(0))
    return _shuffle(builder, first, [0] * LANES)


def _address(context: Any, builder: Any, kind: Any, array: Any, offset: Any) -> Any:
    return builder.gep(context.make_array(kind)(context, builder, array).data, [offset])


def _is_flat(array: Any) -> bool:
    return isinstance(array, types.Array) and array.layout == "C" and array.dtype == types.float64


@intrinsic
def load(_: Any, array: Any, offset: Any) -> Any:
    """array.flat[offset:offset + LANES] of a C-ordered array."""

    def build(context: Any, builder: Any, _: Any, args: Any) -> Any:
        address = _address(context, builder, array, *args)
        return builder.load(builder.bitcast(address, _DOUBLES.as_pointer()), align=8)

    return (Vec(array, types.intp), build) if _is_flat(array) else None


@intrinsic
def gather(_: Any, array: Any, offset: Any, stride: Any) -> Any:
    """array.flat[offset::stride][:LANES]"""

    def build(context: Any, builder: Any, _: Any, args: Any) -> Any:
        address, value = _address(context, builder, array, *args[:2]), _DOUBLES(ir.Undefined)
        for lane in range(LANES):
            value = builder.insert_element(value, builder.load(address), ir.IntType(32)(lane))
            address = builder.gep(address, [args[2]])
        return value

    return (Vec(array, types.intp, types.intp), build) if _is_flat(array) else None


@intrinsic
def item(_: Any, array: Any, offset: Any) -> Any:
    """array.flat[offset], without the cost of allowing negative indices."""

    def build(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.load(_address(context, builder, array, *args))

    return (types.float64(array, types.intp), build) if _is_flat(array) else None


@intrinsic
def store(_: Any, array: Any, offset: Any, value: Any) -> Any:
    """array.flat[offset:offset + LANES] = value"""

    def build(context: Any, builder: Any, _: Any, args: Any) -> Any:
        address = _address(context, builder, array, *args[:2])
        builder.store(args[2], builder.bitcast(address, _DOUBLES.as_pointer()), align=8)

    return (types.void(array, types.intp, Vec), build) if _is_flat(array) else None


@intrinsic
def prefetch(_: Any, address: Any) -> Any:
    """Start to bring the 64 bytes at an address into the second cache. It need not be valid."""

    def build(context: Any, builder: Any, _: Any, args: Any) -> Any:
        pointer, flag = cgutils.voidptr_t, ir.IntType(32)
        signature = ir.FunctionType(ir.VoidType(), [pointer, flag, flag, flag])
        function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
        builder.call(function, [builder.inttoptr(args[0], pointer), flag(0), flag(2), flag(1)])

    return types.void(types.intp), build


def _lowering(emit: Callable[..., Any]) -> Callable[..., Any]:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        typed = zip(args, signature.args, strict=True)
        return emit(builder, *(_as_vec(context, builder, *pair) for pair in typed))

    return build


def _unary(emit: Callable[..., Any], returns: Any = Vec) -> Any:
    return intrinsic(lambda _, a: (returns(a), _lowering(emit)))


def _binary(emit: Callable[..., Any]) -> Any:
    return intrinsic(lambda _, a, b: (Vec(a, b), _lowering(emit)))


def _arithmetic(instruction: str, *operators: Any) -> None:
    # "contract" lets LLVM fuse a product and a sum where the processor can.
    lanewise = _binary(
        lambda builder, a, b: getattr(builder, instruction)(a, b, flags=["contract"])
    )

    def implement(a: Any, b: Any) -> Any:
        return (lambda a, b: lanewise(a, b)) if Vec in (a, b) else None

    for python_operator in operators:
        overload(python_operator, strict=False)(implement)


_arithmetic("fadd", operator.add, operator.iadd)
_arithmetic("fsub", operator.sub, operator.isub)
_arithmetic("fmul", operator.mul, operator.imul)
_arithmetic("fdiv", operator.truediv, operator.itruediv)


def _constant(value: float, kind: Any = _DOUBLES) -> Any:
    return ir.Constant(kind, [value] * LANES)


def _emit_if_above(builder: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), then, otherwise)


def _emit_total(builder: Any, value: Any) -> Any:
    width = LANES
    while width > 1:
        width //= 2
        low, high = (_shuffle(builder, value, list(range(i, i + width))) for i in (0, width))
        value = builder.fadd(low, high)
    return builder.extract_element(value, ir.IntType(32)(0))


def _emit_join(builder: Any, a: Any, b: Any) -> Any:
    lower = list(range(LANES // 2))
    lanes = lower + [LANES + lane for lane in lower]
    return builder.shuffle_vector(a, b, ir.Constant(ir.VectorType(ir.IntType(32), LANES), lanes))


def _emit_fold(builder: Any, value: Any) -> Any:
    swapped = _shuffle(builder, value, [(lane + LANES // 2) % LANES for lane in range(LANES)])
    return builder.fadd(value, swapped)


def _emit_sqrt(builder: Any, value: Any) -> Any:
    signature = ir.FunctionType(_DOUBLES, [_DOUBLES])
    function = cgutils.get_or_insert_function(builder.module, signature, f"llvm.sqrt.v{LANES}f64")
    return builder.call(function, [value])


def _multiply_add(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return builder.fadd(builder.fmul(a, b, flags=["contract"]), c, flags=["contract"])


def _polynomial(builder: Any, x: Any, coefficients: list[float]) -> Any:
    """By Estrin's scheme, whose short chains of dependent steps keep the processor busy."""
    terms = [_constant(coefficient) for coefficient in coefficients]
    while len(terms) > 1:
        pairs = zip(terms[::2], terms[1::2], strict=False)
        unpaired = terms[len(terms) // 2 * 2 :]
        terms = [_multiply_add(builder, high, x, low) for low, high in pairs] + unpaired
        x = builder.fmul(x, x)
    return terms[0]


def _emit_exp(builder: Any, x: Any) -> Any:
    # exp(x) = 2^n exp(r). Adding 1.5 * 2^52 rounds n into the low bits of the sum.
    rounder = _constant(1.5 * 2.0**52 + 1023)
    shifted = _multiply_add(builder, x, _constant(1 / math.log(2)), rounder)
    r = _multiply_add(builder, builder.fsub(shifted, rounder), _constant(-math.log(2)), x)
    series = _polynomial(builder, r, [1 / math.factorial(i) for i in range(12)])
    power = builder.shl(builder.bitcast(shifted, _WORDS), _constant(52, _WORDS))
    value = builder.fmul(series, builder.bitcast(power, _DOUBLES))
    return _emit_if_above(builder, x, _constant(-300.0), value, _constant(0.0))


def _emit_log(builder: Any, x: Any) -> Any:
    # x = 2^n m with m within a factor sqrt(2) of 1, and log(m) = 2 atanh((m - 1) / (m + 1)).
    words = builder.bitcast(x, _WORDS)
    biased = builder.add(words, _constant(0x3FF0000000000000 - 0x3FE6A09E667F3BCD, _WORDS))
    exponent = builder.lshr(biased, _constant(52, _WORDS))
    as_double = builder.bitcast(builder.or_(exponent, _constant(0x433 << 52, _WORDS)), _DOUBLES)
    n = builder.fsub(as_double, _constant(2.0**52 + 1023))
    shift = builder.shl(builder.sub(exponent, _constant(1023, _WORDS)), _constant(52, _WORDS))
    m = builder.bitcast(builder.sub(words, shift), _DOUBLES)
    s = builder.fdiv(builder.fsub(m, _constant(1.0)), builder.fadd(m, _constant(1.0)))
    series = _polynomial(builder, builder.fmul(s, s), [2 / (2 * i + 1) for i in range(10)])
    return _multiply_add(builder, n, _constant(math.log(2)), builder.fmul(s, series))


splat = _unary(lambda _, value: value)  # a scalar in every lane
total = _unary(_emit_total, types.float64)  # the sum of the lanes
# c where a > b, and else d, also where either is NaN.
if_above = intrinsic(lambda _, a, b, c, d: (Vec(a, b, c, d), _lowering(_emit_if_above)))
maximum = _binary(lambda builder, a, b: _emit_if_above(builder, a, b, a, b))
minimum = _binary(lambda builder, a, b: _emit_if_above(builder, b, a, a, b))
join = _binary(_emit_join)  # the lower halves of two vectors, side by side
fold = _unary(_emit_fold)  # the sum of the two halves, in each
sqrt = _unary(_emit_sqrt)
exp = _unary(_emit_exp)  # for x < 700; 0 for NaN and below -300, which keeps subnormals away
log = _unary(_emit_log)  # for positive, finite, normal x
