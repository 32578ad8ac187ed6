# The sizes of the Hyena, Orchid and S4 papers, for GPUs. `list=true` shows the jobs, and `tasks=[...]` picks some.
mixers:
  orchid:
  hyena:
  m2: {mixer.filter_width: 24}  # for the parameter count
  gla:
  mamba:
  attention:
  identity:
tasks:
  recall-vocab-10: {task: recall, task.length: 2048, task.vocab: 10}
  recall-vocab-20: {task: recall, task.length: 2048, task.vocab: 20}
  recall-vocab-30: {task: recall, task.length: 2048, task.vocab: 30}
  recall-vocab-40: {task: recall, task.length: 2048, task.vocab: 40}
  recall-length-128: {task: recall, task.length: 128, task.vocab: 30}
  recall-length-512: {task: recall, task.length: 512, task.vocab: 30}
  recall-length-8192: {task: recall, task.length: 8192, task.vocab: 30}
  recall-length-32768: {task: recall, task.length: 32768, task.vocab: 30}
  recall-length-131072: {task: recall, task.length: 131072, task.vocab: 30, task.test_examples: 1000}
  cifar10-patch-4: &images {task: cifar10, task.patch: 4, task.crop: true, task.flip: true, task.shift: 2,
    model: base, trainer.max_steps: 70000, trainer.eval_every: 3500}
  cifar10-patch-2: {<<: *images, task.patch: 2}
  cifar10-patch-1: {<<: *images, task.patch: 1}
  sc10-raw: {task: speech, task.crop: true, task.shift: 1600, task.stride: 1, model: base, trainer.max_steps: 40000}
settings: {trainer.max_steps: 25000, trainer.eval_every: 2500}
lrs: [5.0e-4, 2.0e-3, 6.0e-3]
