"""Importing this registers a vision model with timm for each of the six mixers, such as `zoo_orchid_tiny`.

Each is DeiT-tiny's frame: patches with learned positions, 12 blocks of width 192, and the mean over positions.
"""

import math
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch
import torch.nn.functional as F
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from timm.layers import PatchEmbed, resample_patch_embed, to_2tuple
from timm.models import build_model_with_cfg, generate_default_cfgs, register_model
from timm.models._features import feature_take_indices
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from zoo.mixers import Mixer, create_mixer
from zoo.models import Block
from zoo.ops.precision import upcast
from zoo.utils.errors import InputError, unknown

__all__: list[str] = []

MIXERS = ("orchid", "hyena", "m2", "gla", "mamba", "attention")
POOLS = ("avg", "max", "")
LARGEST_SMALL_IMAGE = 64  # up to this side, a patch has 4 pixels and not 16

default_cfgs = generate_default_cfgs(
    {
        f"zoo_{mixer}_tiny.untrained": {
            **{"input_size": (3, 224, 224), "fixed_input_size": True, "pool_size": None, "num_classes": 1000},
            **{"mean": IMAGENET_DEFAULT_MEAN, "std": IMAGENET_DEFAULT_STD, "crop_pct": 0.9, "interpolation": "bicubic"},
            **{"first_conv": "patch_embed.proj", "classifier": "head"},
        }
        for mixer in MIXERS
    }
)


