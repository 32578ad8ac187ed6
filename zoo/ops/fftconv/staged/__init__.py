"""Compute long convolutions of (B, L, D) on a GPU, as stages of small real matrix products. No tensor is transposed.

A stage gathers a group of positions for a block of channels, multiplies by that group's matrix, and scatters the
result. A transform is a few stages, and its inverse is their adjoints. A filter's last stage, its gains and that
stage's adjoint are one kernel. Index tables hold all that is particular to a transform, so two kernels serve every one:

    factors   the DFT of size N as a product of sparse matrices, with the twiddles folded in
    plan      those factors for each kind of filter and each length, as real matrices and tables
    kernels   a stage, and the middle of a filter
    launch    both passes of a filter and of a transform
"""
