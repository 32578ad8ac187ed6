# @package _global_
trainer:
  eval_every: 200
  eval_examples: 1024
