"""A diffusers model on the meta device, from a preset or a `config.json`."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib
import inspect
import itertools
import math
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from .. import _json
from .._pytorch import trees
from ..errors import ArgumentError, RecoupError
from ..settings import format_bytes
from .clips import Clip
from .configs import find_config, settings_for
from .families import ADAPTERS, FIRST_RELEASES, find_family, guess_family
from .inputs import Batch, make_inputs
from .quantized import format_like
from .sketch import sketch
from .trace import squared_error, trace
from .traced import Trace, Training
from .weights import total_bytes

#: In one of the latent's directions, unless the model's rotary tables end sooner.
_MOST_PATCHES = 1024
_MOST_MODULES = 30_000
_MOST_WEIGHT_BYTES = 2**44
LORA_TARGETS = ("to_q", "to_k", "to_v", "to_out.0")
ALL_LINEAR = "all-linear"
_UNQUANTIZED = (
    "Its quantization_config is not counted: that takes frozen weights of 4 or 8 bits, and --lora."
)
_ANY_OTHER = "For any other model, call recoup.estimate(model, inputs)."


class VideoModel:
    def __init__(self, source: str, dtype: torch.dtype, vae_stride: Clip | None = None) -> None:
        self.name = source
        self._dtype = dtype
        diffusers = _require("diffusers")
        preset = find_config(source)
        self.notes = [preset.note] if preset.note else []
        self.is_expert = preset.is_expert
        model_class = _find_class(diffusers, preset.class_name)
        with self._blaming("build"), torch.device("meta"), _limiting_modules():
            settings = settings_for(model_class, preset.config)
            self.module = model_class.from_config(settings).train()
            if (weight_bytes := total_bytes(self.module.parameters())) > _MOST_WEIGHT_BYTES:
                raise ArgumentError(f"its sizes make {format_bytes(weight_bytes)} of weights")
            config = self.module.config
            family = find_family(preset.class_name, config)
            if family is None:
                arguments = list(inspect.signature(self.module.forward).parameters)
                family = guess_family(preset.class_name, arguments)
                stride = "x".join(map(str, family.vae_stride))
                guess = f"Its VAE is taken to have a stride of {stride}. If not, give --vae-stride."
                self.notes += [] if vae_stride else [guess]
            self.family = dataclasses.replace(family, vae_stride=vae_stride or family.vae_stride)
            self.geometry = self.family.geometry(config)
            self._most_patches = min(config.get("rope_max_seq_len", _MOST_PATCHES), _MOST_PATCHES)
        self.notes += [self.family.note] if self.family.note else []
        unused = {k: v for k, v in preset.config.items() if k not in settings and v is not None}
        self._quantization = unused.pop("quantization_config", None)
        self._quantize: str | None = None
        if unused:
            self.notes.append(
                f"diffusers' {preset.class_name} takes no {_json.printable(', '.join(unused))}. "
                "Whatever that adds to the model is not counted."
            )
        if self._quantization is not None:
            self.notes.append(_UNQUANTIZED)
        self.text_tokens = self.family.text_tokens
        self.standard_clip = preset.clip or self.family.clip
        # As `from_pretrained` loads it, which leaves a few small layers in fp32.
        kept = set(getattr(model_class, "_keep_in_fp32_modules", None) or ())
        for name, parameter in self.module.named_parameters():
            if kept.isdisjoint(name.split(".")) and parameter.is_floating_point():
                parameter.data = parameter.data.to(dtype)

    def add_lora(self, rank: int, targets: list[str] | None = None, adapter: str = "lora") -> None:
        """As peft makes it. Its weights are in fp32, as trainers keep them."""
        peft = _require("peft")
        names = self._lora_layers(targets)
        self.module.requires_grad_(False)
        with self._blaming(f"add {ADAPTERS[adapter]} to"), torch.device("meta"):
            if adapter == "lokr":
                settings = peft.LoKrConfig(r=rank, alpha=rank, target_modules=names)
            else:
                settings = peft.LoraConfig(
                    r=rank, lora_alpha=rank, target_modules=names, use_dora=adapter == "dora"
                )
            peft.inject_adapter_in_model(settings, self.module)
        self._quantize = format_like(self._quantization)
        if self._quantize is not None:
            self.notes[self.notes.index(_UNQUANTIZED)] = (
                f"Its quantization_config makes --quantize {self._quantize} the default. That "
                "covers every linear layer of the blocks, even those that the configuration skips."
            )
        self.train_in_fp32()

    def _lora_layers(self, targets: list[str] | None) -> list[str]:
        """peft passes over a target that matches nothing, as long as another matches."""
        layers = dict(self.module.named_modules())
        linear = [name for name, layer in layers.items() if isinstance(layer, nn.Linear)]

        def matches(target: str) -> list[str]:
            if target.lower().replace("_", "-") == ALL_LINEAR:
                return linear
            return [name for name in layers if f".{name}".endswith(f".{target}")]

        missing = [target for target in targets or LORA_TARGETS if not matches(target)]
        if missing and (targets or len(missing) == len(LORA_TARGETS)):
            ends = dict.fromkeys(map(_last_name, linear))
            raise ArgumentError(
                f"the LoRA target {_json.printable(missing[0])!r} matches no layer of {self.name}. "
                f"Give --lora-targets {ALL_LINEAR}, or some of: {', '.join(ends)}."
            )
        found = (matches(target) for target in targets or LORA_TARGETS)
        return list(dict.fromkeys(itertools.chain(*found)))

    def train_in_fp32(self) -> None:
        for parameter in self.module.parameters():
            if parameter.requires_grad:
                parameter.data = parameter.data.float()

    @property
    def most_length(self) -> int:
        """The length of the longest clip, as `Geometry` numbers lengths."""
        cells = self._most_patches * self.geometry.patch.frames
        return self.geometry.length_of(Clip(cells, 1, 1)) if self.family.is_video else 1

    def latent_of(self, clip: Clip) -> Clip:
        geometry = self.geometry
        latent = geometry.latent_of(clip)
        grid = geometry.grid_of(latent)
        is_too_long = geometry.length_of(latent) > self.most_length
        if min(grid) < 1 or max(grid) > self._most_patches or is_too_long:
            least = geometry.with_length(geometry.patch, 1)
            most = Clip(*(self._most_patches * step for step in geometry.patch))
            most = geometry.with_length(most, self.most_length)
            raise ArgumentError(
                f"{self.name} cannot take {clip}: give from {geometry.clip_of(least)} to "
                f"{geometry.clip_of(most)}."
            )
        return latent

    def clip_of(self, latent: Clip) -> Clip:
        return self.geometry.clip_of(latent)

    def tokens_of(self, latent: Clip) -> int:
        return math.prod(self.geometry.grid_of(latent))

    def inputs(self, latent: Clip, batch_size: int) -> dict[str, Any]:
        """Keyword arguments for `module`, on the meta device but for those that it reads."""
        sizes = (batch_size, latent, self.geometry.grid_of(latent), self.clip_of(latent).frames)
        batch = Batch(self.module.config, self.family, *sizes, self.text_tokens, self._dtype)
        return make_inputs(self.module.forward, batch)

    def trace(
        self, latent: Clip, batch_size: int, training: Training, *, sketching: bool = False
    ) -> Trace:
        training = dataclasses.replace(
            training, loss=_loss, quantize=training.quantize or self._quantize
        )
        with self._blaming("run", "If its inputs are the cause, give them to recoup.estimate."):
            run = sketch if sketching else trace
            traced = run(self.module, self.inputs(latent, batch_size), training)
        return dataclasses.replace(traced, tokens=self.tokens_of(latent))

    @contextlib.contextmanager
    def _blaming(self, action: str, advice: str = "") -> Iterator[None]:
        """diffusers checks little, so a wrong setting shows as any error at all."""
        try:
            with warnings.catch_warnings():
                # PyTorch warns of kernels on the meta device that no GPU would run.
                warnings.filterwarnings("ignore", module=r"torch\.")
                yield
        except Exception as error:
            cause = (
                error
                if isinstance(error, (RecoupError, ValueError))
                else f"{type(error).__name__}: {error}"
            )
            message = _json.printable(" ".join(str(cause).split())).rstrip(".")
            raise ArgumentError(f"cannot {action} {self.name}: {message}. {advice}") from error


def _loss(output: object) -> Any:
    """The squared error of every prediction, such as the video and its audio."""
    errors = [squared_error(t) for t in trees.tensors_in(output, []) if t.requires_grad]
    return sum(errors[1:], errors[0]) if errors else None


def _find_class(diffusers: Any, name: str) -> Any:
    found = getattr(diffusers, name, None)
    if isinstance(found, type) and issubclass(found, diffusers.ModelMixin):
        return found
    if name in FIRST_RELEASES:
        raise RecoupError(
            f"{name} needs diffusers {FIRST_RELEASES[name]} or newer, and this is "
            f"{diffusers.__version__}. Run: pip install --upgrade diffusers"
        )
    raise ArgumentError(
        f"diffusers {diffusers.__version__} has no model class {name[:80]}; a newer release may. "
        f"{_ANY_OTHER}"
    )


@contextlib.contextmanager
def _limiting_modules() -> Iterator[None]:
    """Weights take no memory here but modules do, and each class names its counts differently."""
    made = itertools.count()

    def count(*_: object) -> None:
        if next(made) > _MOST_MODULES:
            raise ArgumentError(f"its sizes make more than {_MOST_MODULES:,} modules")

    with nn.modules.module.register_module_module_registration_hook(count):
        yield


def _last_name(path: str) -> str:
    """Such as "to_q", or "to_out.0" for a member of a list."""
    parts = path.split(".")
    return ".".join(parts[-2:]) if parts[-1].isdigit() else parts[-1]


def _require(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise RecoupError(
            f"estimating a diffusers model needs the extra 'estimate' ({error}). Install it, or "
            "run: pip install diffusers peft"
        ) from error
