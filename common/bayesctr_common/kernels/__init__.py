"""Support kernels, which are functions that Numba compiles to machine code.

This package has the compilation decorators, a SIMD vector type with math and random functions,
hashing, a hash table and borrowed references to arrays. It is the only package that may use Numba's
private APIs or llvmlite.
"""
