"""Long convolutions on contiguous (B, D, L), a row to a program. Only `launch` and the kernels import Triton.

Every filter is diagonal under a complex DFT of size N with shifted indices,

    X[k] = Σ_n z[n] exp(−2πi (n + a)(k + b) / N)

    linear convolution   b = ¼, N ≥ L   what wraps around lands in the imaginary part, so N need not be 2L
    circular, dft        N = L
    dct                  a = ¼, N = L   on the even samples and then the odd ones reversed (Makhoul, 1980)

With the signal as a matrix A of `rows × cols`, that DFT is `((F₁ A) ⊙ W) F₂`, two matrix products and a
twiddle, and holds bin `i + rows · j` at (i, j). A longer signal first goes through `(F₀ A) ⊙ W₀` alone,
which splits it into `parts` complex rows that each fit a tile.
"""
