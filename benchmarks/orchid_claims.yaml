# Orchid beside M2 on language and on images, its two types by the size of a patch, and Orchid by the length of recall.
# Give mlm.path=FILE images.path=DIR patches.path=DIR
budget: fixed
mixers:
  orchid: {mixer.filter_width: 24}
  orchid, type II: {mixer: orchid, mixer.filter_width: 24, mixer.conditioning: type2}
  orchid, no conditioning: {mixer: orchid, mixer.filter_width: 24, mixer.conditioning: none}
  m2: {mixer.filter_width: 24}
tasks:
  mlm: {model: encoder, model.parameters: 120000, trainer.batch_size: 16, trainer.eval_every: 1000, trainer.max_steps: 3000}
  images: {task: cifar10, task.flip: true, task.shift: 2, task.patch: 4, model.dim: 32, model.parameters: 36000,
    trainer.batch_size: 32, trainer.eval_every: 1000, trainer.max_steps: 4000}
  patches: {task: cifar10, task.flip: true, task.shift: 2, model.dim: 32, trainer.batch_size: 32,
    trainer.eval_every: 500, trainer.max_steps: 2000, grid: {task.patch: [8, 4, 2]}}
  recall: {task.vocab: 30, task.queries: 16, task.validation_examples: 250, task.test_examples: 1000,
    trainer.batch_size: 16, trainer.eval_every: 250, trainer.max_steps: 1000, grid: {task.length: [128, 512]}}
skip:
  recall: ["orchid, type II", "orchid, no conditioning", m2]
  mlm: ["orchid, type II"]
  images: ["orchid, type II"]
  patches: ["orchid, no conditioning", m2]
lrs: [6.0e-3]
