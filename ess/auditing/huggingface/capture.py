"""Run a `transformers` model once, and watch its attention and its scans."""

import inspect
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from ess.auditing.capture import NOT_CALLED, Capture, Layer, is_a, is_related, numbered, realizing_layers, recording
from ess.auditing.huggingface import attention
from ess.auditing.huggingface.scans import ADAPTERS
from ess.errors import AuditError, TooManyWeightsError

MIXER_CLASS = re.compile(
    r"(Attention|Attn|Mixer|DeltaNet|ShortConv|RecurrentBlock|ConvolutionModule|FourierTransform|GRU|LSTM|RNN)$"
)
WATCHABLE = ("eager", "sdpa", None)  # the implementations of attention whose weights can be captured
CROSS_ATTENTION = re.compile(r"cross_?at|EncDecAttention|encoder_attn", re.IGNORECASE)
SECOND_SEQUENCE = "it reads a second sequence"
BLOCK_NUMBER = re.compile(r"(.*?(?:^|\.)(\d+))(\.|$)")


def is_transformers_model(model: nn.Module) -> bool:
    """Test whether the module is a `transformers` model, or holds one."""
    return any(is_a(module, "PreTrainedModel") for module in model.modules())


def capture_layers(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any], memory: int) -> Capture:
    if any(kwargs.get(name) is not None for name in ("cache", "past_key_values", "cache_params")):
        raise AuditError("A cache holds tokens that the audit cannot see. Give the whole sequence, and no cache.")
    if is_a(model, "PeftModel"):
        if model.active_peft_config.is_prompt_learning:
            raise AuditError("Prompt and prefix tuning add tokens that the audit cannot follow. LoRA can be audited.")
        model = model.get_base_model()
    unmeasured = {}
    if is_a(model, "PreTrainedModel"):
        kwargs = {"attention_mask" if key == "mask" else key: value for key, value in kwargs.items() if key != "labels"}
        if "decoder_input_ids" in inspect.signature(model.forward).parameters:
            model, unmeasured["the decoder"] = model.get_encoder(), SECOND_SEQUENCE
            kwargs = {key: value for key, value in kwargs.items() if not key.startswith("decoder_")}
        model = getattr(model, "base_model", model)  # the head's logits are large, and of no use here
        if "use_cache" in inspect.signature(model.forward).parameters:
            kwargs["use_cache"] = False
    inputs = next(value for value in (*args, *kwargs.values()) if isinstance(value, Tensor))
    recorder = _Recorder(model, len(inputs), kwargs.get("attention_mask", kwargs.get("mask")), memory)
    with recorder.watching():
        model(*args, **kwargs)
    return _named(recorder, unmeasured, partial(model, *args, **kwargs))


