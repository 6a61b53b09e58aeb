"""The profile format: what is written, what is read alike, and what is refused."""

import copy
import json
import random
import re

import pytest
import torch

import recoup
from recoup import profiles
from recoup.profiles import Policy
from recoup.profiles.review import Review
from recoup.settings import POLICIES
from support.commands import PROFILE_V1, PROFILE_V2, RESAVED, json_of, refusal_of
from support.small_transformer import WIDTH, Transformer, tokens, train

TEXT = PROFILE_V1.read_text()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "profile.json"


def with_change(place, value, text=TEXT):
    data = holder = json.loads(text)
    *parents, last = [int(key) if key.isdigit() else key for key in place.split(".")]
    for key in parents:
        holder = holder[key]
    if value is ...:
        del holder[last]
    else:
        holder[last] = value
    return json.dumps(data)


def test_version_1_keeps_its_meaning():
    profile = profiles.load(PROFILE_V1)
    assert (profile.about.model, profile.policy) == ("Transformer", Policy("auto"))
    assert (profile.budget.kind, profile.budget.bytes) == ("extra", 5 * 2**20)
    assert [(link.name, link.capacity_bytes) for link in profile.links] == [("disk", 2**30)]
    # A block saves 15 tensors of its input's size and 8 KiB of statistics. The first, whose
    # input needs no gradient, saves neither that nor the norm's half of the statistics.
    input_bytes = 2 * 256 * WIDTH * 4
    block_bytes = 15 * input_bytes + 8192
    plain, full = profile.plan(Policy("none")), profile.plan(Policy("full"))
    assert plain.calls["kept_bytes"] == [block_bytes - input_bytes - 4096, *[block_bytes] * 3]
    assert full.calls["kept_bytes"] == [input_bytes] * 4
    assert plain.peak_bytes == pytest.approx(8_735_740, rel=0.01)


def leaves_of(data, place=()):
    if not isinstance(data, (dict, list)):
        return {place: data}
    items = data.items() if isinstance(data, dict) else enumerate(data)
    return {p: leaf for key, item in items for p, leaf in leaves_of(item, (*place, key)).items()}


def test_version_1_opens_whole(path):
    profile = profiles.load(PROFILE_V1)
    assert (profile.weights, profile.weight_bytes, profile.links[0].frugal) == ("keep", 0, False)
    profiles.save(profile, path)
    before, after = leaves_of(json.loads(TEXT)), leaves_of(json.loads(path.read_text()))
    assert {place for place, leaf in before.items() if after[place] != leaf} == {("version",)}
    assert profiles.load(path) == profile


def test_version_2_keeps_its_meaning(path):
    profile = profiles.load(PROFILE_V2)
    block_bytes = (3 + 4 + 4) * WIDTH * WIDTH * 4  # Its three matrices; biases stay.
    assert (profile.weights, profile.home.name) == ("auto", "host")
    assert profile.weight_bytes == 12 * block_bytes
    kept = profile.with_weights("keep")
    assert kept.memory.held_bytes == profile.memory.held_bytes + 12 * block_bytes
    assert profile.plan(Policy()).peak_bytes == kept.plan(Policy()).peak_bytes + block_bytes
    assert kept.with_weights("auto") == profile
    profiles.save(profile, path)
    assert json.loads(path.read_text()) == json.loads(PROFILE_V2.read_text())


@pytest.mark.parametrize(
    ("place", "value", "cause"),
    [
        ("weights", "swap", "swap"),
        ("weights", ..., "weights"),
        ("home.in_bytes_per_second", 0, "home has a rate"),
        ("links.0.frugal", ..., r"links\[0\].frugal is missing"),
        ("calls.weight_bytes", ..., "calls.weight_bytes is missing"),
        ("calls.weight_bytes.3", -1, "call 3: a number is out of range"),
    ],
)
def test_a_wrong_field_of_version_2_is_named(place, value, cause, path):
    path.write_text(with_change(place, value, PROFILE_V2.read_text()))
    assert re.search(cause, refusal_of("plan", path).replace(str(path), ""))


