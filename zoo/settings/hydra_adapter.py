"""Wrap all that we use of Hydra. Its public entry points are global, and fail in a program that uses Hydra too."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from hydra._internal.callbacks import Callbacks
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import create_config_search_path
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig


def compose(name: str | None, overrides: list[str]) -> DictConfig:
    """Compose a config in `configs` with overrides. Without a name, return Hydra's own config, for a sweep."""
    mode = RunMode.MULTIRUN if name is None else RunMode.RUN
    return _loader().load_configuration(name, overrides, mode, from_shell=False)


def choices_in(group: str) -> list[str]:
    Plugins.instance()  # it finds the installed launchers
    return _loader().get_group_options(group)


def parse_value(text: str) -> Override:
    return OverridesParser.create().parse_overrides([f"key={text}"])[0]


def quoted(text: str) -> str:
    return QuotedString(text=text, quote=Quote.single).with_quotes()


def launch(config: DictConfig, work: Callable[[DictConfig], Any], count: int) -> Sequence[JobReturn]:
    """Call `work` `count` times through the config's launcher, each time with the call's number in `job`."""
    context = HydraContext(config_loader=_loader(), callbacks=Callbacks(config))
    launcher = Plugins.instance().instantiate_launcher(context, work, config)
    return launcher.launch([[f"+job={number}"] for number in range(count)], initial_job_idx=0)


@cache
def _loader() -> ConfigLoaderImpl:
    return ConfigLoaderImpl(create_config_search_path("pkg://zoo.configs"))
