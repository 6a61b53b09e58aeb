"""Where streamed weights lie on the host, and what happens when that fails."""

import gc
import os
import sys
from pathlib import Path

import pytest
import torch

import recoup
from recoup import _engine
from recoup._devices import folders
from recoup._devices.registry import device_for
from recoup._weights.drive import Rates
from support.gpu import leaving_free, run_on_standin, standin
from support.streaming import (
    BLOCK_BYTES,
    DEPTH,
    Block,
    Net,
    homes_of,
    inputs,
    is_resident,
    loss_of,
    record_of,
    unmanaged,
)
from support.systems import ON_WINDOWS, files_of_at_most
from support.training import differences


def mapped(path, kind="safetensors"):
    model = Net()
    if kind == "torch":
        torch.save(model.state_dict(), path)
        state = torch.load(path, mmap=True)
    else:
        files = pytest.importorskip("safetensors.torch")
        files.save_file(model.state_dict(), path)
        state = files.load_file(path)
    model.load_state_dict(state, assign=True)
    return model


def resident_bytes(model):
    weights = [layer.weight for block in model.blocks for layer in (block.up, block.down)]
    return sum(sum(_engine.count_pages(w.data_ptr(), w.nbytes, False)) for w in weights)


@pytest.mark.parametrize("kind", ["safetensors", "torch"])
def test_checkpoint_is_the_home_and_is_never_written_to(kind, tmp_path):
    path = tmp_path / "checkpoint"
    model, plain = mapped(path, kind), unmanaged()
    contents = path.read_bytes()
    recoup.apply(model, weights="stream", offload_dir=tmp_path)
    assert differences(record_of(model), record_of(plain)) == []
    assert set(homes_of(model)) == {"CHECKPOINT"}
    assert resident_bytes(model) == 0
    for net in (model, plain):
        net.load_state_dict(Net(seed=1).state_dict())
    # Only the last block waits to be written. On Windows the written pages stay.
    assert resident_bytes(model) < 2 * BLOCK_BYTES or ON_WINDOWS
    assert differences(record_of(model), record_of(plain)) == []
    if not ON_WINDOWS:
        assert set(homes_of(model)) == {"DISK"}
        assert resident_bytes(model) == 0
    assert path.read_bytes() == contents


def test_weight_that_was_changed_after_loading_is_not_read_from_the_checkpoint(tmp_path):
    model, plain = mapped(tmp_path / "checkpoint"), unmanaged()
    for net in (model, plain):
        net.blocks[1].up.weight.data[100, 5] = 1
    recoup.apply(model, weights="stream")
    assert differences(record_of(model), record_of(plain)) == []
    assert homes_of(model).count("DISK") == 1


def test_checkpoint_may_be_replaced_or_deleted(tmp_path):
    model, plain = mapped(tmp_path / "checkpoint"), unmanaged()
    recoup.apply(model, weights="stream")
    record_of(model, 1), record_of(plain, 1)
    (tmp_path / "checkpoint").unlink()
    assert differences(record_of(model), record_of(plain)) == []


def test_checkpoint_that_is_overwritten_changes_the_model_as_it_does_without_recoup(tmp_path):
    def overwritten(name, apply):
        model = mapped(tmp_path / name, "torch")
        apply(model)
        with torch.no_grad():
            loss_of(model)
        torch.save(Net(seed=1).state_dict(), path := tmp_path / "other" / name)
        with (tmp_path / name).open("r+b") as file:
            file.write(path.read_bytes())
        return model.state_dict()

    (tmp_path / "other").mkdir()
    streamed = overwritten("a", lambda model: recoup.apply(model, weights="stream"))
    assert differences(streamed, overwritten("b", id)) == []
    assert differences(streamed, Net(seed=1).state_dict()) == []


@pytest.mark.parametrize(("damage", "cause"), [("flip", "checksum differs"), ("cut", "cut short")])
@pytest.mark.parametrize("before", ["forward", "backward"])
def test_damaged_checkpoint_is_an_error_before_its_block_runs(damage, cause, before, tmp_path):
    if damage == "cut" and ON_WINDOWS:
        pytest.skip("Windows lets nobody shorten a mapped file")
    path = tmp_path / "checkpoint"
    model = mapped(path)
    recoup.apply(model, weights="stream")
    for parameter in model.parameters():  # Those that are not streamed would be damaged too.
        if parameter.nbytes < BLOCK_BYTES // 2:
            parameter.data = parameter.data.clone()
    record_of(model, 1)
    contents = path.read_bytes()
    loss = loss_of(model) if before == "backward" else None
    at = contents.index(model.blocks[2].up.weight.numpy().tobytes()) + 5000
    with path.open("r+b") as file:
        file.seek(at)
        file.write(bytes([contents[at] ^ 1])) if damage == "flip" else file.truncate()
    with pytest.raises(recoup.RecoupError, match=rf"blocks\.\d: .*{path.name}.*{cause}"):
        (loss_of(model) if loss is None else loss).backward()
    assert all(p.grad is None for p in model.blocks[:3].parameters())
    with path.open("r+b") as file:
        file.write(contents)
    plain = Net()
    record_of(plain, 1)
    model.zero_grad()
    assert differences(record_of(model), record_of(plain)) == []


