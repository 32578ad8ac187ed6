# About six hours on two cores. For local data: cifar10.path=DIR speech.path=DIR
mixers:
  orchid:
  hyena:
  m2: {mixer.filter_width: 24}  # it has four filters a layer; at the authors' 128 it would be four times the others' size
  gla: {mixer.state_size: 24}  # for the parameter count; 16 by default
  mamba:
  attention:
  identity:
tasks:
  recall: {task.vocab: 30, trainer.max_steps: 1500, trainer.eval_every: 150}
  mqar: {trainer.max_steps: 2000, trainer.eval_every: 200}
  cifar10: {trainer.max_steps: 2000, trainer.eval_every: 200}
  speech: {trainer.max_steps: 1200, trainer.eval_every: 120}
