"""Read the projections, inputs and outputs of a pretrained model's attention layers, or replace those layers."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from zoo.models.swapping import attention_layers, family_of
from zoo.runs.model import Model

StandIn = Callable[[Tensor, Tensor | None], Tensor]  # from a layer's input and the mask to its output
RIDGE = 0.05


class Projection(NamedTuple):
    weight: Tensor  # (outputs, inputs)
    bias: Tensor

    def __call__(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        return F.linear(x, self.weight, self.bias)


class Projections(NamedTuple):
    """Projections holds one attention layer's linear maps. Heads that share their keys and values each have a copy."""

    query: Projection
    key: Projection
    value: Projection
    output: Projection


class Teacher:
    def __init__(self, model: Model) -> None:
        self.model, self.layers = model.eval().requires_grad_(False), attention_layers(model.backbone)
        self.heads: int = model.backbone.model.config.num_attention_heads

    def projections(self, number: int) -> Projections:
        *inputs, output = map(_as_projection, self._linears(number))
        if len(inputs) == 1:
            inputs = list(map(Projection, inputs[0].weight.chunk(3), inputs[0].bias.chunk(3)))
        width = len(inputs[0].weight) // self.heads

        def for_each_head(tensor: Tensor) -> Tensor:
            by_head = tensor.unflatten(0, (-1, width))
            return by_head.repeat_interleave(self.heads // len(by_head), dim=0).flatten(0, 1)

        query, key, value = (Projection(*map(for_each_head, own)) for own in inputs)
        return Projections(query, key, value, output)

    def without_mixing(self, batches: Sequence[Tensor], numbers: list[int]) -> dict[int, StandIn]:
        """For each of these layers, fit the linear map of a token's own input that comes closest to its output."""
        seen = [self.activations(tokens, numbers) for tokens in batches]
        maps: dict[int, StandIn] = {}
        for number in numbers:
            x, y = (torch.cat([one[number][side].flatten(0, 1) for one in seen]).float() for side in (0, 1))
            centred = x - x.mean(0)
            gram = centred.T @ centred
            ridge = RIDGE * gram.diagonal().median() * torch.eye(len(gram), device=gram.device)
            weight = torch.linalg.solve(gram + ridge, centred.T @ y).T
            maps[number] = Projection(weight, y.mean(0) - weight @ x.mean(0)).__call__
        return maps

    @torch.no_grad()
    def activations(self, tokens: Tensor, numbers: list[int]) -> dict[int, tuple[Tensor, Tensor]]:
        """Return the input and the output of each of these layers."""
        seen: dict[int, tuple[Tensor, Tensor]] = {}
        with self._hooked(numbers, lambda number, x, y: seen.update({number: (x, y)})):
            self.model.features(tokens)
        return seen

    @contextmanager
    def standing_in(self, stand_ins: Mapping[int, StandIn]) -> Iterator[None]:
        """Replace each numbered attention layer with its stand-in, until the `with` block ends."""
        masks: list[Tensor | None] = []
        with (
            self.model.backbone.register_forward_pre_hook(lambda _, args: masks.append(args[1])),
            self._hooked(list(stand_ins), lambda number, x, y: stand_ins[number](x, masks[-1]).to(y.dtype)),
        ):
            yield

    @contextmanager
    def _hooked(self, numbers: list[int], after: Callable[[int, Tensor, Tensor], Tensor | None]) -> Iterator[None]:
        inputs: dict[int, Tensor] = {}

        def note_input(number: int, module: nn.Module, args: tuple[Tensor]) -> None:
            inputs[number] = args[0]

        def on_output(number: int, module: nn.Module, args: Any, y: Tensor) -> Tensor | None:
            return after(number, inputs.pop(number), y)

        with ExitStack() as hooks:
            for number in numbers:
                first, *_, last = self._linears(number)
                hooks.enter_context(first.register_forward_pre_hook(partial(note_input, number)))
                hooks.enter_context(last.register_forward_hook(partial(on_output, number)))
            yield

    def _linears(self, number: int) -> list[nn.Module]:
        family = family_of(self.layers[number])
        assert family is not None
        return [self.layers[number].get_submodule(path) for path in (*family.inputs, family.output)]


def _as_projection(linear: Any) -> Projection:
    weight = linear.weight if isinstance(linear, nn.Linear) else linear.weight.T  # GPT-2 stores the transpose
    return Projection(weight, weight.new_zeros(len(weight)) if linear.bias is None else linear.bias)
