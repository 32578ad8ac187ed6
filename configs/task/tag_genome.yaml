# @package _global_
# For task=tag with task.annotation. The number of steps follows the genome's size.
mixer:  # for the mixers that have the option
  short_conv: 5
  filter_decay: [5.0, 60.0]
  filter_period: 3.0
  conditioning_scale: 0.1
model:
  dim: 32
  depth: 3
trainer:
  keep: best
