"""Define `SimdVector`, a Numba type that holds eight numbers in SIMD registers.

Numba does not auto-vectorize the Gibbs sampler's loops, so kernels use explicit vectors, which LLVM
compiles for the host CPU. Each element of a vector is a *lane*. Vectors exist only inside kernels.

Vectors support `+ - * /`, the bitwise `& | ^ << >>`, and `<` and `>` on floats, which give a
boolean vector called a *mask*. `>>` is a logical shift, and `/` on integers is unsigned division.
A scalar operand is converted to the vector's dtype and broadcast.

Most functions here are Numba intrinsics. Numba calls an intrinsic at compile time, with its typing
context followed by the *types* of the arguments. The intrinsic returns a signature, written as
`return_type(*argument_types)`, and a `generate_code` function that emits LLVM IR. The docstrings
describe each call as a kernel writes it, without the typing context.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable
from numpy.typing import DTypeLike

from bayesctr_common.kernels.jit import intrinsic

FLOATS_PER_CACHE_LINE = 16
"""The number of float32 values in a 64-byte cache line."""
LANE_COUNT = 8

type SimdVector = Any
"""Annotation for a vector in a kernel. Numba infers the actual type, including its dtype."""

_HALF_LANE_COUNT = LANE_COUNT // 2
_CACHE_LINE_BYTES = 64
_INT32 = ir.IntType(32)

# Arguments of the llvm.prefetch instruction.
_PREFETCH_FOR_READ = 0
_PREFETCH_DATA_CACHE = 1
_PREFETCH_LOCALITY_L1 = 3
_PREFETCH_LOCALITY_L2 = 2


# Array allocation, called from Python.


def round_up_to_lanes(count: int) -> int:
    """Round an array length up to a multiple of `LANE_COUNT`.

    Args:
        count: Number of array items.

    Returns:
        The smallest multiple of `LANE_COUNT` that is at least `count`.
    """
    return (count + LANE_COUNT - 1) // LANE_COUNT * LANE_COUNT


def allocate_aligned_zeros(*shape: int, dtype: DTypeLike = np.float32) -> np.ndarray:
    """Allocate a zeroed array that starts on a cache line, to align its vector loads and stores.

    Args:
        *shape: Length of each axis.
        dtype: Type of the array's items.

    Returns:
        A C-contiguous array whose address is a multiple of 64.
    """
    byte_count = int(np.prod(shape)) * np.dtype(dtype).itemsize
    buffer = np.zeros(byte_count + _CACHE_LINE_BYTES, np.uint8)
    offset = -buffer.ctypes.data % _CACHE_LINE_BYTES
    return buffer[offset : offset + byte_count].view(dtype).reshape(shape)


def copy_aligned(array: np.ndarray) -> np.ndarray:
    """Copy an array to memory that starts on a cache line.

    Args:
        array: Array of any shape and dtype.

    Returns:
        A C-contiguous copy whose address is a multiple of 64.
    """
    aligned_array = allocate_aligned_zeros(*array.shape, dtype=array.dtype)
    aligned_array[...] = array
    return aligned_array


# The vector type and its operators.


class _VectorType(types.Type):  # type: ignore[misc]
    """Numba type of a vector whose lanes have the scalar type `dtype`."""

    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"SimdVector({dtype})")


@register_model(_VectorType)
class _VectorDataModel(models.PrimitiveModel):  # type: ignore[misc]
    """Data model that represents a `_VectorType` as a native LLVM vector."""

    def __init__(self, model_manager: Any, vector_type: _VectorType) -> None:
        lane_type = model_manager.lookup(vector_type.dtype).get_value_type()
        super().__init__(model_manager, vector_type, ir.VectorType(lane_type, LANE_COUNT))


def _emit_shuffle(builder: Any, vector: Any, lane_indices: list[int]) -> Any:
    """Emit the equivalent of `vector[lane_indices]`."""
    indices = ir.VectorType(_INT32, len(lane_indices))(lane_indices)
    return builder.shuffle_vector(vector, vector, indices)


def _emit_broadcast(
    context: Any, builder: Any, value: Any, value_type: Any, vector_type: Any
) -> Any:
    """Emit code that broadcasts a scalar `value` to `vector_type`. A vector is returned as is."""
    if isinstance(value_type, _VectorType):
        return value
    scalar = context.cast(builder, value, value_type, vector_type.dtype)
    undefined_vector = context.get_value_type(vector_type)(ir.Undefined)
    vector = builder.insert_element(undefined_vector, scalar, _INT32(0))
    return _emit_shuffle(builder, vector, [0] * LANE_COUNT)


def _emit_call(builder: Any, function_name: str, return_type: Any, *arguments: Any) -> Any:
    """Emit a call to the LLVM built-in function `function_name`."""
    function_type = ir.FunctionType(return_type, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, function_type, function_name)
    return builder.call(function, arguments)


def _unify_operand_types(left_type: Any, right_type: Any) -> _VectorType | None:
    """Return the operands' common vector type, or None if they have none.

    The operands must be two vectors of the same dtype, or a vector and a scalar.
    """
    for vector_type, other_type in ((left_type, right_type), (right_type, left_type)):
        is_compatible = other_type == vector_type or isinstance(other_type, types.Number)
        if isinstance(vector_type, _VectorType) and is_compatible:
            return vector_type
    return None


def _register_operator(
    operation: Callable[..., Any], *, float_instruction: str = "", integer_instruction: str = ""
) -> None:
    """Implement a binary operator for vectors, and its in-place form unless it is a comparison.

    `float_instruction` and `integer_instruction` name the `IRBuilder` methods to emit for float and
    integer vectors. For a comparison, `float_instruction` is the comparison's symbol instead.
    """
    is_comparison = operation in (operator.lt, operator.gt)

    def infer_result_type(left_type: Any, right_type: Any) -> Any:
        vector_type = _unify_operand_types(left_type, right_type)
        if vector_type and is_comparison:
            return _VectorType(types.boolean)
        return vector_type

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector_type: Any = _unify_operand_types(*signature.args)
        left = _emit_broadcast(context, builder, arguments[0], signature.args[0], vector_type)
        right = _emit_broadcast(context, builder, arguments[1], signature.args[1], vector_type)
        if is_comparison:
            return builder.fcmp_ordered(float_instruction, left, right)
        if isinstance(vector_type.dtype, types.Float):
            # "contract" allows fused multiply-adds and no other fast-math optimization.
            return getattr(builder, float_instruction)(left, right, flags=["contract"])
        return getattr(builder, integer_instruction)(left, right)

    variants = [operation]
    if not is_comparison:
        # The in-place form of operator.add is operator.iadd, and that of operator.or_ is ior.
        variants.append(getattr(operator, f"i{operation.__name__.rstrip('_')}"))
    for variant in variants:
        type_callable(variant)(lambda _: infer_result_type)
        lower_builtin(variant, _VectorType, _VectorType)(generate_code)
        lower_builtin(variant, _VectorType, types.Number)(generate_code)
        lower_builtin(variant, types.Number, _VectorType)(generate_code)


_register_operator(operator.add, float_instruction="fadd", integer_instruction="add")
_register_operator(operator.sub, float_instruction="fsub", integer_instruction="sub")
_register_operator(operator.mul, float_instruction="fmul", integer_instruction="mul")
_register_operator(operator.truediv, float_instruction="fdiv", integer_instruction="udiv")
_register_operator(operator.lt, float_instruction="<")
_register_operator(operator.gt, float_instruction=">")
_register_operator(operator.and_, integer_instruction="and_")
_register_operator(operator.or_, integer_instruction="or_")
_register_operator(operator.xor, integer_instruction="xor")
_register_operator(operator.lshift, integer_instruction="shl")
_register_operator(operator.rshift, integer_instruction="lshr")


# Memory access.


def _emit_item_pointer(
    context: Any,
    builder: Any,
    signature: Any,
    arguments: Any,
    *,
    item_count: int,
    index_argument_position: int = 1,
) -> Any:
    """Emit the address of `arguments[0][arguments[index_argument_position]]`.

    With NUMBA_BOUNDSCHECK=1, also bounds-check the last of the `item_count` items at that address.
    """
    array_type = signature.args[0]
    array = context.make_array(array_type)(context, builder, arguments[0])
    index_type = signature.args[index_argument_position]
    index = arguments[index_argument_position]
    if isinstance(index_type, types.BaseTuple):
        typed_indices = list(zip(cgutils.unpack_tuple(builder, index), index_type, strict=True))
    else:
        typed_indices = [(index, index_type)]
    indices = [
        context.cast(builder, value, value_type, types.intp) for value, value_type in typed_indices
    ]
    if context.enable_boundscheck:
        # Only the bounds check of this call is used. Its pointer is discarded.
        last_item_indices = [
            *indices[:-1],
            builder.add(indices[-1], indices[-1].type(item_count - 1)),
        ]
        cgutils.get_item_pointer(
            context, builder, array_type, array, last_item_indices, boundscheck=True
        )
    return cgutils.get_item_pointer(context, builder, array_type, array, indices)


@intrinsic
def load_vector(typing_context: Any, array: Any, index: Any) -> Any:
    """Load eight consecutive items along the last axis of an array.

    Args:
        array: Array whose last axis is contiguous.
        index: Non-negative index of the first item, or a tuple with one for each axis.

    Returns:
        A vector with the array's dtype.
    """

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = _emit_item_pointer(context, builder, signature, arguments, item_count=LANE_COUNT)
        pointer_type = context.get_value_type(signature.return_type).as_pointer()
        return builder.load(builder.bitcast(pointer, pointer_type), align=1)

    return _VectorType(array.dtype)(array, index), generate_code


@intrinsic
def store_vector(typing_context: Any, array: Any, index: Any, vector: Any) -> Any:
    """Store a vector in eight consecutive items along the last axis of an array.

    Args:
        array: Array whose last axis is contiguous.
        index: Non-negative index of the first item, or a tuple with one for each axis.
        vector: Vector with the array's dtype, or a scalar to broadcast.
    """
    vector_type = _VectorType(array.dtype)
    if _unify_operand_types(vector_type, vector) is None:
        return None  # Numba reports this as a typing error.

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer = _emit_item_pointer(context, builder, signature, arguments, item_count=LANE_COUNT)
        value = _emit_broadcast(context, builder, arguments[2], vector, vector_type)
        builder.store(value, builder.bitcast(pointer, value.type.as_pointer()), align=1)

    return types.void(array, index, vector), generate_code


def _emit_half_pointers(context: Any, builder: Any, signature: Any, arguments: Any) -> list[Any]:
    """Emit four-lane vector pointers to `array[low_index]` and `array[high_index]`.

    `arguments` starts with `array`, `low_index` and `high_index`.
    """
    lane_type = context.get_value_type(signature.args[0].dtype)
    pointer_type = ir.VectorType(lane_type, _HALF_LANE_COUNT).as_pointer()
    pointers = []
    for argument_position in (1, 2):
        pointer = _emit_item_pointer(
            context,
            builder,
            signature,
            arguments,
            item_count=_HALF_LANE_COUNT,
            index_argument_position=argument_position,
        )
        pointers.append(builder.bitcast(pointer, pointer_type))
    return pointers


@intrinsic
def load_halves(typing_context: Any, array: Any, low_index: Any, high_index: Any) -> Any:
    """Load a vector from two slices of four consecutive items each.

    Args:
        array: Array whose last axis is contiguous.
        low_index: Start index of the slice for lanes 0 to 3.
        high_index: Start index of the slice for lanes 4 to 7.

    Returns:
        A vector with the array's dtype.
    """

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        low_pointer, high_pointer = _emit_half_pointers(context, builder, signature, arguments)
        low_half = builder.load(low_pointer, align=1)
        high_half = builder.load(high_pointer, align=1)
        all_lane_indices = ir.VectorType(_INT32, LANE_COUNT)(list(range(LANE_COUNT)))
        return builder.shuffle_vector(low_half, high_half, all_lane_indices)

    return _VectorType(array.dtype)(array, low_index, high_index), generate_code


@intrinsic
def store_halves(
    typing_context: Any, array: Any, low_index: Any, high_index: Any, vector: Any
) -> Any:
    """Store a vector in two slices of four consecutive items each.

    Args:
        array: Array whose last axis is contiguous.
        low_index: Start index of the slice for lanes 0 to 3.
        high_index: Start index of the slice for lanes 4 to 7. This slice is written second.
        vector: Vector with the array's dtype.
    """

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        low_pointer, high_pointer = _emit_half_pointers(context, builder, signature, arguments)
        lane_indices = list(range(LANE_COUNT))
        low_half = _emit_shuffle(builder, arguments[3], lane_indices[:_HALF_LANE_COUNT])
        builder.store(low_half, low_pointer, align=1)
        high_half = _emit_shuffle(builder, arguments[3], lane_indices[_HALF_LANE_COUNT:])
        builder.store(high_half, high_pointer, align=1)

    return types.void(array, low_index, high_index, vector), generate_code


def _define_prefetch(locality: int) -> Any:
    """Define an intrinsic `(array, index)` that prefetches with LLVM's `locality` hint."""

    def prefetch_item(typing_context: Any, array: Any, index: Any) -> Any:
        def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            pointer = _emit_item_pointer(context, builder, signature, arguments, item_count=1)
            _emit_call(
                builder,
                "llvm.prefetch.p0",
                ir.VoidType(),
                builder.bitcast(pointer, cgutils.voidptr_t),
                _INT32(_PREFETCH_FOR_READ),
                _INT32(locality),
                _INT32(_PREFETCH_DATA_CACHE),
            )

        return types.void(array, index), generate_code

    return intrinsic(prefetch_item)


