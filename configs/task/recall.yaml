# @package _global_
trainer:
  max_steps: 12000
  target_accuracy: 0.99
