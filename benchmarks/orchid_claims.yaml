# Orchid beside M2 on language, and its two types by the size of a patch. Give mlm.path=FILE patches.path=DIR
budget: fixed
mixers:
  orchid: {mixer.filter_width: 24}
  orchid, type II: {mixer: orchid, mixer.filter_width: 24, mixer.conditioning: type2}
  orchid, no conditioning: {mixer: orchid, mixer.filter_width: 24, mixer.conditioning: none}
  m2: {mixer.filter_width: 24}
tasks:
  mlm: {model: encoder, model.parameters: 120000, trainer.batch_size: 16, trainer.eval_every: 1000, trainer.max_steps: 3000}
  patches: {task: cifar10, task.flip: true, task.shift: 2, model.dim: 32, trainer.batch_size: 32,
    trainer.eval_every: 500, trainer.max_steps: 2000, grid: {task.patch: [8, 4, 2]}}
skip:
  mlm: ["orchid, type II"]
  patches: ["orchid, no conditioning", m2]
lrs: [6.0e-3]