@pytest.mark.parametrize("when", ["at_first", "after_a_write"])
def test_full_disk_leaves_every_weight_whole(when, tmp_path):
    model, plain = Net(), unmanaged()
    recoup.apply(model, weights="stream", policy="full", offload_dir=tmp_path)
    for net in (model, plain) if when == "after_a_write" else ():
        record_of(net, 1)
        for parameter in net.parameters():
            parameter.data.mul_(0.5)
    warns = pytest.warns(recoup.RecoupWarning, match="stay in memory")
    with files_of_at_most(3 * BLOCK_BYTES // 4), warns:
        record = record_of(model)
    assert differences(record, record_of(plain)) == []
    assert differences(model.state_dict(), plain.state_dict()) == []


def test_disk_budget_bounds_the_homes(tmp_path):
    model = Net()
    recoup.apply(model, weights="stream", offload_dir=tmp_path, disk_budget=3 * BLOCK_BYTES)
    with pytest.warns(recoup.RecoupWarning, match="disk_budget"):
        assert differences(record_of(model), record_of(unmanaged())) == []
    assert homes_of(model) == ["DISK"] * 6


@pytest.mark.parametrize("error", [KeyboardInterrupt, ValueError])
@pytest.mark.parametrize("where", ["forward", "backward"])
def test_exception_in_mid_step_leaves_every_weight_at_home(place, error, where):
    def fail(*_):
        raise error

    model, plain = Net(), unmanaged()
    place.apply(model)
    record_of(model, 1), record_of(plain, 1)
    homes = [p.data_ptr() for p in model.parameters()]
    layer = model.blocks[3].down
    register = (
        layer.register_forward_hook if where == "forward" else layer.register_full_backward_hook
    )
    with register(fail), pytest.raises(error):
        loss_of(model).backward()
    if place.device.type == "cuda":  # There a failed backward is ended by the next pass.
        loss_of(model)
    assert [p.data_ptr() for p in model.parameters()] == homes
    model.zero_grad()
    for net in (model, plain):
        net.blocks[3].up.weight.data.mul_(0.5)
    assert differences(record_of(model), record_of(plain)) == []


@pytest.mark.parametrize("use", ["a layer", "an average"])
def test_block_whose_backward_has_failed_can_be_used_before_the_next_pass(gpu_place, use):
    def fail(*_):
        raise ValueError

    def run(model):
        record_of(model, 1)
        block = model.blocks[3]
        with block.down.register_full_backward_hook(fail), pytest.raises(ValueError):
            loss_of(model).backward()
        model.zero_grad()
        x = inputs()
        if use == "a layer":
            model(block.down(block.up(x))).sum().backward()
            return {"gradient": x.grad}
        kept, block.up.weight.data = block.up.weight.data.mul_(0.5), block.up.weight * 2
        return record_of(model, 1) | {"kept": kept}

    model = Net()
    gpu_place.apply(model)
    assert differences(run(model), run(unmanaged())) == []


def test_interrupt_at_any_call_leaves_every_weight_whole():
    gc.collect()  # Or an earlier test's model may keep a third slot, and no block is fetched again.
    model, plain = Net(depth=3), Net(depth=3)
    recoup.apply(model, weights="stream", policy="none")
    loss_of(model).backward()
    model.zero_grad()

    def interrupt_after(count):
        def trace(frame, event, _):
            nonlocal count
            if f"{os.sep}_weights{os.sep}" not in frame.f_code.co_filename:
                return None
            count -= event in ("call", "return")  # Python looks for signals around calls.
            if count == 0:
                raise KeyboardInterrupt
            return trace

        return trace

    for count in range(1, 100_000, 7):
        sys.settrace(interrupt_after(count))
        try:
            loss_of(model).backward()
            break
        except KeyboardInterrupt:
            assert differences(model.state_dict(), plain.state_dict()) == []
        finally:
            sys.settrace(None)
    assert count > 200
    model.zero_grad()
    assert differences(record_of(model), record_of(plain)) == []
    assert recoup.handle_of(model).stats().streamed_bytes == 4 * BLOCK_BYTES


def test_without_a_drive_what_the_host_budget_has_no_room_for_stays_in_ram(pinned):
    model = Net()
    pinned.apply(model, policy="full", host_budget=4 * BLOCK_BYTES)
    assert differences(record_of(model), record_of(unmanaged())) == []
    assert homes_of(model) == ["PINNED"] * 8 + ["PAGEABLE"] * (2 * DEPTH - 8)


def with_pace(monkeypatch, bytes_per_second, values_bytes=0):
    monkeypatch.setattr(_engine, "weights_pace", lambda _: (bytes_per_second, values_bytes))


@pytest.mark.parametrize("origin", ["checkpoint", "ram"])
@pytest.mark.parametrize("limit", ["stated", "free"])
def test_weights_that_would_crowd_the_ram_are_loaded_to_the_drive(
    pinned, origin, limit, monkeypatch, tmp_path
):
    model = mapped(tmp_path / "checkpoint") if origin == "checkpoint" else Net()
    settings = {"offload_dir": tmp_path} if origin == "ram" else {}
    if limit == "stated":
        settings["host_budget"] = 4 * BLOCK_BYTES
    else:
        monkeypatch.setenv("RECOUP_FREE_RAM_BYTES", str(5 * BLOCK_BYTES))
        # A tier reads the free RAM when it is made, and an earlier test's may still be alive.
        device_for(pinned.device)._tiers.clear()
    pinned.apply(model, **settings)
    assert set(homes_of(model)) == {"DISK"}
    assert written_bytes(model) == 0
    assert differences(record_of(model), record_of(unmanaged())) == []


@pytest.mark.parametrize(
    ("forward_rate", "values_bytes", "homes"),
    [(1e3, 0, {"DISK"}), (1e15, 0, {"PINNED", "DISK"}), (1e15, 3 * BLOCK_BYTES, {"DISK"})],
    ids=["slow forward", "fast forward", "values need the RAM"],
)
def test_every_block_has_as_much_in_ram_as_hides_the_drive(
    pinned, forward_rate, values_bytes, homes, monkeypatch, tmp_path
):
    with_pace(monkeypatch, forward_rate, values_bytes)
    model = Net()
    pinned.apply(model, host_budget=4 * BLOCK_BYTES, offload_dir=tmp_path)
    assert differences(record_of(model), record_of(unmanaged())) == []
    kinds = homes_of(model)
    assert [set(kinds[i : i + 2]) for i in range(0, 2 * DEPTH, 2)] == [homes] * DEPTH


def test_weights_leave_the_ram_to_the_values_of_a_larger_input(pinned, tmp_path):
    model, plain = Net(), unmanaged()
    pinned.apply(model, host_budget=4 * BLOCK_BYTES, offload_dir=tmp_path, policy="full_offload")
    with pytest.MonkeyPatch.context() as patch:
        real = _engine.weights_pace
        patch.setattr(_engine, "weights_pace", lambda client: (1e15, real(client)[1]))
        for tokens, kinds in ((16, {"PINNED", "DISK"}), (512, {"DISK"})):
            assert differences(*(record_of(net, 2, tokens) for net in (model, plain))) == []
            assert set(homes_of(model)) == kinds


def test_simulated_drive_takes_its_time_and_is_measured():
    tests, module = Path(__file__).parents[2], "support.scripts.streams_from_a_drive"
    done = run_on_standin("--hollow", "-m", module, STANDIN_DRIVE_RATE="1e8", PYTHONPATH=str(tests))
    assert done.returncode == 0, done.stderr
    seconds, read_bytes, rate = map(float, done.stdout.split())
    assert read_bytes == (2 * DEPTH - 2) * 16 * BLOCK_BYTES
    assert read_bytes / 1e8 <= seconds < 1.1 * read_bytes / 1e8
    assert rate == pytest.approx(1e8, rel=0.05)


def test_share_in_ram_is_the_least_that_hides_a_fetch():
    rates = Rates(ram=24e9, drive=3e9)
    share = rates.ram_share(forward_rate=6e9, streamed_bytes=100, room_bytes=100)
    assert 6e9 < rates.mixed(share) < 7e9
    assert rates.ram_share(2e9, 100, 100) == 0
    assert rates.ram_share(6e9, 100, 20) == 0.2


@pytest.mark.parametrize(
    ("settings", "kind"),
    [({}, "PINNED"), ({"offload": False}, "PAGEABLE"), ({"host_budget": 0}, "DISK")],
)
def test_model_on_a_gpu_is_free_of_its_checkpoint_at_once(pinned, settings, kind, tmp_path):
    path = tmp_path / "checkpoint"
    model, plain = mapped(path, "torch"), unmanaged()
    pinned.apply(model, **settings)
    assert set(homes_of(model)) == {kind}
    for whole in (False, True):
        with path.open("wb") as file:
            torch.save(model if whole else model.state_dict(), file)
        saved = torch.load(path, weights_only=not whole)
        assert differences(saved.state_dict() if whole else saved, plain.state_dict()) == []
        assert differences(record_of(model), record_of(plain)) == []


def test_folder_in_memory_is_no_home(pinned, monkeypatch, tmp_path):
    monkeypatch.setattr(folders, "_file_system", lambda _: "tmpfs")
    model = mapped(tmp_path / "checkpoint")
    pinned.apply(model, host_budget=0)
    assert homes_of(model) == []


def written_bytes(model):
    blocks = recoup.handle_of(model)._installed.weights.weights.blocks
    homes = [home for block in blocks for home in block.homes if home.is_in_file]
    return sum(sum(_engine.count_pages(home.address, home.bytes, False)) for home in homes)


@pytest.mark.standin
def test_state_dict_copies_nothing(gpu_place):
    """peft takes all of it for each adapter that it saves."""
    model = Net()
    gpu_place.apply(model)
    record_of(model, 1)
    with standin.counting() as counted:
        state = model.state_dict()
        assert all(value.is_cuda and value.numel() for value in state.values())
        model.to("cuda")
    assert (counted["copies"], written_bytes(model)) == (0, 0)


@pytest.mark.parametrize("how", ["move", "remove", "values"])
def test_weights_on_the_drive_take_no_ram_on_the_cpu(pinned, how, tmp_path):
    model, plain = Net(), unmanaged()
    handle = pinned.apply(model, host_budget=0, offload_dir=tmp_path)
    for net in (model, plain):
        record_of(net, 1)
        net.blocks[-1].up.weight[0].fill_(1)
    earlier, copied = model.state_dict(), model
    if how == "move":
        model.to("cpu")
    elif how == "remove":
        with leaving_free(BLOCK_BYTES):
            handle.remove()
    else:
        copied = Net(seed=1)
        copied.load_state_dict({name: t.cpu() for name, t in earlier.items()}, assign=True)
    assert resident_bytes(copied) < BLOCK_BYTES
    assert differences(copied.state_dict(), plain.cpu().state_dict()) == []
    copied.blocks[0].up.weight.zero_()
    assert differences(earlier, plain.cuda().state_dict()) == []
    plain.blocks[0].up.weight.zero_()
    assert differences(record_of(copied.cuda()), record_of(plain)) == []


def test_cast_of_a_model_from_ram_goes_to_the_drive_once_ram_is_short(pinned, monkeypatch):
    model = Net()
    pinned.apply(model)
    monkeypatch.setenv("RECOUP_FREE_RAM_BYTES", str(BLOCK_BYTES))
    model.double()
    assert set(homes_of(model)) == {"DISK"}


@pytest.mark.parametrize("in_place", [True, False])
def test_merge_piles_up_neither_in_ram_nor_on_the_device(place, in_place):
    model, plain = Net(), unmanaged()
    place.apply(model)
    record_of(model, 1), record_of(plain, 1)
    for net in (plain, model):
        matrices = [layer.weight for block in net.blocks for layer in (block.up, block.down)]
        for weight in matrices:
            if in_place:
                weight.data += 0.5
            else:
                weight.data = weight.data + 0.5
    assert written_bytes(model) < 2 * BLOCK_BYTES or ON_WINDOWS  # It has its paging file.
    assert not any(map(is_resident, matrices[:-2]))
    assert differences(record_of(model), record_of(plain)) == []


@pytest.mark.standin
def test_weights_are_staged_where_pinning_is_refused(pinned):
    big = lambda: Block(512)  # noqa: E731
    x, model = torch.randn(4, 512, device="cuda"), Net(big, 3)
    with standin.pinning_at_most(9 << 20), torch.no_grad():
        pinned.apply(model)
        assert torch.equal(model(x), unmanaged(Net, big, 3)(x))
        assert set(homes_of(model)) == {"PAGEABLE"}


def test_layer_that_is_called_outside_its_block_keeps_no_copy_for_backward(gpu_place):
    gpu_place.apply(model := Net())
    x, before = inputs(), torch.cuda.memory_allocated()
    results = [block.up(x).sum() for block in model.blocks]
    assert torch.cuda.memory_allocated() - before < BLOCK_BYTES // 2
    sum(results).backward()


@pytest.mark.parametrize("name", ["up", "down"])
def test_a_write_through_a_pointer_to_any_weight_of_a_block_is_kept(place, name):
    def clear(layer, *_):
        torch.empty(0, device=place.device).set_(layer.weight.untyped_storage())[:9].fill_(0)

    place.apply(model := Net())
    record_of(model)
    layer = getattr(model.blocks[2], name)
    with layer.register_forward_hook(clear), torch.no_grad():
        model(inputs())
    assert not layer.weight[0, :9].any()
