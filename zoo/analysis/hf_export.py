"""Convert a trained run to a model and a tokenizer of transformers."""

from typing import Any

import torch
import torch.nn.functional as F

from zoo.data.codecs.base import TargetCodec
from zoo.data.codecs.text import Text
from zoo.hf.config import ZooConfig
from zoo.hf.fine_tuned import FineTunedConfig, FineTunedForSequenceClassification, FineTunedForTokenClassification
from zoo.hf.models import (
    ZooForCausalLM,
    ZooForMaskedLM,
    ZooForSequenceClassification,
    ZooForTokenClassification,
    ZooPreTrainedModel,
)
from zoo.hf.tokenizer import Kind, build_tokenizer, pretrained_tokenizer
from zoo.models.backbone import as_specs
from zoo.pretrained.backbone import build_transformer
from zoo.runs.run import Run
from zoo.runs.transfer import token_embeddings
from zoo.utils.errors import InputError

PROBLEM_TYPES: dict[str, Any] = {
    "classification": "single_label_classification",
    "multilabel": "multi_label_classification",
    "regression": "regression",
}
NEVER = -30.0  # the logit of a special token. No lower: a token that is added later starts from the mean of all


def convert(run: Run, inputs: Text) -> tuple[Any, Any]:
    """Return the model and its tokenizer."""
    task, head = run.task, run.model.head.state_dict()
    schema, is_lm = task.data_schema(), bool(task.causal)
    assert schema is not None
    kind: Kind = "classifier" if schema.targets or run.config.task.name == "match" else "lm" if is_lm else "mlm"
    has_lines = is_lm or (kind == "classifier" and len(schema.roles.input) > 1)
    if record := run.config.pretrained:
        if run.model.strands:
            raise InputError(
                "This run reads both strands, and its transformers class cannot. Add format=onnx, or use zoo.load."
            )
        own: dict[str, Any] = {"has_types": record.separator is not None, "limit": run.model.backbone.limit}
        return _of_transformer(run).eval(), pretrained_tokenizer(
            inputs, kind, record.special_tokens, has_lines=has_lines, **own
        )
    tokenizer = build_tokenizer(inputs, kind, has_lines=has_lines)
    tokens = F.pad(token_embeddings(run.model.encoder).detach(), (0, 0, 0, 1))  # a row for padding
    weights = {f"model.backbone.{name}": tensor for name, tensor in run.model.backbone.state_dict().items()}
    weights["model.embeddings.tokens.weight"] = tokens
    if ngrams := list(getattr(run.model.encoder, "ngrams", ())):
        weights["model.embeddings.hashed.weight"] = run.model.encoder.get_parameter("hashed.weight")

    block = run.config.model.for_backbone()
    options: dict[str, Any] = {
        "mixer": [
            spec | {"backend": "auto"} if "backend" in spec else spec
            for spec in as_specs(run.config.to_dict()["mixer"])
        ],
        "vocab_size": len(tokens),
        "hidden_size": block.pop("dim"),
        "num_hidden_layers": block.pop("depth") or len(run.model.backbone.blocks),
        "seq_len": run.config.mixers[0]["seq_len"],
        "causal": all(spec.get("causal") for spec in run.config.mixers),
        "context_length": task.seq_len,
        "ngrams": ngrams,
        "block": block,
        "pad_token_id": tokenizer.pad_token_id,
    }
    model: ZooPreTrainedModel
    if targets := schema.targets:
        options |= _labels(targets)
        options |= {f"target_{name}": list(getattr(targets, name, ())) for name in ("mean", "std")}
        if strands := run.model.strands:
            options |= {"complement": [*strands.complement.tolist(), -1, -1], "mirrored": strands.mirrored.tolist()}
        model = (ZooForTokenClassification if targets.is_by_position else ZooForSequenceClassification)(
            ZooConfig(**options)
        )
        weights["classifier.weight"], weights["classifier.bias"] = head["weight"], head["bias"]
    else:
        model = (ZooForCausalLM if is_lm else ZooForMaskedLM)(ZooConfig(**options))
        special = len(tokens) - len(head["weight"])
        weights["lm_head.weight"] = F.pad(head["weight"], (0, 0, 0, special))
        weights["lm_head.bias"] = F.pad(head.get("bias", torch.zeros(len(head["weight"]))), (0, special), value=NEVER)
    model.load_state_dict(weights)
    return model.eval(), tokenizer


def _labels(targets: TargetCodec) -> dict[str, Any]:
    names = dict(enumerate(targets.names))
    return {
        "id2label": names,
        "label2id": {name: n for n, name in names.items()},
        "problem_type": PROBLEM_TYPES[targets.name],
    }


def _of_transformer(run: Run) -> Any:
    """Return a model of the transformers class that the run began from, under the run's own head if it has targets."""
    record, schema, mixer, head = (
        run.config.pretrained,
        run.task.data_schema(),
        run.config.mixers[0],
        run.model.head.state_dict(),
    )
    assert record is not None
    assert schema is not None
    mixer = mixer.with_options(backend="auto") if "backend" in mixer else mixer
    model = build_transformer(record, mixer, with_head=bool(run.task.causal))
    if run.task.causal:
        model.get_output_embeddings().load_state_dict(head)
    if targets := schema.targets:
        kind = FineTunedForTokenClassification if targets.is_by_position else FineTunedForSequenceClassification
        model = kind(FineTunedConfig(backbone=model.config, **_labels(targets)))
        mean, std = (torch.tensor(getattr(targets, name, [default])) for name, default in (("mean", 0), ("std", 1)))
        model.classifier.load_state_dict({"weight": head["weight"] * std[:, None], "bias": head["bias"] * std + mean})
    model.base_model.load_state_dict(run.model.backbone.model.state_dict())
    return model
