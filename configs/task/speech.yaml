# @package _global_
trainer:
  max_steps: 2000
  eval_every: 200
