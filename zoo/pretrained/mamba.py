"""Read Mamba and Mamba-2, in the layout of transformers or in that of the authors' `mamba_ssm`."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from zoo.models.block import NORM_EPS
from zoo.pretrained import checkpoint
from zoo.pretrained.checkpoint import Options, Published
from zoo.pretrained.hub import PREFIX
from zoo.utils.errors import InputError

TRAINED_LENGTH = 2048
AUTHORS_TOKENIZER, AUTHORS_VOCAB = "EleutherAI/gpt-neox-20b", 50277  # their repositories hold no tokenizer

SHARED_WEIGHTS = ("in_proj.weight", "conv1d.weight", "conv1d.bias", "A_log", "D", "out_proj.weight")
MIXER_WEIGHTS = {
    "mamba": (*SHARED_WEIGHTS, "x_proj.weight", "dt_proj.weight", "dt_proj.bias"),
    "mamba2": (*SHARED_WEIGHTS, "dt_bias", "norm.weight"),
}
# These choose the first weights, a kernel or a precision. The embeddings give the padded vocabulary.
HARMLESS = ("fused_add_norm", "pad_vocab_size_multiple", "residual_in_fp32", "vocab_size")
HARMLESS_IN_TRANSFORMERS = (
    *("time_step_floor", "time_step_init_scheme", "time_step_max", "time_step_min", "time_step_scale"),
    *("chunk_size", "rescale_prenorm_residual", "use_associative_scan", "use_mambapy"),
    *("d_inner", "d_model", "n_layer", "norm_before_gate", "ssm_cfg"),  # left by a conversion, and never read
)
HARMLESS_IN_SSM_CFG = (
    *("A_init_range", "conv_init", "dt_init", "dt_init_floor", "dt_max", "dt_min", "dt_scale"),
    *("chunk_size", "use_fast_path", "use_mem_eff_path"),
)
NO_LIMIT = ([0.0, math.inf], [0.0, {"__float__": "Infinity"}])  # the second is how transformers writes it


class Shape(NamedTuple):
    mixer: dict[str, Any]
    dim: int
    depth: int
    is_tied: bool


def has_authors_layout(config: Mapping[str, Any]) -> bool:
    return "model_type" not in config and "ssm_cfg" in config


def read_mamba(name: str, config: Mapping[str, Any]) -> Published:
    is_authors = has_authors_layout(config)
    shape = (_authors_shape if is_authors else _transformers_shape)(Options(name, config))
    stored = {key.removeprefix("backbone."): tensor for key, tensor in checkpoint.read_weights(name).items()}
    sources = {
        "encoder.weight": "embedding.weight" if "embedding.weight" in stored else "embeddings.weight",
        "backbone.norm.weight": "norm_f.weight",
    }
    for layer in range(shape.depth):
        sources[f"backbone.blocks.{layer}.mixer_norm.weight"] = f"layers.{layer}.norm.weight"
        for weight in MIXER_WEIGHTS[shape.mixer["name"]]:
            sources[f"backbone.blocks.{layer}.mixer.{weight}"] = f"layers.{layer}.mixer.{weight}"
    weights = checkpoint.renamed(name, stored, sources)
    head, weights["head.weight"] = checkpoint.take_head(name, stored, weights["encoder.weight"], is_tied=shape.is_tied)
    checkpoint.refuse_unused(name, stored)

    rows, tokenizer = len(weights["encoder.weight"]), checkpoint.own_tokenizer(name)
    if tokenizer is None and is_authors and config.get("vocab_size") == AUTHORS_VOCAB:
        tokenizer = checkpoint.own_tokenizer(PREFIX + AUTHORS_TOKENIZER)
    return Published(
        mixer=shape.mixer,
        model={"dim": shape.dim, "depth": shape.depth, "mlp": "none", "norm": "rms"},
        head=head,
        weights=weights,
        tokenizer=checkpoint.padded_tokenizer(name, tokenizer or checkpoint.tokenizer_of_numbers(rows), rows),
        seq_len=TRAINED_LENGTH,
    )


def _transformers_shape(options: Options) -> Shape:
    kind = options.take("model_type", None)
    dim, depth, expand = options.size("hidden_size"), options.size("num_hidden_layers"), options.size("expand", 2)
    mixer = {"name": kind, "expand": expand, "short_conv": options.size("conv_kernel", 4)}
    if kind == "mamba":
        mixer["state_size"] = options.size("state_size", 16)
        options.require("time_step_rank", math.ceil(dim / 16), "auto")
    else:
        heads = options.size("num_heads", 128)
        mixer |= {"state_size": options.size("state_size", 128), "heads": heads, "groups": options.size("n_groups", 8)}
        options.require("head_dim", expand * dim // heads)
        options.require("time_step_limit", *NO_LIMIT)
        options.take("time_step_rank", None)  # Mamba-2 has no such projection
    options.require("intermediate_size", expand * dim)
    options.require("hidden_act", "silu", "swish")
    options.require("layer_norm_epsilon", NORM_EPS)
    options.require("rms_norm", True)
    options.require("use_bias", False)
    options.require("use_conv_bias", True)
    is_tied = options.take("tie_word_embeddings", kind == "mamba")
    options.refuse_the_rest(HARMLESS + HARMLESS_IN_TRANSFORMERS)
    return Shape(mixer, dim, depth, is_tied)


def _authors_shape(options: Options) -> Shape:
    dim, depth, is_tied = options.size("d_model"), options.size("n_layer"), options.take("tie_embeddings", True)
    if not isinstance(of_layer := options.take("ssm_cfg", {}), dict):
        raise InputError(f"The config of {options.name} needs a mapping as ssm_cfg, not {of_layer!r}.")
    options.require("rms_norm", True)
    options.require("d_intermediate", 0)
    options.require("attn_layer_idx", [])
    options.refuse_the_rest((*HARMLESS, "attn_cfg"))
    return Shape(_authors_mixer(Options(options.name, of_layer, "ssm_cfg."), dim), dim, depth, is_tied)


def _authors_mixer(options: Options, dim: int) -> dict[str, Any]:
    expand = options.size("expand", 2)
    mixer: dict[str, Any] = {"expand": expand, "short_conv": options.size("d_conv", 4)}
    if options.left.get("layer") == "Mamba2":
        mixer |= {"name": "mamba2", "state_size": options.size("d_state", 128), "groups": options.size("ngroups", 1)}
        mixer["heads"] = expand * dim // options.size("headdim", 64)
        options.require("d_ssm", expand * dim)
        options.require("D_has_hdim", False)
        options.require("rmsnorm", True)
        options.require("norm_before_gate", False)
        options.require("dt_limit", *NO_LIMIT)
    else:
        mixer |= {"name": "mamba", "state_size": options.size("d_state", 16)}
        options.require("dt_rank", math.ceil(dim / 16), "auto")
    options.require("layer", "Mamba1", "Mamba2")
    options.require("bias", False)
    options.require("conv_bias", True)
    options.refuse_the_rest(HARMLESS_IN_SSM_CFG)
    return mixer
