"""Start a model from the weights of another run."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from zoo.data.codecs.text import Text
from zoo.runs.model import Model
from zoo.tasks import Task
from zoo.utils.errors import InputError


class Transfer(NamedTuple):
    """A Transfer names the parts of a model that were loaded from another run, are new, or were not used."""

    loaded: list[str]
    new: list[str]
    unused: list[str]  # of the other run

    def __str__(self) -> str:
        groups = {"Loaded": self.loaded, "New": self.new, "Not used": self.unused}
        return " ".join(f"{title}: {', '.join(parts)}." for title, parts in groups.items() if parts)


@torch.no_grad()
def transfer(source: Model, model: Model) -> Transfer:
    """Copy the backbone, the encoder if it reads the same kind of input, and the head if it predicts the same."""
    if misfit := _misfit(source.backbone, model.backbone):
        fix = "Leave out the mixer and model options that change its shape."
        raise InputError(f"The backbone of the run that init names does not fit: {misfit}. {fix}")
    model.backbone.load_state_dict(source.backbone.state_dict())
    parts = Transfer(["backbone"], [], [])
    if model.pretrained:
        parts.loaded.append("token embeddings")
    elif text_inputs(source.task) and text_inputs(model.task):
        _transfer_embeddings(source.encoder, model.encoder, parts)
    else:
        _transfer_whole("encoder", source.encoder, model.encoder, parts, is_same=True)
    _transfer_whole("head", source.head, model.head, parts, is_same=_outputs(source.task) == _outputs(model.task))
    return parts


def text_inputs(task: Task) -> Text | None:
    """Return the codec by which a task turns text into tokens, or None if the task reads no text."""
    schema = task.data_schema()
    return schema.inputs if schema is not None and isinstance(schema.inputs, Text) else None


def token_embeddings(encoder: nn.Module) -> Tensor:
    """Return a text encoder's embeddings: a row for each token, then one for the mask token, which `lm` lacks."""
    return next(module for module in encoder.modules() if isinstance(module, nn.Embedding)).weight


def _transfer_embeddings(source: nn.Module, encoder: nn.Module, parts: Transfer) -> None:
    theirs, own = token_embeddings(source), token_embeddings(encoder)
    own[: len(theirs)] = theirs[: len(own)]
    parts.loaded.append("token embeddings")
    their_ngrams, own_ngrams = (tuple(getattr(module, "ngrams", ())) for module in (source, encoder))
    if own_ngrams and own_ngrams == their_ngrams:
        encoder.get_submodule("hashed").load_state_dict(source.get_submodule("hashed").state_dict())
        parts.loaded.append("n-gram embeddings")
        return
    if own_ngrams:
        parts.new.append("n-gram embeddings")
    if their_ngrams:
        parts.unused.append("its n-gram embeddings")


def _transfer_whole(name: str, source: nn.Module, module: nn.Module, parts: Transfer, *, is_same: bool) -> None:
    if is_same and type(source).__qualname__ == type(module).__qualname__ and not _misfit(source, module):
        module.load_state_dict(source.state_dict())
        parts.loaded.append(name)
    else:
        parts.new.append(name)


def _misfit(source: nn.Module, module: nn.Module) -> str | None:
    theirs, own = ({name: tuple(t.shape) for name, t in part.state_dict().items()} for part in (source, module))
    for name in theirs | own:
        if theirs.get(name) != own.get(name):
            return f"{name} is {theirs.get(name, 'absent')} there and {own.get(name, 'absent')} here"
    return None


def _outputs(task: Task) -> tuple[object, ...]:
    """Return what the outputs of a task's head mean. A regression's depend on the scale of its targets."""
    schema = task.data_schema()
    targets = schema and schema.targets
    return (
        type(task).__qualname__,
        task.labels,
        targets and targets.name,
        getattr(targets, "mean", None),
        getattr(targets, "std", None),
    )
