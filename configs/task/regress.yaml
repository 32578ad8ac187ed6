# @package _global_
# The number of steps follows the data's size.
trainer:
  keep: best