@pytest.mark.parametrize("form", RESAVED)
def test_the_way_a_file_is_saved_changes_nothing(form, path):
    path.write_bytes(RESAVED[form](TEXT))
    assert profiles.load(path) == profiles.load(PROFILE_V1)
    assert json_of("plan", path) == json_of("plan", PROFILE_V1)


@pytest.mark.parametrize("place", ["new", "about.new", "links.0.new", "graphs.1.ops.new"])
def test_keys_from_a_later_release_are_ignored(place, path):
    path.write_text(with_change(place, [{"a": 1}]))
    assert profiles.load(path) == profiles.load(PROFILE_V1)


@pytest.mark.parametrize(
    ("place", "value", "cause"),
    [
        ("version", 3, "version, 3, is newer"),
        ("version", "1", "version is missing or not a whole number"),
        ("format", ..., "does not come from save_profile"),
        ("graphs.1.edges.4", 8, "graph 1: operation 1: value 8 forms a cycle"),
        ("graphs.1.edges.0", 1, "forms a cycle"),
        ("graphs.1.values.replaces.4", 4, "value 4: its origin is impossible"),
        ("graphs.0.edges.0", 99, "no value 99"),
        ("graphs.0.values.bytes.1", -1, "size is out of range"),
        ("graphs.0.values.bytes.1", 10**30, r"values\.bytes\[1\] is not a whole number"),
        ("graphs.0.values.bytes.1", True, r"values\.bytes\[1\] is not a whole number"),
        ("graphs.0.values.maker.1", ..., "values.maker has 11 items, but bytes has 12"),
        ("graphs.0.values.line.1", 7, r"values\.line\[1\] is not text"),
        ("graphs.0.ops.seconds.1", float("nan"), r"seconds\[1\] is not a number"),
        ("graphs.0.events", ..., "events.save is missing"),
        ("graphs", [], "graph"),
        ("calls.graph.2", 2, "call 2: there is no graph 2"),
        ("calls.name", ..., "calls.name is missing"),
        ("policy.name", "most", "most"),
        ("policy.p", 2, "policy.p at most 1"),
        ("budget", "lots", "lots"),
        ("memory.total_margin", 1, "out of range"),
        ("links.0.in_bytes_per_second", 0, "out of range"),
        ("about", None, "about is missing"),
    ],
)
def test_a_wrong_field_is_named(place, value, cause, path):
    path.write_text(with_change(place, value))
    line = refusal_of("plan", path)
    assert str(path) in line
    assert re.search(cause, line.replace(str(path), ""))


UNREADABLE = {
    "truncated or not valid JSON.*line 2": lambda: b"\n",
    "truncated": lambda: TEXT[:2000].encode(),
    "not valid JSON.*line 3": lambda: TEXT.replace('"version":', '"version"').encode(),
    "utf-8": lambda: b"\x80\x02}q\x00",
    "not hold a JSON object": lambda: b"[1]",
    "larger than the limit of 16.0 MiB": lambda: TEXT.encode().ljust(16 * 2**20 + 1),
    "deeper than the limit of 16": lambda: b'{"a":' + b"[" * 16 + b"]" * 16 + b"}",
    "deeper than the limit": lambda: b"[" * 10**6,
}


@pytest.mark.parametrize("cause", UNREADABLE)
def test_an_unreadable_file_is_refused_with_the_cause(cause, path):
    path.write_bytes(UNREADABLE[cause]())
    assert re.search(cause, refusal_of("plan", path).replace(str(path), ""))


def test_a_file_at_the_limits_is_read(path):
    nested = json.loads("[" * 15 + "]" * 15)
    path.write_text(with_change("new", nested).ljust(16 * 2**20))
    assert profiles.load(path) == profiles.load(PROFILE_V1)


def test_a_plan_lists_its_timeline_only_on_request():
    profile = profiles.load(PROFILE_V2)
    brief, whole = (profile.plan(profile.policy, with_timeline=flag) for flag in (False, True))
    assert brief.points["bytes"] == [] and max(whole.points["bytes"]) == brief.peak_bytes


