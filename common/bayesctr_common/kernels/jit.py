"""Define the decorators that compile kernels with Numba.

    kernel           called from Python; releases the GIL
    gil_kernel       called from Python for short work, such as one request; holds the GIL
    inline_kernel    called from other kernels; always inlined
    noinline_kernel  called from other kernels; inlining is not forced

Kernels follow NumPy's error model, so a division by zero gives inf or NaN instead of raising.
They do not check array bounds unless NUMBA_BOUNDSCHECK=1 is set. Hot loops cast indices to unsigned
integers, because Numba otherwise checks whether each index is negative, to count from the end.
"""

from collections.abc import Callable
from typing import Any

from numba import extending, njit, typeof
from numba.cpython.unsafe import numbers as bit_intrinsics
from numba.extending import register_jitable


def _create_decorator[Function: Callable[..., Any]](
    **options: bool,
) -> Callable[[Function], Function]:
    """Return `njit` with `options`, typed so that mypy still sees the function's signature."""
    return njit(error_model="numpy", no_cfunc_wrapper=True, **options)  # type: ignore[no-any-return]


kernel = _create_decorator(cache=True, nogil=True)
"""Compile a function that Python calls. It is cached on disk and runs without the GIL."""

gil_kernel = _create_decorator(cache=True)
"""Compile like `kernel`, but hold the GIL, because reacquiring the GIL can take milliseconds."""

inline_kernel = _create_decorator(forceinline=True, no_cpython_wrapper=True, _nrt=False)
"""Compile a function that only other kernels call, and inline it into them.

`_nrt=False` disables the Numba runtime (NRT), which removes reference counting from hot loops.
The function therefore cannot allocate arrays.
"""

noinline_kernel = _create_decorator(no_cpython_wrapper=True, _nrt=False)
"""Compile like `inline_kernel` without forcing inlining. Use it for long or rarely run code."""

intrinsic: Callable[[Callable[..., Any]], Callable[..., Any]] = extending.intrinsic
"""Numba's decorator for a function that emits LLVM IR, with a type annotation for mypy."""

trailing_zeros: Callable[[Any], int] = bit_intrinsics.trailing_zeros
"""Count the trailing zero bits of an integer. Only kernels can call it."""


@register_jitable(forceinline=True, _nrt=False)  # type: ignore[untyped-decorator]
def as_runtime_value[Value](constant: Value) -> Value:
    """Give a compile-time constant its ordinary, non-literal type.

    Numba compiles a separate copy of a kernel for each literal that is passed to it. Wrapping the
    literal in this function avoids those copies.

    Args:
        constant: Literal or global constant that is about to be passed to a kernel.

    Returns:
        The same value.
    """
    return constant


def compile_for_signature[Function: Callable[..., Any]](
    function: Function, *example_arguments: object
) -> Function:
    """Compile a kernel for one signature and return its entry point, bypassing type dispatch.

    Args:
        function: Function decorated with `kernel` or `gil_kernel`.
        *example_arguments: One value for each parameter. Only their types are used.

    Returns:
        A callable with less overhead per call than `function`. It does not check the types of its
        arguments, so they must match those of `example_arguments` exactly.
    """
    signature = tuple(map(typeof, example_arguments))
    return function.compile(signature)  # type: ignore[attr-defined, no-any-return]
