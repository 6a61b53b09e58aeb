"""What recoup changes in the process is listed, touches no other code, and is never half made."""

import itertools
import signal
import sys
from pathlib import Path

import pytest
import torch

import recoup
from recoup._pytorch import patches
from support.gpu import forget_models
from support.small_transformer import Transformer, tokens, train

METHODS = {name: getattr(torch.Tensor, name) for name in ("numpy", "data_ptr", "__dlpack__")}


class Handled(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function in set(METHODS.values()):
            return function
        return super().__torch_function__(function, types, args, kwargs)


def handlers():
    tensor = torch.ones(2).as_subclass(Handled)
    return [getattr(tensor, name)() for name in METHODS]


def test_other_code_gets_pytorchs_own_methods_and_a_subclass_its_handlers():
    model, found = Transformer(), []
    model.blocks[0].up.register_forward_hook(lambda *_: found.append(handlers()))
    handle = recoup.apply(model, budget="min")
    loss = model(tokens(8)).sum()
    assert found[0] == list(METHODS.values())
    for handler, (name, method) in zip(handlers(), METHODS.items(), strict=True):
        assert handler is method is getattr(torch.Tensor, name)
    loss.backward()
    handle.remove()


def test_manual_lists_each_change():
    page = (Path(__file__).parents[2] / "docs" / "pytorch.md").read_text(encoding="utf-8")
    rows = {tuple(line.strip("| ").split(" | ")) for line in page.replace("`", "").splitlines()}
    for name, (reason, lasting) in patches.TABLE.items():
        assert (name, reason, lasting.replace("`", "")) in rows


def press_ctrl_c_at_line(count, action):
    """Of recoup's own code. Returns whether `action` got that far."""
    lines, package = itertools.count(), str(Path(recoup.__file__).parent)

    def trace(frame, event, _):
        if event == "line" and next(lines) == count:
            signal.raise_signal(signal.SIGINT)
        return trace if frame.f_code.co_filename.startswith(package) else None

    sys.settrace(trace)
    try:
        action()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
    return False


def changes_to(model):
    return [set(vars(module)) for module in model.modules()]


@pytest.mark.parametrize("is_removing", [False, True])
def test_ctrl_c_leaves_a_model_managed_whole_or_not_at_all(is_removing):
    forget_models()
    model = Transformer(layers=2)
    unmanaged = changes_to(model)
    recoup.apply(model)
    managed = changes_to(model)
    for tries, count in enumerate(itertools.count(0, 7 if is_removing else 101)):
        handle = recoup.apply(model)
        if not is_removing:
            handle.remove()
        if not press_ctrl_c_at_line(
            count, handle.remove if is_removing else lambda: recoup.apply(model)
        ):
            assert tries > 10
            break
        assert changes_to(model) == (managed if recoup.handle_of(model) else unmanaged)
        train(model, tokens(4))