class VisionModel(nn.Module):
    """Classify images in DeiT's frame, with every mixer reading both ways.

    Args:
        mixer: A registered name.
        mixer_options: That mixer's options.
        img_size: The images' side, or height and width. Positions are learned for that size.
        dynamic_img_size: Take other sizes too, and interpolate the positions.
        patch_size: A patch's side in pixels. None is 4 for images with a side of up to 64, and else 16.
        in_chans: The images' channels.
        num_classes: The number of classes. 0 leaves the classifier out.
        global_pool: `avg`, `max`, or "" for none.
        embed_dim: The width.
        depth: The number of blocks.
        mlp_ratio: The MLP's hidden width, as a multiple of `embed_dim`.
        drop_rate: Dropout before the head.
        drop_path_rate: Stochastic depth, which rises over the blocks to this.
        device: The device of the weights. None is torch's default.
        dtype: The dtype of the weights. None is torch's default.
    """

    def __init__(
        self,
        *,
        mixer: str,
        mixer_options: Mapping[str, Any] | None = None,
        img_size: int | tuple[int, int] = 224,
        dynamic_img_size: bool = False,
        patch_size: int | tuple[int, int] | None = None,
        in_chans: int = 3,
        num_classes: int = 1000,
        global_pool: str = "avg",
        embed_dim: int = 192,
        depth: int = 12,
        mlp_ratio: float = 4.0,
        drop_rate: float = 0.0,
        drop_path_rate: float = 0.0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        patch_size = patch_size or (4 if min(to_2tuple(img_size)) <= LARGEST_SMALL_IMAGE else 16)
        self.num_features = self.head_hidden_size = self.embed_dim = embed_dim
        self.in_chans, self.grad_checkpointing = in_chans, False
        self.mixer_name, self.mixer_options = mixer, dict(mixer_options or {})
        self.patch_embed = PatchEmbed(
            img_size, to_2tuple(patch_size), in_chans, embed_dim, strict_img_size=not dynamic_img_size
        )
        length = self.patch_embed.num_patches
        self.pos_embed = nn.Parameter(torch.empty(1, length, embed_dim))
        self.reset_parameters()
        self.blocks = nn.Sequential()
        for n in range(depth):
            drop_path = drop_path_rate * n / max(depth - 1, 1)
            self.blocks.append(Block(self._new_mixer(), mlp_ratio=mlp_ratio, drop_path=drop_path))
        self.feature_info = [
            {"module": f"blocks.{n}", "num_chs": embed_dim, "reduction": max(to_2tuple(patch_size))}
            for n in range(depth)
        ]
        self.norm: nn.Module = nn.LayerNorm(embed_dim)
        self.head_drop = nn.Dropout(drop_rate)
        self.head: nn.Module
        self.reset_classifier(num_classes, global_pool)
        self.to(device=device, dtype=dtype)

    def reset_parameters(self) -> None:
        nn.init.normal_(self.pos_embed, std=0.02)

    def set_input_size(self, img_size: int | tuple[int, int]) -> None:
        """Turn this into the model that is built for images of another size, as before fine-tuning at it.

        The positions are resampled, and implicit filters are drawn out over the new number of patches.
        """
        grid = self.patch_embed.dynamic_feat_size(to_2tuple(img_size))
        self.pos_embed = nn.Parameter(self._positions(grid).detach(), self.pos_embed.requires_grad)
        self.patch_embed.set_input_size(img_size)
        for block in self.blocks:
            old, new = block.get_submodule("mixer"), self._new_mixer()
            for name, parameter in new.named_parameters():
                parameter.requires_grad_(old.get_parameter(name).requires_grad)
            new.load_state_dict(old.state_dict(keep_vars=True), assign=True)  # an optimizer keeps its parameters
            block.mixer = new.train(old.training)
        with suppress(ImportError):  # an older timm keeps no record of the size
            from timm.models._input import update_model_input_size

            update_model_input_size(self, img_size)

    def no_weight_decay(self) -> set[str]:
        names = {"pos_embed"}
        for prefix, module in self.blocks.named_modules(prefix="blocks"):
            names |= {f"{prefix}.{name}" for name in getattr(module, "no_weight_decay", set)()}
        return names

    def group_matcher(self, coarse: bool = False) -> dict[str, Any]:
        return {"stem": r"^pos_embed|patch_embed", "blocks": [(r"^blocks\.(\d+)", None), (r"^norm", (99999,))]}

    def set_grad_checkpointing(self, enable: bool = True) -> None:
        self.grad_checkpointing = enable

    def get_classifier(self) -> nn.Module:
        return self.head

    def reset_classifier(self, num_classes: int, global_pool: str | None = None) -> None:
        if global_pool is not None:
            if global_pool not in POOLS:
                raise unknown("global_pool", global_pool, POOLS)
            self.global_pool = global_pool
        self.num_classes = num_classes
        like: dict[str, Any] = {"device": self.pos_embed.device, "dtype": self.pos_embed.dtype}
        self.head = nn.Linear(self.embed_dim, num_classes, **like) if num_classes else nn.Identity()

    def forward_features(self, x: Tensor) -> Tensor:
        """Encode images as a feature for each patch: (B, C, H, W) -> (B, patches, D)."""
        x, _ = self._embed(x)
        for block in self.blocks:
            x = self._through(block, x)
        return self.norm(x)

    def forward_head(self, x: Tensor, pre_logits: bool = False) -> Tensor:
        if self.global_pool:
            x = x.mean(1) if self.global_pool == "avg" else x.amax(1)
        x = self.head_drop(x)
        return x if pre_logits else self.head(x)

    def forward(self, x: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(x))

    def forward_intermediates(
        self,
        x: Tensor,
        indices: int | list[int] | None = None,
        norm: bool = False,
        stop_early: bool = False,
        output_fmt: str = "NCHW",
        intermediates_only: bool = False,
    ) -> list[Tensor] | tuple[Tensor, list[Tensor]]:
        if output_fmt not in ("NCHW", "NLC"):
            raise unknown("output_fmt", output_fmt, ("NCHW", "NLC"))
        wanted, last = feature_take_indices(len(self.blocks), indices)
        (x, grid), features = self._embed(x), []
        for n, block in enumerate(list(self.blocks)[: last + 1 if stop_early else None]):
            x = self._through(block, x)
            if n in wanted:
                features.append(self.norm(x) if norm else x)
        if output_fmt == "NCHW":
            features = [tokens.mT.unflatten(2, grid).contiguous() for tokens in features]
        return features if intermediates_only else (self.norm(x), features)

    def prune_intermediate_layers(
        self, indices: int | list[int] = 1, prune_norm: bool = False, prune_head: bool = True
    ) -> list[int]:
        wanted, last = feature_take_indices(len(self.blocks), indices)
        self.blocks = nn.Sequential(*list(self.blocks)[: last + 1])
        if prune_norm:
            self.norm = nn.Identity()
        if prune_head:
            self.reset_classifier(0, "")
        return wanted

    def _embed(self, images: Tensor) -> tuple[Tensor, tuple[int, int]]:
        """Return the patch tokens with their positions added, and the height and width of their grid."""
        grid = self.patch_embed.dynamic_feat_size((images.shape[2], images.shape[3]))
        return self.patch_embed(images) + self._positions(grid), grid

    def _positions(self, grid: tuple[int, int]) -> Tensor:
        return _resampled(self.pos_embed, self.patch_embed.grid_size, grid)

    def _new_mixer(self) -> Mixer:
        options = {"dim": self.embed_dim, "seq_len": self.patch_embed.num_patches, "causal": False}
        return create_mixer(self.mixer_name, **options | self.mixer_options)

    def _through(self, block: nn.Module, x: Tensor) -> Tensor:
        return checkpoint(block, x, use_reentrant=False) if self.grad_checkpointing else block(x)


def _resampled(positions: Tensor, own: tuple[int, int], grid: tuple[int, int]) -> Tensor:
    """Interpolate positions, (1, patches, D), from their own grid to another."""
    if grid == own:
        return positions
    image = upcast(positions).mT.unflatten(2, own)  # timm's resampling skips a square of the same area
    return F.interpolate(image, grid, mode="bicubic", antialias=True).flatten(2).mT.to(positions.dtype).contiguous()


def _fit_stored_weights(weights: dict[str, Tensor], model: VisionModel) -> dict[str, Tensor]:
    """Resample stored positions and patches to the model's sizes."""
    weights, patches = dict(weights), model.patch_embed
    if (count := weights["pos_embed"].shape[1]) != patches.num_patches:
        side = math.isqrt(count)
        if side * side != count:
            raise InputError(
                "The checkpoint was made for images that are not square, so its positions cannot be resampled. "
                "Load it with its own img_size, and then call set_input_size."
            )
        weights["pos_embed"] = _resampled(weights["pos_embed"], (side, side), patches.grid_size)
    if (kernel := weights["patch_embed.proj.weight"]).shape[2:] != patches.patch_size:
        weights["patch_embed.proj.weight"] = resample_patch_embed(kernel, list(patches.patch_size))
    return weights


def _entry_point(mixer: str) -> Callable[..., nn.Module]:
    def create(pretrained: bool = False, **options: Any) -> nn.Module:
        features = {"out_indices": options.pop("out_indices", min(options.get("depth", 3), 3)), "feature_cls": "getter"}
        return build_model_with_cfg(
            VisionModel,
            name,
            pretrained,
            feature_cfg=features,
            pretrained_filter_fn=_fit_stored_weights,
            mixer=mixer,
            **options,
        )

    create.__name__ = name = f"zoo_{mixer}_tiny"
    return create


for _mixer in MIXERS:  # timm lists each name in `__all__`, so each must be here
    setattr(sys.modules[__name__], f"zoo_{_mixer}_tiny", register_model(_entry_point(_mixer)))
