# @package _global_
# The number of steps and the size of a batch follow the data's size.
mixer:  # for the mixers that have the option
  short_conv: 5
  filter_decay: [0.0, 60.0]
model:
  depth: 4
  dropout: 0.1
trainer:
  weight_decay: 0.2
  average_decay: 0.998
  keep: best
