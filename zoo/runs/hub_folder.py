"""Present a pretrained model, named hf:NAME, as a run's folder, so that whatever opens a run can open it too."""

from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from zoo.data.codecs.text import ModelText
from zoo.data.schema.schema import Roles, Schema
from zoo.data.splitting.history import History
from zoo.pretrained.checkpoint import Published
from zoo.pretrained.hub import absolute, is_hub_name, read_config
from zoo.pretrained.hyenadna import read_hyenadna
from zoo.pretrained.mamba import has_authors_layout, read_mamba
from zoo.pretrained.record import Pretrained
from zoo.runs.folder import RunFolder
from zoo.settings.plugins import PathLike
from zoo.settings.schema import FORMAT, RunConfig
from zoo.utils.io import user_path

LONGEST_WINDOW = 1024  # the most tokens of context that `zoo generate` reads
READERS = {"hyenadna": read_hyenadna, "mamba": read_mamba, "mamba2": read_mamba}  # by `model_type`


class Contents(NamedTuple):
    """Contents holds what the folder of a pretrained model would hold if the model were a run."""

    mixer: dict[str, Any]
    model: dict[str, Any]
    task: dict[str, Any]
    weights: dict[str, Tensor]  # by the names in `Model`
    tokenizer: str  # the content of a `tokenizer.json`
    seq_len: int
    pretrained: Pretrained | None = None  # None for a model on our own layers
    letters: str | None = None  # "dna" for a model that reads nothing else


class HubFolder(RunFolder):
    def __init__(self, name: str) -> None:
        super().__init__(Path(name))
        self.name = name

    @property
    def reference(self) -> str:
        return absolute(self.name)

    def is_finished(self) -> bool:
        return False  # it has no result

    def read_config(self) -> dict[str, Any]:
        own = self._contents
        sections = {"mixer": own.mixer, "task": own.task, "model": own.model, "trainer": {}}
        return RunConfig.from_dict(
            sections | {"seed": 0, "pretrained": own.pretrained and own.pretrained._asdict()}
        ).to_dict()

    def read_weights(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        own = self._contents
        inputs = ModelText(tokenizer=own.tokenizer, letters=own.letters)
        about = {"format": FORMAT, "labels": inputs.coder.names, "objective": None, "seq_len": own.seq_len}
        return own.weights, about | {"schema": Schema(Roles(input=("text",)), inputs).to_dict()}

    def read_history(self) -> History:
        return History()  # what it was pretrained on is not known

    @cached_property
    def _contents(self) -> Contents:
        config = read_config(self.name)
        reader = read_mamba if has_authors_layout(config) else READERS.get(config.get("model_type", ""))
        return _of_transformer(self.name) if reader is None else _on_our_layers(reader(self.name, config))


def open_folder(path: PathLike) -> RunFolder:
    return HubFolder(str(path)) if is_hub_name(path) else RunFolder(user_path(path))


def _on_our_layers(published: Published) -> Contents:
    return Contents(
        mixer=published.mixer | {"seq_len": published.seq_len, "causal": True},
        model=published.model,
        task={"name": "lm", "as_text": True, "head": published.head},
        weights=published.weights,
        tokenizer=published.tokenizer,
        seq_len=published.seq_len,
        letters=published.letters,
    )


def _of_transformer(name: str) -> Contents:
    import zoo.hf  # noqa: F401 (it checks the extra)
    from zoo.hf.positions import position_limit
    from zoo.pretrained.transformer import read_transformer

    record, model, head, tokenizer = read_transformer(name)
    weights = {f"backbone.model.{key}": weight for key, weight in model.state_dict().items()}
    weights |= {f"head.{key}": weight for key, weight in (head.state_dict() if head else {}).items()}
    seq_len = min(position_limit(model) or LONGEST_WINDOW, LONGEST_WINDOW)
    return Contents(
        mixer={"name": "attention", "seq_len": seq_len, "causal": record.causal},
        model={"dim": model.config.hidden_size, "depth": model.config.num_hidden_layers},
        task={"name": "lm", "as_text": True} if record.causal else {"name": "match", "teacher": name},
        weights=weights,
        tokenizer=tokenizer,
        seq_len=seq_len,
        pretrained=record,
    )
