# What an option is where a stored config lacks it, and where a run's name leaves it out. Never change a value here.
# These were the defaults of release 0.1. Give a new option the value with which older runs behave as they did.
mixer:
  attention: {seq_len: 1024, causal: true, heads: 4, rotary: true, window: null, short_conv: 0, backend: auto}
  ckconv: {seq_len: 1024, causal: true, short_conv: 0, filter_width: 64, filter_features: 5, filter_frequency: 1.0,
    backend: auto, filter_stretch: 1.0}
  gated_deltanet: {allow_neg_eigval: false}
  gla: {seq_len: 1024, causal: true, heads: 4, state_size: null, gate: vector, s6_alpha: 16.0, short_conv: 0,
    rotary: false, backend: auto, bigram_conv: false}
  hyena: {seq_len: 1024, causal: true, order: 2, short_conv: 3, filter_width: 64, filter_features: 5, filter_frequency: 1.0,
    filter_decay: [3.07, 15.35], backend: auto, filter_stretch: 1.0, filter_kind: implicit, filter_shift: 0.0,
    filter_positions: null, filter_period: null}
  identity: {seq_len: 1024, causal: true}
  la: {seq_len: 1024, causal: true, heads: 4, state_size: null, gate: none, s6_alpha: 16.0, short_conv: 0, rotary: false,
    backend: auto, bigram_conv: false}
  m2: {seq_len: 1024, causal: false, residual: true, short_conv: 3, filter_width: 128, filter_features: 5, filter_frequency: 10.0,
    filter_decay: [3.07, 15.35], backend: auto, filter_stretch: 1.0, filter_kind: implicit, filter_period: null}
  mamba: {seq_len: 1024, causal: true, state_size: 16, expand: 2, short_conv: 4, backend: auto, mimetic: false}
  mamba2: {seq_len: 1024, causal: true, heads: 4, groups: 1, state_size: 64, expand: 2, short_conv: 4, backend: auto}
  orchid: {seq_len: 1024, causal: false, conditioning: type1, transform: dct, sigma: identity, placement: both,
    conditioning_taps: 3, conditioning_padding: zeros, conditioning_scale: 1.0, residual: false, short_conv: 3, filter_width: 64,
    filter_features: 5, filter_frequency: 1.0, filter_decay: [3.07, 15.35], backend: auto, filter_stretch: 1.0, filter_kind: implicit,
    filter_period: null}
  performer: {seq_len: 1024, causal: true, heads: 4, state_size: 64, short_conv: 0, feature_floor: 1.0e-6, backend: auto}
  retnet: {seq_len: 1024, causal: true, heads: 4, state_size: null, gate: fixed, s6_alpha: 16.0, short_conv: 0,
    rotary: true, backend: auto, bigram_conv: false}
  s4d: {seq_len: 1024, causal: true, state_size: 64, short_conv: 0, backend: auto, filter_stretch: 1.0}
  wla: {seq_len: 1024, causal: true, heads: 4, state_size: null, gate: static, s6_alpha: 16.0, short_conv: 0,
    rotary: false, backend: auto, bigram_conv: false}
task:
  cifar10: {patch: 4, flip: true, shift: 2, path: null, classes: null, crop: true, size: 32, positions: true, ignore: null,
    stem: false, cutout: 0}
  classify: &records {format: null, encoding: null, header: null, id: null, split: null, ignore: null, time: null,
    reference: null, reverse_complement: null}
  regress: *records
  compression: {vocab: 16, length: 32, train_examples: null, validation_examples: 1000, test_examples: 2000,
    score_marker: false}
  fuzzy_recall: {test_keys: any}
  lm: {rare: 10, head: biased, path: null, dataset: Salesforce/wikitext/wikitext-2-raw-v1, tokenizer: null, length: 128,
    test_path: null, validation_path: null, input: null, as_text: true,
    format: null, encoding: null, header: null, id: null, split: null, ignore: null, group: null, reference: null}
  mlm: {masked: 0.3, path: null, dataset: Salesforce/wikitext/wikitext-2-raw-v1, tokenizer: null, length: 128,
    test_path: null, validation_path: null, input: null, as_text: true,
    format: null, encoding: null, header: null, id: null, split: null, ignore: null, group: null, reference: null}
  mqar: {vocab: 128, length: 64, pairs: 8, train_examples: null, validation_examples: 1000, test_examples: 2000}
  recall: {vocab: 20, length: 128, queries: 1, train_examples: null, validation_examples: 1000, test_examples: 2000}
  selective_copy: {vocab: 16, length: 256, tokens: 16, train_examples: null, validation_examples: 1000, test_examples: 2000,
    gaps: random}
  speech: {stride: 160, shift: 1600, path: null, classes: null, crop: true, bands: 32, ignore: null, stem: false}
model: {dim: 64, depth: null, mlp: dense, mlp_ratio: 2.0, mlp_blocks: 4, dropout: 0.0, drop_path: 0.0, short_conv: 0, parameters: null,
  mlp_activation: gelu, norm: layer}
trainer: {max_steps: 2000, batch_size: 32, lr: 0.006, warmup_steps: 100, weight_decay: 0.05, decay_penalty: 0.0,
  clip_norm: 1.0, average_decay: 0.98, precision: auto, target_accuracy: null, eval_every: 100, eval_examples: null, keep: last,
  schedule: cosine, patience: null, head_lr: null, optimizer: adamw}
