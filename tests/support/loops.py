"""Training loops as trainers write them, each with one optimizer and one feature."""

import copy
import functools
import importlib
import io

import torch

from .training import Training

RATE = 0.01


class RoundingAdafactor(torch.optim.Optimizer):
    """Updates in fp32, and rounds to bf16's precision at random, one parameter after another."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    self._update(parameter, group["lr"])

    def _update(self, parameter, rate):
        gradient, state = parameter.grad.float(), self.state[parameter]
        squares = gradient.square().add_(1e-30).reshape(len(gradient), -1)
        for name, means in (("rows", squares.mean(1, True)), ("columns", squares.mean(0, True))):
            state.setdefault(name, torch.zeros_like(means)).lerp_(means.to(state[name]), 0.2)
        scale = (state["rows"] / state["rows"].mean() * state["columns"]).rsqrt()
        exact = parameter.float() - rate * gradient * scale.view_as(gradient)
        bits = exact.view(torch.int32)
        bits.add_(torch.randint_like(bits, 1 << 16)).bitwise_and_(-1 << 16)
        parameter.copy_(exact)


def _from(module, name, **defaults):
    def make(groups, lr):
        return getattr(importlib.import_module(module), name)(groups, **{"lr": lr} | defaults)

    return make


_torch = functools.partial(_from, "torch.optim")
OPTIMIZERS = {
    "adamw": _torch("AdamW", foreach=False),
    "adamw_foreach": _torch("AdamW", foreach=True),
    "adamw_fused": _torch("AdamW", fused=True),
    "sgd_foreach": _torch("SGD", momentum=0.9, foreach=True),
    "rmsprop": _torch("RMSprop", centered=True, lr=1e-4),
    "adafactor": _torch("Adafactor"),
    "rounding_adafactor": RoundingAdafactor,
    "muon": _torch("Muon"),
    "schedule_free": _from("schedulefree", "AdamWScheduleFree"),
    "prodigy": _from("prodigyopt", "Prodigy", lr=1.0),
    "adamw_8bit": _from("bitsandbytes.optim", "AdamW8bit", min_8bit_size=256),
}
FEATURES = (
    "clipping",
    "accumulation",
    "zeroed_gradients",
    "scaler",
    "scheduler",
    "groups",
    "master_weights",
    "ema",
    "step_in_backward",
    "groups_in_backward",
)


class Loop:
    def __init__(self, model, loss_at, optimizer, feature):
        self.model, self.loss_at, self.feature = model, loss_at, feature
        self.parameters = [p for p in model.parameters() if p.requires_grad]
        if optimizer == "muon":
            self.parameters = [p for p in self.parameters if p.ndim == 2]
        self.stepped = self.parameters
        if feature == "master_weights":
            self.stepped = [p.detach().float().clone().requires_grad_() for p in self.parameters]
        self.ema = [p.detach().clone() for p in self.parameters if feature == "ema"]
        self.optimizers = [OPTIMIZERS[optimizer](groups, lr=RATE) for groups in self._groups()]
        for each in self.optimizers:
            getattr(each, "train", int)()
        self.scaler = torch.amp.GradScaler(self.stepped[0].device.type, enabled=feature == "scaler")
        self.schedulers = [
            torch.optim.lr_scheduler.StepLR(each, 1, 0.5)
            for each in self.optimizers
            if feature == "scheduler"
        ]
        for each in self.optimizers if feature.endswith("in_backward") else ():
            for parameter in each.param_groups[0]["params"]:
                parameter.register_post_accumulate_grad_hook(functools.partial(self._arrive, each))

    def _groups(self):
        stepped = self.stepped
        if self.feature == "step_in_backward":
            return [[parameter] for parameter in stepped]
        if self.feature == "groups_in_backward":
            size = len(stepped) // 3
            return [stepped[first : first + size] for first in range(0, len(stepped), size)]
        if self.feature == "groups":
            return [[{"params": stepped[::2]}, {"params": stepped[1::2], "weight_decay": 0.1}]]
        return [stepped]

    @staticmethod
    def _arrive(optimizer, _):
        group = optimizer.param_groups[0]["params"]
        if all(parameter.grad is not None for parameter in group):
            torch.nn.utils.clip_grad_norm_(group, 0.01)
            optimizer.step()
            optimizer.zero_grad()

    def step(self, number):
        feature, optimizer = self.feature, self.optimizers[0]
        for part in range(2 if feature == "accumulation" else 1):
            loss = self.loss_at(2 * number + part)
            overflows = feature == "scaler" and number == 2
            self.scaler.scale(loss * (float("inf") if overflows else 1)).backward()
        if feature.endswith("in_backward"):
            self.model.zero_grad()
            return
        if feature == "master_weights":
            for master, parameter in zip(self.stepped, self.parameters, strict=True):
                master.grad = None if parameter.grad is None else parameter.grad.float().clone()
        if feature in ("clipping", "accumulation", "scaler"):
            self.scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(self.stepped, 0.01)
        self.scaler.step(optimizer)
        self.scaler.update()
        for scheduler in self.schedulers:
            scheduler.step()
        with torch.no_grad():
            if feature == "master_weights":
                torch._foreach_copy_(self.parameters, self.stepped)
            if self.ema:
                torch._foreach_lerp_(self.ema, self.parameters, 0.1)
        optimizer.zero_grad(set_to_none=feature != "zeroed_gradients")
        self.model.zero_grad(set_to_none=feature != "zeroed_gradients")

    def _parts(self):
        return [self.model, self.scaler, *self.optimizers, *self.schedulers]

    def _copies(self):
        return [*self.ema, *(self.stepped if self.stepped is not self.parameters else ())]

    def save(self):
        file = io.BytesIO()
        torch.save(([part.state_dict() for part in self._parts()], self._copies()), file)
        return file.getvalue()

    def load(self, saved):
        states, copies = torch.load(io.BytesIO(saved), map_location="cpu", weights_only=False)
        for part, state in zip(self._parts(), states, strict=True):
            part.load_state_dict(state)
        with torch.no_grad():
            for tensor, value in zip(self._copies(), copies, strict=True):
                tensor.copy_(value)

    def record(self):
        """The weights, the copies of them and the optimizers' state, by name."""
        found = dict(self.model.state_dict())
        found |= {f"copy {number}": tensor for number, tensor in enumerate(self._copies())}
        for number, optimizer in enumerate(self.optimizers):
            for key, state in optimizer.state_dict()["state"].items():
                found |= {f"{number}.{key}.{n}": v for n, v in state.items() if torch.is_tensor(v)}
        return {name: copy.deepcopy(tensor.detach().cpu()) for name, tensor in found.items()}


def four_steps_and_a_resume(name, optimizer, feature, device, prepare=lambda model: None):
    """Returns the record, and what `prepare` returned for the resumed model."""
    saved = None
    torch.manual_seed(0)
    for steps in (range(4), range(4, 5)):
        training = Training(name, "full", device)
        prepared = prepare(training.model)
        loop = Loop(training.model, training.loss, optimizer, feature)
        if saved is not None:
            loop.load(saved)
        for number in steps:
            loop.step(number)
        saved = loop.save()
    return loop.record(), prepared
