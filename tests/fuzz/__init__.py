"""A seeded fuzzer for the parsers and the model loader. Run it with `make fuzz`.

A target is a function that mutates a valid input and passes it to bayesctr, and a case is one call
of a target. bayesctr must either reject the input with `InputError` or `HTTPException`, or process
it without violating the assertions of the target, such as that predictions are valid probabilities.
Any other outcome is a failure, including an out-of-bounds index in a kernel.
"""