class _Recorder:
    def __init__(self, model: Any, batch: int, mask: Tensor | None, memory: int) -> None:
        self.model, self.batch, self.memory, self.kept_bytes = model, batch, memory, 0
        self.mask = mask.bool() if isinstance(mask, Tensor) and mask.ndim == 2 else None
        self.realizing = set(realizing_layers(model))
        self.layers: list[Layer] = []
        self.obstacles: dict[str, str] = {}
        self.running: list[str] = []  # the names of the modules that have not returned yet
        self.called: dict[str, nn.Module] = {}

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as stack:
            for name, module in self.model.named_modules():
                stack.enter_context(module.register_forward_pre_hook(partial(self._enter, name)))
                stack.enter_context(module.register_forward_hook(self._leave))
            for file in {sys.modules.get(cls.__module__) for m in self.model.modules() for cls in type(m).__mro__}:
                for function in ADAPTERS.keys() & vars(file).keys() if file else ():
                    stack.callback(setattr, file, function, getattr(file, function))
                    setattr(file, function, partial(self._scan, function, getattr(file, function)))
            for part in self.model.modules():
                if is_a(part, "PreTrainedModel") and (own := part.config._attn_implementation) not in WATCHABLE:
                    stack.callback(part.set_attn_implementation, own)
                    part.set_attn_implementation("eager")
            stack.enter_context(recording(self.model, self.layers))
            stack.enter_context(attention.AttentionWatcher(self._attention))
            yield

    def unmeasured(self) -> dict[str, str]:
        """Return, by name, why each part of the model was not measured.

        These are the mixers that ran and gave no operator, the blocks with no known mixer, and the submodels that were
        never called.
        """
        reasons = dict(self.obstacles)
        known = [layer.name for layer in self.layers] + list(reasons)
        is_mixer = {name: bool(MIXER_CLASS.search(type(module).__name__)) for name, module in self.called.items()}
        lists = {block.rpartition(".")[0] for block in map(_block_of, [*known, *filter(is_mixer.get, self.called)])}
        for name, module in reversed(self.called.items()):  # the innermost first
            is_block = name == _block_of(name) and name.rpartition(".")[0] in lists
            if name and (is_block or is_mixer[name]) and not any(is_related(name, other) for other in known):
                reasons[name] = f"the auditor sees no scan and no softmax over the sequence in {type(module).__name__}"
                known.append(name)
        towers = [name for name, part in self.model.named_modules() if is_a(part, "PreTrainedModel")]
        idle = [
            name for name in towers if not any(is_related(name, layer) for layer in known) and name not in self.called
        ]
        return {name: reasons[name] for name in self.called if name in reasons} | dict.fromkeys(idle, NOT_CALLED)

    def _enter(self, name: str, module: nn.Module, args: Any) -> None:
        self.running.append(name)
        self.called[name] = module

    def _leave(self, *unused: Any) -> None:
        self.running.pop()

    def _attention(self, weights: Tensor, scores: Tensor, values: Tensor) -> None:
        name = self.running[-1]
        if self.realizing.intersection(self.running):
            return
        is_cross = CROSS_ATTENTION.search(name)
        if reason := SECOND_SEQUENCE if is_cross else attention.obstacle(weights, self.batch):
            self.obstacles[name] = reason
            return
        self.kept_bytes += weights.nbytes
        if self.kept_bytes > self.memory:
            raise TooManyWeightsError(
                f"The attention weights up to {name} take {self.kept_bytes / 1e6:,.0f} MB, and the budget is "
                f"{self.memory / 1e6:,.0f} MB. Use fewer or shorter inputs, or raise memory."
            )
        realization = attention.realization(weights, scores, values, self.batch, self.mask)
        self.layers.append(Layer(name, lambda: realization))

    def _scan(self, function: str, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result, (adapter, axis) = run(*args, **kwargs), ADAPTERS[function]
        if self.running:
            output = (result[0] if isinstance(result, tuple) else result).movedim(axis, 1).clone()
            mask = self.mask if self.mask is not None and self.mask.shape == output.shape[:2] else None
            self.layers.append(Layer(self.running[-1], partial(adapter, mask, *args, **kwargs), output))
        return result


def _named(recorder: _Recorder, others: dict[str, str], run_model: Callable[[], object]) -> Capture:
    """Build the Capture, with names such as "layer 3" if the block numbers tell the layers apart, and else paths."""
    layers, unmeasured = recorder.layers, recorder.unmeasured()
    paths = list(dict.fromkeys([*(layer.name for layer in layers), *unmeasured]))
    short = {path: f"layer {match[2]}" if (match := BLOCK_NUMBER.match(path)) else path for path in paths}
    if len(set(short.values())) < len(short):
        short = {path: path for path in paths}
    renamed = numbered([layer._replace(name=short[layer.name]) for layer in layers])
    mixers = {
        short[path]: module
        for path, module in recorder.called.items()
        if path in short and unmeasured.get(path) != SECOND_SEQUENCE
    }
    return Capture(renamed, {short[path]: reason for path, reason in unmeasured.items()} | others, mixers, run_model)


def _block_of(path: str) -> str:
    """Return the path of the enclosing block, such as `encoder.layer.3` for `encoder.layer.3.attention`."""
    return match[1] if (match := BLOCK_NUMBER.match(path)) else ""
