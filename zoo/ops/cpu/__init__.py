"""Provide what the CPU kernels share. A kernel is a Numba function on vectors of 16 floats, which hold 16 channels.

    vectors     the vector type and its arithmetic
    maths       exp, sigmoid, softplus and sine on vectors
    scratch     a thread's own memory
    tensors     reading and writing tensors, with every index checked
    compiling   from a kernel to machine code, and the cache of that
    launching   from tensors to a kernel's arguments
    threads     running a kernel's jobs on torch's threads

An op keeps its kernels in `cpu_kernels.py`, and the passes that launch them in `cpu.py`.
"""
