"""Kernels for the CPU, whose results do not depend on the batch or on the number of threads.

One rule makes it so: each output is summed by one thread, in an order that only the model's sizes
and the token's position decide. A schedule changes what is computed together, and never how.
"""