prefetch = _define_prefetch(_PREFETCH_LOCALITY_L1)
"""`prefetch(array, index)` starts loading the cache line of `array[index]` into the L1 cache."""

prefetch_to_l2 = _define_prefetch(_PREFETCH_LOCALITY_L2)
"""`prefetch_to_l2(array, index)` is like `prefetch`, but loads into the L2 cache only."""


@intrinsic
def assume(typing_context: Any, condition: Any) -> Any:
    """Let the optimizer assume that a condition holds, such as `array.shape[1] == 8`.

    Args:
        condition: Boolean that must be true. Otherwise the kernel's behavior is undefined.

    Raises:
        AssertionError: If `condition` is false and NUMBA_BOUNDSCHECK=1 is set.
    """

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        if context.enable_boundscheck:
            with builder.if_then(builder.not_(arguments[0])):
                context.call_conv.return_user_exc(builder, AssertionError, ())
        _emit_call(builder, "llvm.assume", ir.VoidType(), arguments[0])

    return types.void(condition), generate_code


# Operations on lanes.


@intrinsic
def broadcast_scalar(typing_context: Any, scalar: Any) -> Any:
    """Create a vector with the same value in every lane.

    Args:
        scalar: Integer or float.

    Returns:
        A float32 vector.
    """
    vector_type = _VectorType(types.float32)

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _emit_broadcast(context, builder, arguments[0], scalar, vector_type)

    return vector_type(scalar), generate_code


