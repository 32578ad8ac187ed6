# The convolution mixers and Mamba have one built in, and it decides recall at small scale.
short_conv: 3
