# @package _global_
trainer:
  max_steps: 5000
  batch_size: 64
  eval_every: 500
