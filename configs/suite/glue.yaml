# Five tasks of GLUE, fine-tuned as M2-BERT is, which Orchid-BERT is compared with. docs/glue.md says where this departs.
# The steps are the recipe's epochs over the records that are trained on, and a validation follows each epoch.
budget: fixed
mixers: "???"
tasks:
  cola:
    task: classify
    task.path: ${data}/CoLA/train.tsv
    task.test_path: ${data}/CoLA/dev.tsv
    task.header: false
    task.input: column4
    task.target: column2
    task.ignore: [column1, column3]
    trainer: {batch_size: 32, max_steps: 2400, eval_every: 240, warmup_steps: 144, weight_decay: 0.1}
  sst2:
    task: classify
    task.path: ${data}/SST-2/train.tsv
    task.test_path: ${data}/SST-2/dev.tsv
    task.input: sentence
    trainer: {batch_size: 16, max_steps: 11700, eval_every: 3900, warmup_steps: 702, weight_decay: 0.1}
  mrpc:
    task: classify
    task.path: ${data}/MRPC/train.tsv
    task.test_path: ${data}/MRPC/dev.tsv
    task.input: ["#1 String", "#2 String"]
    task.target: Quality
    task.ignore: ["#1 ID", "#2 ID"]
    trainer: {batch_size: 32, max_steps: 1030, eval_every: 103, warmup_steps: 62, weight_decay: 0.01}
  stsb:
    task: regress
    task.path: ${data}/STS-B/train.tsv
    task.test_path: ${data}/STS-B/dev.tsv
    task.input: [sentence1, sentence2]
    task.target: score
    task.ignore: [index, genre, filename, year, old_index, source1, source2]
    trainer: {batch_size: 32, max_steps: 1620, eval_every: 162, warmup_steps: 97, weight_decay: 0.01}
  rte:
    task: classify
    task.path: ${data}/RTE/train.tsv
    task.test_path: ${data}/RTE/dev.tsv
    task.input: [sentence1, sentence2]
    task.ignore: index
    trainer: {batch_size: 16, max_steps: 840, eval_every: 140, warmup_steps: 50, weight_decay: 0.01}
settings: {task.max_length: 128, trainer.average_decay: 0}
metrics: {cola: mcc, mrpc: f1, stsb: spearman}
pretrained_lrs: {cola: 5.0e-5, sst2: 3.0e-5, mrpc: 5.0e-5, stsb: 7.0e-5, rte: 5.0e-5}
mean: true
notes: The test split is GLUE's dev set, and validation is held out of its training set. No model is tuned on MNLI first.
