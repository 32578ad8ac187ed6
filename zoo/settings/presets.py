"""The YAML presets, composed by Hydra."""

from functools import cache
from typing import Any, cast

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import create_config_search_path
from hydra.types import RunMode
from omegaconf import OmegaConf

from zoo.utils.errors import unknown


def compose(**choices: str | None) -> dict[str, Any]:
    """Merge the presets of the chosen mixer, task, model and trainer. A mixer or a task needs none."""
    overrides = []
    for group, choice in choices.items():
        if choice in preset_names(group):
            overrides.append(f"{group}={choice}")
        elif choice is not None and group in ("model", "trainer"):
            raise unknown(f"{group} preset", choice, preset_names(group))
    composed = loader().load_configuration("train", overrides, RunMode.RUN, from_shell=False)
    sections = cast(dict[str, Any], OmegaConf.to_container(composed))
    return {group: sections.get(group) or {} for group in choices}


def preset_names(group: str) -> list[str]:
    return loader().get_group_options(group)


@cache
def loader() -> ConfigLoaderImpl:
    # `hydra.initialize` is global, and fails inside a program that uses Hydra itself.
    return ConfigLoaderImpl(create_config_search_path("pkg://zoo.configs"))
