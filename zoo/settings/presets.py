"""Compose the YAML presets with Hydra."""

from typing import Any, cast

from omegaconf import OmegaConf

from zoo.settings import hydra_adapter
from zoo.utils.errors import unknown


def compose(**choices: str | None) -> dict[str, Any]:
    """Merge the presets of the chosen mixer, task, model and trainer. A mixer or a task need not have a preset."""
    overrides = []
    for group, choice in choices.items():
        if choice in preset_names(group):
            overrides.append(f"{group}={choice}")
        elif choice is not None and group in ("model", "trainer"):
            raise unknown(f"{group} preset", choice, preset_names(group))
    composed = hydra_adapter.compose("train", overrides)
    sections = cast(dict[str, Any], OmegaConf.to_container(composed))
    return {group: sections.get(group) or {} for group in choices}


def preset_names(group: str) -> list[str]:
    return hydra_adapter.choices_in(group)
