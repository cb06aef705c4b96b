"""Pass many arrays to a kernel as one pointer, without reference counting.

On each call, Numba unboxes every array argument, which converts it from a Python object to a native
struct. For the roughly fifty arrays of a model, unboxing takes longer than scoring a small request.
Reference counting is similarly slow: it costs an atomic instruction for each array in each call.
"""

from collections.abc import Callable
from typing import Any

from numba import typed, types
from numba.core import cgutils

from bayesctr_common.kernels.jit import gil_kernel, intrinsic


class BorrowedReference[Contents]:
    """Owner of a nested tuple of arrays, which kernels borrow through `pointer`.

    The pointer is valid only while this object is alive. A kernel must not return one of the
    arrays or a view of one, because nothing would keep its memory allocated.

    Args:
        contents: Arrays and scalars, in tuples or named tuples of any depth.

    Attributes:
        pointer: Numba list of one item. In a kernel, `pointer[0]` equals `contents`.
    """

    def __init__(self, contents: Contents) -> None:
        self._contents = contents  # Keeps the arrays' memory allocated.
        self.pointer = _create_pointer(contents)


@gil_kernel
def _create_pointer[Contents](contents: Contents) -> list[Contents]:
    """Wrap `contents` in a typed list, which Numba passes to a kernel as a single pointer."""
    pointer = typed.List()
    pointer.append(_disable_reference_counting(contents))
    return pointer  # type: ignore[no-any-return]


@intrinsic
def _disable_reference_counting(
    typing_context: Any, contents_type: Any
) -> tuple[Any, Callable[..., Any]]:
    """Copy a nested tuple, setting the `meminfo` and `parent` pointers of its arrays to null.

    `meminfo` holds Numba's reference count, and `parent` is the array's Python object. The arrays'
    data is not copied. A kernel calls this intrinsic as `_disable_reference_counting(contents)`.
    """

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        def clear_meminfo_and_parent(value_type: Any, value: Any) -> Any:
            if isinstance(value_type, types.BaseTuple):
                items = cgutils.unpack_tuple(builder, value)
                cleared_items = list(map(clear_meminfo_and_parent, value_type, items, strict=True))
                return context.make_tuple(builder, value_type, cleared_items)
            if not isinstance(value_type, types.Array):
                return value
            array = context.make_array(value_type)(context, builder, value)
            array.meminfo = array.meminfo.type(None)
            array.parent = array.parent.type(None)
            return array._getvalue()

        (contents,) = arguments
        return clear_meminfo_and_parent(contents_type, contents)

    return contents_type(contents_type), generate_code