@intrinsic
def get_lane(typing_context: Any, vector: Any, lane_index: Any) -> Any:
    """Extract one lane of a vector.

    Args:
        vector: Vector of any dtype.
        lane_index: Index from 0 to 7.

    Returns:
        The lane's value as a scalar.
    """

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.extract_element(*arguments)

    return vector.dtype(vector, lane_index), generate_code


@intrinsic
def replace_lane(typing_context: Any, vector: Any, lane_index: Any, value: Any) -> Any:
    """Replace one lane of a vector.

    Args:
        vector: Vector of any dtype.
        lane_index: Index from 0 to 7.
        value: Scalar, which is converted to the vector's dtype.

    Returns:
        A copy of `vector` with `value` in that lane.
    """

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        llvm_vector, llvm_index, llvm_value = arguments
        return builder.insert_element(llvm_vector, llvm_value, llvm_index)

    return vector(vector, lane_index, vector.dtype), generate_code


@intrinsic
def rotate_lanes(typing_context: Any, vector: Any) -> Any:
    """Rotate a vector by one lane, like `np.roll(vector, -1)`.

    Args:
        vector: Vector of any dtype.

    Returns:
        A vector with the lanes 1, 2, ..., 7, 0 of `vector`.
    """

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _emit_shuffle(builder, arguments[0], [*range(1, LANE_COUNT), 0])

    return vector(vector), generate_code


