# Its authors have none. Its rivals here have one, and it decides recall at small scale.
short_conv: 3
