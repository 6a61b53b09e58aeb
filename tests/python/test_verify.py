"""The audit, `verify=`, and operators that the user declares repeatable."""

import inspect
import re

import pytest
import torch
from torch import Tensor

import recoup
from recoup._pytorch import operators
from support.hazards import DEPTH, Net, loss_of, sample
from support.training import differences, train

pytestmark = pytest.mark.usefixtures("on_device")


class Kernel:
    """A custom operator whose behaviour a test can change."""

    def __init__(self, name):
        self.launches = 0
        self.finish = lambda out: out
        self.operator = torch.library.custom_op(name, self._run, mutates_args=())
        self.operator.register_autograd(lambda ctx, grad: 2 * grad)

    def _run(self, x: Tensor) -> Tensor:
        self.launches += 1
        return self.finish(2 * x)

    def body(self, block, x):
        return x + block.mlp(self.operator(x))


CALL_SITE = f"{__file__}:{inspect.getsourcelines(Kernel.body)[1] + 1}"


@pytest.fixture
def kernel(request):
    return Kernel("verify::" + re.sub(r"\W", "_", request.node.name))


@pytest.fixture
def declared(kernel):
    recoup.declare_repeatable(kernel.operator)
    return kernel


def build(body, **settings):
    torch.manual_seed(0)
    model = Net(body)
    if settings:
        recoup.apply(model, **settings)
    return model


def record_of(model, steps=3):
    return train(model, lambda _: loss_of(model(sample())), steps)


def step_that_goes_wrong(model, kernel, finish):
    loss = loss_of(model(sample()))
    kernel.finish = finish
    try:
        loss.backward()
    finally:
        kernel.finish = lambda out: out


@pytest.mark.parametrize(("verify", "earlier_steps"), [("sometimes", 0), ("always", 3)])
def test_mismatch_names_block_operator_dtype_and_line(verify, earlier_steps, declared):
    model = build(declared.body, policy="full", verify=verify)
    record_of(model, earlier_steps)
    with pytest.raises(recoup.RecoupError) as caught:
        step_that_goes_wrong(model, declared, lambda out: out.roll(1, 1))
    for part in (f"blocks.{DEPTH - 1}:", "verify.test_mismatch", "torch.float32", CALL_SITE):
        assert part in str(caught.value)


@pytest.mark.parametrize("verify", ["never", "sometimes", "always"])
def test_other_dtype_is_noticed_in_any_step_and_both_are_named(verify, declared):
    model = build(declared.body, policy="full", verify=verify)
    record_of(model)
    with pytest.raises(recoup.RecoupError, match=r"gave torch\.float16 .* gave torch\.float32"):
        step_that_goes_wrong(model, declared, Tensor.half)


def test_sometimes_comes_back_to_a_block_that_has_passed(declared):
    model = build(declared.body, policy="full")
    record_of(model)
    with pytest.raises(recoup.RecoupError, match="other values"):
        for _ in range(32):
            step_that_goes_wrong(model, declared, lambda out: out + 1)


def test_never_compares_no_values(declared):
    model = build(declared.body, policy="full", verify="never")
    step_that_goes_wrong(model, declared, lambda out: out + 1)
    assert recoup.handle_of(model).stats().recomputed_bytes > 0


def test_operator_that_fails_the_audit_is_never_replayed(declared):
    declared.finish = lambda out: out + declared.launches
    saves = []

    def body(block, x):
        shifted = declared.operator(x)
        out = shifted.sin()
        saves.append((out.grad_fn, shifted.detach().clone()))
        return out

    model = build(body, policy="full", verify="never")
    # A mode around forward rules out a re-run, so that only the audit decides.
    with torch.overrides.BaseTorchFunctionMode():
        model(sample())
    assert declared.launches > DEPTH  # The trial.
    launches = declared.launches
    assert all(torch.equal(node._saved_self, used) for node, used in saves)
    assert declared.launches == launches


class Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx, operator, x):
        return operator(x)

    @staticmethod
    def backward(ctx, grad):
        return None, 2 * grad


@pytest.mark.parametrize("inside_function", [False, True])
@pytest.mark.parametrize("form", ["definition", "packet", "overload", "name", None])
def test_declared_operator_is_replayed_without_the_blocks_python(form, inside_function, kernel):
    name, calls = kernel.operator._qualname, []
    packet = getattr(torch.ops.verify, name.partition("::")[2])
    forms = {
        "definition": kernel.operator,
        "packet": packet,
        "overload": packet.default,
        "name": name,
    }
    if form:
        recoup.declare_repeatable(forms[form])

    def body(block, x):
        calls.append(block)
        return x + block.mlp(Fused.apply(packet, x) if inside_function else packet(x))

    expected = record_of(build(body), steps=2)
    model = build(body, policy="full")
    calls.clear()
    assert differences(record_of(model, steps=2), expected) == []
    assert len(calls) == (2 if form else 4) * DEPTH
    loss, launches = loss_of(model(sample())), kernel.launches
    loss.backward()
    assert kernel.launches - launches == DEPTH


def test_declared_operator_draws_the_same_numbers_again(declared):
    declared.finish = lambda out: out * torch.rand_like(out)
    model = build(declared.body, policy="full", verify="always")
    assert differences(record_of(model), record_of(build(declared.body))) == []
    assert recoup.handle_of(model).stats().kept_bytes == DEPTH * sample().nbytes


@pytest.mark.parametrize(
    "name", ["flash_attn::_flash_attn_forward", "xformers_flash::flash_fwd", "other::flash_fwd"]
)
def test_attention_libraries_are_declared_already(name):
    """Stand-ins under the libraries' names, which need a GPU themselves."""
    namespace, _, operator = name.partition("::")
    packet = getattr(getattr(torch.ops, namespace), operator, None)
    stand_in = Kernel(name) if packet is None else None
    traits = operators.describe(getattr(getattr(torch.ops, namespace), operator).default).traits
    assert bool(traits & operators.Trait.IS_DECLARED) == (namespace != "other")
    del stand_in


@pytest.mark.parametrize("operator", [torch.sin, "fused_norm", "a::b::c", "::", "lib::", None])
def test_declaring_what_is_no_operator_is_refused(operator):
    with pytest.raises(ValueError, match="cannot declare"):
        recoup.declare_repeatable(operator)