@intrinsic
def sum_lanes(typing_context: Any, vector: Any) -> Any:
    """Add the lanes of a vector by pairwise summation.

    Args:
        vector: Float vector.

    Returns:
        The sum, as a scalar of the vector's dtype.
    """

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        partial_sums = arguments[0]
        # Each step adds lanes that are `distance` apart. After the loop, every lane has the total.
        for distance in (4, 2, 1):
            partner_lane_indices = [lane_index ^ distance for lane_index in range(LANE_COUNT)]
            partner_sums = _emit_shuffle(builder, partial_sums, partner_lane_indices)
            partial_sums = builder.fadd(partial_sums, partner_sums)
        return builder.extract_element(partial_sums, _INT32(0))

    return vector.dtype(vector), generate_code


@intrinsic
def select(typing_context: Any, mask: Any, if_true: Any, if_false: Any) -> Any:
    """Choose between two values in each lane, like `np.where`.

    Args:
        mask: Boolean vector, from a comparison.
        if_true: Vector or scalar for the lanes in which `mask` is true.
        if_false: Vector or scalar for the lanes in which `mask` is false. At least one of
            `if_true` and `if_false` must be a vector.

    Returns:
        A vector of the selected values.
    """
    vector_type: Any = _unify_operand_types(if_true, if_false)

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        true_vector = _emit_broadcast(
            context, builder, arguments[1], signature.args[1], vector_type
        )
        false_vector = _emit_broadcast(
            context, builder, arguments[2], signature.args[2], vector_type
        )
        return builder.select(arguments[0], true_vector, false_vector)

    return vector_type(mask, if_true, if_false), generate_code