def test_names_cannot_steer_or_flood_a_terminal(path):
    path.write_text(with_change("calls.name.0", "\x1b[2J\ud800" + "x" * 10**6))
    name = profiles.load(path).calls["name"][0]
    assert name.isprintable() and name.endswith("x") and len(name) == 500


def test_every_truncation_is_called_one(path):
    for end in range(1, len(TEXT.rstrip()), 7):
        path.write_text(TEXT[:end])
        with pytest.raises(ValueError, match="it is truncated"):
            profiles.load(path)


def places_in(data, parents=()):
    for key, item in data.items() if isinstance(data, dict) else enumerate(data):
        yield ".".join(map(str, (*parents, key)))
        if isinstance(item, (dict, list)):
            yield from places_in(item, (*parents, key))


@pytest.mark.parametrize("sample", [PROFILE_V1, PROFILE_V2], ids=lambda sample: sample.name)
def test_any_changed_field_is_refused_or_planned(sample, path):
    text = sample.read_text()
    draw, places = random.Random(0), list(places_in(json.loads(text)))
    values = [..., None, True, "", [], {}, -1, 0, 1, 2, 3, 0.5, 2**31, 2**46, -(2**46), 1e300]
    refused = 0
    for _ in range(200):
        path.write_text(with_change(draw.choice(places), draw.choice(values), text))
        try:
            profile = profiles.load(path)
        except recoup.RecoupError:
            refused += 1
        else:
            assert "The floor" in str(Review(profile))
    assert 50 < refused < 175


@pytest.mark.parametrize("policy", POLICIES)
def test_a_saved_step_is_planned_as_it_ran(policy, path, tmp_path):
    model = Transformer()
    handle = recoup.apply(model, policy=policy, budget="+64MiB", p=0.5, offload_dir=tmp_path)
    train(model, tokens(requires_grad=True), steps=3)
    handle.save_profile(path)
    stats, planned = handle.stats(), json_of("plan", path)
    handle.remove()
    assert planned["policy"] == policy
    assert planned["blocks"] == [vars(block) for block in stats.blocks]
    if "offload" not in policy:  # The disk's measured speed moves these peaks.
        assert planned["predicted_peak_bytes"] == pytest.approx(stats.peak_bytes, rel=0.05)


def test_a_step_with_streamed_weights_is_planned_as_it_ran(path, tmp_path):
    model = Transformer(6).requires_grad_(False)
    handle = recoup.apply(model, weights="stream", budget="+64MiB", offload_dir=tmp_path)
    train(model, tokens(requires_grad=True), steps=3)
    handle.save_profile(path)
    stats, planned = handle.stats(), json_of("plan", path)
    handle.remove()
    assert planned["streamed_blocks"] == [block.name for block in stats.blocks]
    assert planned["streamed_bytes"] == pytest.approx(stats.streamed_bytes, rel=0.25)
    assert planned["blocks"] == [vars(block) for block in stats.blocks]


def test_a_profile_holds_no_tensor_data_and_no_folders(path, tmp_path):
    model, found = Transformer(), []
    for scale in (1, 3):
        twin = copy.deepcopy(model)
        handle = recoup.apply(twin, policy="full")
        train(twin, scale * torch.rand_like(tokens(1024)), steps=2)
        handle.save_profile(path)
        handle.remove()
        found.append([graph["values"] for graph in json.loads(path.read_text())["graphs"]])
    assert found[0] == found[1]
    assert path.stat().st_size < 10_000
    assert "/" not in path.read_text()


def test_saving_says_what_is_in_the_way(path, tmp_path):
    model = Transformer()
    handle = recoup.apply(model, policy="full")
    with pytest.raises(recoup.RecoupError, match="before a step has finished"):
        handle.save_profile(path)
    train(model, tokens())
    with pytest.raises(recoup.RecoupError, match=r"cannot write .*No such file"):
        handle.save_profile(tmp_path / "missing" / "profile.json")
    handle.remove()
    assert not list(tmp_path.iterdir())
