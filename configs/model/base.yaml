# The size of the small models in the S4 line of work, for a GPU.
dim: 128
depth: 6
dropout: 0.1