@intrinsic
def is_any_lane_true(typing_context: Any, mask: Any) -> Any:
    """Reduce a mask with logical OR, like `np.any`.

    Args:
        mask: Boolean vector, from a comparison.

    Returns:
        Whether at least one lane is true.
    """

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        bit_field_type = ir.IntType(LANE_COUNT)
        bit_field = builder.bitcast(arguments[0], bit_field_type)
        return builder.icmp_unsigned("!=", bit_field, bit_field_type(0))

    return types.boolean(mask), generate_code


@intrinsic
def sqrt(typing_context: Any, vector: Any) -> Any:
    """Compute the square root of each lane.

    Args:
        vector: Float vector.

    Returns:
        A vector of the same dtype.
    """

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        function_name = f"llvm.sqrt.v{LANE_COUNT}f{vector.dtype.bitwidth}"
        return _emit_call(builder, function_name, arguments[0].type, arguments[0])

    return vector(vector), generate_code


# Conversions between dtypes.


def _define_conversion(instruction: str, result_dtype: Any) -> Any:
    """Define an intrinsic `(vector)` that converts each lane with an LLVM cast `instruction`."""

    def convert_vector(typing_context: Any, vector: Any) -> Any:
        def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            result_type = context.get_value_type(signature.return_type)
            return getattr(builder, instruction)(arguments[0], result_type)

        return _VectorType(result_dtype)(vector), generate_code

    return intrinsic(convert_vector)


to_float32 = _define_conversion("sitofp", types.float32)
"""Convert a vector of signed integers to float32."""

to_int32 = _define_conversion("fptosi", types.int32)
"""Convert a float vector to int32, rounding toward zero."""

to_float64 = _define_conversion("fpext", types.float64)
"""Convert a float32 vector to float64."""

truncate_to_int32 = _define_conversion("trunc", types.int32)
"""Keep the low 32 bits of each lane of a 64-bit integer vector."""

bitcast_to_int32 = _define_conversion("bitcast", types.int32)
"""Reinterpret the bits of a float32 vector as int32."""

bitcast_to_float32 = _define_conversion("bitcast", types.float32)
"""Reinterpret the bits of an int32 vector as float32."""
