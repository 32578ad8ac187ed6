# @package _global_
# A size for a CPU. It was tuned for Orchid, on the validation split.
task:
  name: cifar10
  stem: true
  flip: true
  shift: 3
  cutout: 14
model:
  dim: 128
  depth: 3
  drop_path: 0.1
trainer:
  optimizer: muon
  lr: 5.0e-3
  weight_decay: 0.25
  batch_size: 128
  max_steps: 28000
  eval_every: 2000
