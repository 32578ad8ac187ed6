# @package _global_
# For task=cifar10 on two cores. It was tuned for Orchid, on the validation split.
task:
  stem: true
  flip: true
  shift: 3
  cutout: 8
model:
  dim: 128
  depth: 3
trainer:
  optimizer: muon
  lr: 5.0e-3
  weight_decay: 0.1
  batch_size: 128
  max_steps: 11000
  eval_every: 1000
