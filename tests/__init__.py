"""The tests of bayesctr.

unit/          Fast tests that need no sockets or subprocesses.
integration/   Tests that use real services or subprocesses, or that train for several seconds.
fuzz/          The fuzzer for the parsers and the model loader.
soak/          The fault injection test.
fixtures/      Stored files that every release must be able to read.
support/       Helpers that the tests and the benchmarks share.
"""
