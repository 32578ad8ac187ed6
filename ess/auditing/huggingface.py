"""The operators of `transformers` models: attention weights, and Mamba's recurrence."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ess.auditing.capture import Branches, Layer
from ess.errors import AuditError
from ess.operators import Dense, Recurrence


def is_transformers_model(model: nn.Module) -> bool:
    return any(cls.__name__ == "PreTrainedModel" for cls in type(model).__mro__)


def capture_layers(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any], memory: int) -> list[Layer]:
    if model.config.is_encoder_decoder:
        raise AuditError(f"{type(model).__name__} reads two sequences. Audit its model.get_encoder() instead.")
    kwargs = {"attention_mask" if key == "mask" else key: value for key, value in kwargs.items()}
    mask = None if kwargs.get("attention_mask") is None else kwargs["attention_mask"].bool()
    mambas = {name: module for name, module in model.named_modules() if type(module).__name__ == "MambaMixer"}
    run = partial(model.base_model, *args, **kwargs)  # the head's scores are large, and of no use here
    if mambas:
        return _mamba_layers(mambas, run, mask)
    tokens = next(value for value in (*args, *kwargs.values()) if isinstance(value, Tensor))
    return _attention_layers(model, run, mask, tokens, memory)


def _attention_layers(model: Any, run: partial[Any], mask: Tensor | None, tokens: Tensor, memory: int) -> list[Layer]:
    config = model.config
    heads = getattr(config, "num_attention_heads", None)
    if heads is None:
        raise AuditError(f"{type(model).__name__} has no layer to audit: it has neither attention nor Mamba's mixer.")
    size = config.num_hidden_layers * len(tokens) * heads * tokens.shape[1] ** 2 * model.dtype.itemsize
    if size > memory:
        raise AuditError(
            f"The attention weights would take {size / 1e6:,.0f} MB, and the budget is {memory / 1e6:,.0f} MB. "
            "Use fewer or shorter inputs, or raise memory."
        )
    implementation = config._attn_implementation
    model.set_attn_implementation("eager")  # the only one that returns its weights
    try:
        weights = run(output_attentions=True, return_dict=True).get("attentions")
    finally:
        model.set_attn_implementation(implementation)
    if not weights:
        raise AuditError(f"{type(model).__name__} has no layer to audit: it returned no attention weights.")
    width = getattr(config, "head_dim", None) or config.hidden_size // heads
    window = getattr(config, "sliding_window", None)

    def branches(matrix: Tensor) -> Branches:
        op = Dense(matrix, mask=mask)  # under grouped queries too, every query head has its own
        # Not every layer keeps to the config's window. Some families count the position itself, and some do not.
        for reach in (window, window - 1) if window else ():
            if not (op.dense().tril(-reach - 1).any() or op.dense().triu(reach + 1).any()):
                op.reach = reach
        return {"main": (op, width)}

    names = _layer_names(config, len(weights))
    return [(name, partial(branches, matrix)) for name, matrix in zip(names, weights, strict=True)]


def _layer_names(config: Any, count: int) -> list[str]:
    """A hybrid returns weights only for its attention layers."""
    if count == config.num_hidden_layers:
        return [f"layer {n}" for n in range(count)]
    kinds = getattr(config, "layer_types", None) or []
    places = [n for n, kind in enumerate(kinds) if kind in ("attention", "full_attention", "sliding_attention")]
    return [f"layer {n}" for n in places] if len(places) == count else [f"attention {n}" for n in range(count)]


def _mamba_layers(mixers: dict[str, nn.Module], run: partial[Any], mask: Tensor | None) -> list[Layer]:
    features: dict[nn.Module, Tensor] = {}
    with ExitStack() as hooks:
        for mixer in mixers.values():
            projection = mixer.get_submodule("x_proj")
            hooks.enter_context(projection.register_forward_hook(lambda m, _, output: features.update({m: output})))
        run(use_cache=False)

    def branches(mixer: Any) -> Branches:
        sizes = [mixer.time_step_rank, mixer.ssm_state_size, mixer.ssm_state_size]
        low_rank_step, key, query = features[mixer.x_proj].split(sizes, dim=-1)  # δ, B, C
        rate = -torch.exp(mixer.A_log.float())[None, :, None]
        step = F.softplus(mixer.dt_proj(low_rank_step).float()).mT
        return {"main": (Recurrence(query[:, None], key[:, None], rate, step=step, skip=mixer.D, mask=mask), 1)}

    return [(name, partial(branches, mixer)) for name, mixer in mixers.items()]
