"""Read HyenaDNA (Nguyen et al., arXiv 2306.15794) from its `-hf` repositories, without the code in them."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from zoo.models.block import NORM_EPS
from zoo.pretrained import checkpoint
from zoo.pretrained.checkpoint import Options, Published
from zoo.utils.errors import InputError

TOKENS = ("[CLS]", "[SEP]", "[BOS]", "[MASK]", "[PAD]", "[RESERVED]", "[UNK]", *"ACGTN")
WINDOW_SHIFT = 0.05  # which its code fixes, and its config does not hold
HARMLESS = ("embed_dropout", "hyena_dropout", "hyena_filter_dropout", "pad_vocab_size_multiple")

FILTER, THEIR_FILTER = "mixer.convs.0.past", "mixer.filter_fn"
# By our names in a block, the names in the file.
WITH_BIAS = {
    "mixer_norm": "norm1",
    "mixer.in_proj": "mixer.in_proj",
    "mixer.short_conv": "mixer.short_filter",
    "mixer.out_proj": "mixer.out_proj",
    "mlp_norm": "norm2",
    "mlp.up": "mlp.fc1",
    "mlp.down": "mlp.fc2",
} | {f"{FILTER}.hidden.{number}": f"{THEIR_FILTER}.implicit_filter.{2 * number}" for number in range(3)}
WITH_BATCH_AXIS = {
    f"{FILTER}.features": f"{THEIR_FILTER}.pos_emb.z",
    f"{FILTER}.times": f"{THEIR_FILTER}.pos_emb.t",
    f"{FILTER}.rates": f"{THEIR_FILTER}.modulation.deltas",
}
BLOCK = {
    **{f"{own}.{part}": f"{theirs}.{part}" for own, theirs in WITH_BIAS.items() for part in ("weight", "bias")},
    **WITH_BATCH_AXIS,
    f"{FILTER}.out.weight": f"{THEIR_FILTER}.implicit_filter.6.weight",
    "mixer.convs.0.skip": f"{THEIR_FILTER}.bias",
}
AROUND_THE_BLOCKS = {
    "encoder.weight": "embeddings.word_embeddings.weight",
    "backbone.norm.weight": "ln_f.weight",
    "backbone.norm.bias": "ln_f.bias",
}


def read_hyenadna(name: str, config: Mapping[str, Any]) -> Published:
    options = Options(name, config)
    dim, depth, length = options.size("d_model"), options.size("n_layer"), options.size("max_seq_len")
    width, features, hidden = options.size("filter_order"), options.size("emb_dim"), options.size("d_inner", 4 * dim)
    is_tied, frequency = options.take("tie_word_embeddings", False), options.take("activation_freq", 1)
    fixed_frequency = None if options.take("train_freq", True) else torch.full((width,), float(frequency))
    options.require("hyena_order", 2)
    options.require("num_inner_mlps", 2)
    options.require("short_filter_order", 3)
    options.require("use_bias", True)
    options.require("layer_norm_epsilon", NORM_EPS)
    options.require("vocab_size", len(TOKENS))
    options.refuse_the_rest(HARMLESS)

    stored = {key.removeprefix("hyena.backbone."): tensor for key, tensor in checkpoint.read_weights(name).items()}
    weights = checkpoint.renamed(name, stored, AROUND_THE_BLOCKS)
    head, weights["head.weight"] = checkpoint.take_head(name, stored, weights["encoder.weight"], is_tied=is_tied)
    for layer in range(depth):
        block = checkpoint.renamed(name, stored, {own: f"layers.{layer}.{theirs}" for own, theirs in BLOCK.items()})
        block |= {own: block[own][0] for own in WITH_BATCH_AXIS}
        block[f"{FILTER}.rates"] = block[f"{FILTER}.rates"].abs().flatten()
        block[f"{FILTER}.frequency"] = _take_frequency(name, stored, layer, fixed_frequency)
        weights |= {f"backbone.blocks.{layer}.{own}": tensor for own, tensor in block.items()}
    checkpoint.refuse_unused(name, stored)
    filters = {"width": width, "features": features, "shift": WINDOW_SHIFT, "positions": length}
    return Published(
        mixer={"name": "hyena"} | {f"filter_{option}": value for option, value in filters.items()},
        model={"dim": dim, "depth": depth, "mlp_ratio": hidden / dim, "mlp_activation": "gelu_tanh"},
        head=head,
        weights=weights,
        tokenizer=checkpoint.padded_tokenizer(name, _tokenizer(), len(weights["encoder.weight"])),
        seq_len=length,
        letters="dna",
    )


def _take_frequency(name: str, stored: dict[str, Tensor], layer: int, fixed: Tensor | None) -> Tensor:
    """Remove the frequency that a filter's three sines share from `stored`, which may hold it for each of them."""
    keys = [f"layers.{layer}.{THEIR_FILTER}.implicit_filter.{number}.freq" for number in (1, 3, 5)]
    copies = [stored.pop(key).flatten() for key in keys if key in stored]
    if not copies:
        if fixed is None:
            raise InputError(f"The weights of {name} lack {keys[0]}.")
        return fixed
    if not all(torch.equal(copy, copies[0]) for copy in copies):
        raise InputError(f"In layer {layer} of {name}, the filter's sines differ in freq. Our layers share one.")
    return copies[0]


def _tokenizer() -> str:
    """Return a `tokenizer.json` with a token for each letter.

    As in HyenaDNA's own tokenizer, `[SEP]` ends a sequence and no token starts it.
    """
    from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

    tokenizer = Tokenizer(models.WordLevel({token: number for number, token in enumerate(TOKENS)}, "[UNK]"))
    tokenizer.normalizer = normalizers.Replace("\n", "[SEP]")  # `lm` joins its records by line ends
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r"\[SEP\]|."), "isolated")
    end = ("[SEP]", TOKENS.index("[SEP]"))
    tokenizer.post_processor = processors.TemplateProcessing("$A [SEP]", "$A [SEP] $B [SEP]", [end])
    tokenizer.decoder = decoders.Fuse()
    return tokenizer.to_str()
