"""`recoup estimate` and `recoup probe`. test_estimate_models.py has the models that it takes."""

import json

import pytest
import torch

from recoup.estimating import machines
from recoup.estimating.video_model import VideoModel
from support.commands import RESAVED, json_of, output_of, refusal_of, run

GIB = 2**30
SMALL_WAN = {
    "_class_name": "WanTransformer3DModel",
    "_diffusers_version": "0.33.0",
    "num_layers": 2,
    "num_attention_heads": 2,
    "ffn_dim": 512,
}
#: 5.7 GiB of weights, in blocks of Wan 14B's size.
WIDE = {"num_layers": 8, "num_attention_heads": 40, "ffn_dim": 13824}
SMALL_CLIP = ("--frames", 9, "--size", "256x384")


@pytest.fixture
def config(tmp_path):
    def write(**settings):
        (tmp_path / "config.json").write_text(json.dumps(SMALL_WAN | settings, indent=2))
        return tmp_path / "config.json"

    return write


def estimate(path, *argv):
    return json_of("estimate", "--model", path, *SMALL_CLIP, "--no-longest", *argv)


def test_options_change_what_they_should(config):
    path = config()
    usual = estimate(path)
    assert usual["tokens"] == 3 * 16 * 24
    two = estimate(path, "--batch-size", 2)
    assert two["activations_bytes"] == pytest.approx(2 * usual["activations_bytes"], rel=0.02)
    master = estimate(path, "--master-weights", "--ranks", 2, "--optimizer", "sgd")
    fp32 = estimate(path, "--dtype", "fp32", "--gpu-memory", "10GiB", "--host-budget", 0)
    assert master["gradients_bytes"] == fp32["gradients_bytes"] // 2
    assert master["optimizer_bytes"] == 0
    assert fp32["weights_bytes"] > 1.5 * usual["weights_bytes"]
    assert fp32["budget_bytes"] == 10 * GIB and "offload" not in fp32["policies"]
    # Two blocks of two attentions, four projections each, two fp32 matrices of 8 by 256.
    assert estimate(path, "--lora", 8)["gradients_bytes"] == 2 * 2 * 4 * 2 * 8 * 256 * 4
    slow = estimate(path, "--tflops", 1, "--memory-rate", "10GB/s")
    assert slow["policies"]["none"]["seconds"] > 10 * usual["policies"]["none"]["seconds"]


def test_the_longest_clip_fits_and_the_next_does_not(config):
    argv = ("estimate", "--model", config(num_layers=3), "--size", "720x1280", "--budget", "3GiB")
    longest = json_of(*argv)["longest_frames"]
    assert longest["auto"] > longest["full"] > longest["none"] > 0
    for policy, frames in longest.items():
        for more, fits in ((0, True), (4, False)):
            result = json_of(*argv, "--frames", frames + more, "--no-longest")
            assert result["policies"][policy]["fits"] is fits


def test_the_longest_clip_is_one_that_the_model_can_take(config):
    assert "Not even one" in output_of("estimate", "--model", config(), "--gpu-memory", "1MiB")
    text = output_of("estimate", "--model", config(rope_max_seq_len=32), *SMALL_CLIP)
    assert "125 with auto" in text
    assert "Times are simulated" in text


@pytest.mark.parametrize(("asked", "frames"), [(10, 9), (80, 81)])
def test_a_clip_is_rounded_as_the_pipeline_does(asked, frames, config):
    argv = ("--frames", asked, "--size", "260 x 390", "--budget", "1MiB", "--no-longest")
    text = output_of("estimate", "--model", config(), *argv)
    assert f"{frames} frames of 256x384 (rounded from {asked} frames of 260x390)" in text


def test_the_answer_comes_first_with_a_line_that_apply_takes(config):
    path = config(**WIDE)
    roomy = output_of("estimate", "--model", path, "--lora", 8, *SMALL_CLIP, "--no-longest")
    assert roomy.startswith("It fits the H100 with nothing offloaded to RAM, and a step takes ")
    assert "% less time than full checkpointing.\n" in roomy
    assert roomy.splitlines()[1] == "Add: recoup.apply(model)"
    tight = estimate(path, "--lora", 8, "--gpu", "4090", "--budget", "4.5GiB", "--ram", "16GiB")
    auto = tight["policies"]["auto"]
    assert auto["fits"] and auto["streamed_bytes"] > 0 and not tight["policies"]["full"]["fits"]
    assert auto["peak_bytes"] < 4.5 * GIB < tight["weights_bytes"]
    assert f"{auto['host_bytes'] / GIB:.1f} GiB of the 16.0 GiB of RAM" in tight["answer"]
    assert tight["answer"].endswith('recoup.apply(model, device="cuda", budget="4.5GiB")')


def test_a_full_fine_tune_beyond_the_card_is_told_where_everything_lies(config):
    job = ("--model", config(**WIDE), *SMALL_CLIP, "--no-longest", "--gpu", "3060-8GB")
    verdict, homes, line, *rest = output_of("estimate", *job).splitlines()
    assert verdict.startswith("It fits") and "a step with its update takes" in verdict
    assert homes.endswith("of trained weights, 5.2 GiB of gradients, 11.4 GiB of optimizer state.")
    assert line.endswith('recoup.apply(model, device="cuda")')
    assert any(each.startswith("They include clipping and the update: ") for each in rest)


@pytest.mark.parametrize("argv", ["--lora 8", "--lora 8 --gpu 3060-5GB --size 480p", "--ranks 2"])
def test_a_job_has_one_floor_whichever_command_gives_it(argv, config, tmp_path):
    path = tmp_path / "profile.json"
    floor = estimate(config(**WIDE | {"num_layers": 4}), *argv.split(), "--save-profile", path)[
        "floor_bytes"
    ]
    for share, fits in ((1, True), (0.98, False)):
        status, out, _ = run("plan", path, "--json", "--budget", f"{int(share * floor)}B")
        assert (json.loads(out)["floor_bytes"], status == 0) == (floor, fits)


def test_the_waiting_expert_takes_room_on_the_card_or_in_ram(config):
    job = (config(**WIDE | {"num_layers": 4}), "--lora", 8)
    one, both = estimate(*job), estimate(*job, "--both-experts")
    assert both["weights_bytes"] == 2 * one["weights_bytes"]
    added = both["policies"]["full"]["peak_bytes"] - one["policies"]["full"]["peak_bytes"]
    assert added == one["weights_bytes"] + one["optimizer_bytes"]
    # Each has 2.6 GiB in its blocks, and 0.4 outside them.
    assert both["floor_bytes"] - one["floor_bytes"] < 0.6 * GIB
    tight = (*job, "--both-experts", "--weights", "stream", "--budget", "4.5GiB", "--ram")
    auto = estimate(*tight, "16GiB")["policies"]["auto"]
    assert auto["fits"] and 5.2 * GIB < auto["host_bytes"] < both["weights_bytes"]
    assert "full checkpointing with streamed weights" in estimate(*tight, "16GiB")["answer"]
    assert not estimate(*tight, "4GiB")["policies"]["auto"]["fits"]
    assert estimate(*tight, "4GiB", "--disk", "20GiB")["disk_bytes"] > 5.2 * GIB


def test_a_drive_takes_the_weights_that_ram_has_no_room_for(config):
    job = (config(**WIDE), "--lora", 8, "--gpu", "3060-4GB", "--ram", "3GiB", "--disk")
    assert not estimate(*job, "1GiB")["policies"]["auto"]["fits"]
    usual, slow = estimate(*job, "20GiB"), estimate(*job, "20GiB", "--disk-rate", "300MB/s")
    auto = usual["policies"]["auto"]
    assert auto["fits"] and 0 < auto["host_bytes"] <= 2.25 * GIB
    assert 5 * GIB < usual["disk_bytes"] < usual["weights_bytes"]
    assert usual["answer"].endswith('device="cuda", offload_dir="scratch", disk_budget="20GiB")')
    assert slow["policies"]["auto"]["seconds"] > 5 * auto["seconds"]


@pytest.mark.parametrize(
    ("argv", "flags"),
    [
        pytest.param(
            "--lora 8 --size 480p --frames 161 --gpu 3060-9GB",
            {"--frames", "--size", "--gpu"},
            marks=pytest.mark.sweep,
        ),
        (
            "--lora 8 --size 64x64 --frames 1 --gpu 3060-4GB --ram 2GiB",
            {"--quantize", "--ram", "--disk", "--gpu"},
        ),
        (
            "--size 64x64 --frames 1 --gpu 3090-21GB --trained keep",
            {"--optimizer", "--step-in-backward", "--ranks", "--lora", "--trained", "--gpu"},
        ),
        (
            "--size 64x64 --frames 1 --gpu 3060-8GB --ram 24GiB",
            {"--optimizer", "--step-in-backward", "--lora", "--ram", "--gpu"},
        ),
    ],
)
def test_what_is_advised_in_place_of_a_job_that_does_not_fit_does(argv, flags, config):
    job = ("estimate", "--model", config(**WIDE), *argv.split())
    result = json_of(*job)
    assert result["answer"].startswith("It does not fit")
    assert {advice.split()[0] for advice in result["alternatives"]} == flags
    for advice in result["alternatives"]:
        assert json_of(*job, *advice.split(), "--no-longest")["policies"]["auto"]["fits"], advice


@pytest.mark.parametrize(("name", "bits"), [("fp8", 8), ("int8", 8), ("NF4", 4.5)])
def test_quantized_weights_take_their_bits(name, bits, config):
    usual, quantized = (
        estimate(config(), "--lora", 8, *more) for more in ((), ("--quantize", name))
    )
    # In each of two blocks, eight projections and the feed-forward layers.
    count = 2 * (8 * 256 * 256 + 2 * 256 * 512)
    saved_bytes = usual["weights_bytes"] - quantized["weights_bytes"]
    assert saved_bytes == pytest.approx(count * (16 - bits) / 8, rel=0.02)


def test_lora_targets_are_read_as_trainers_write_them(config):
    path = config()

    def trained(*targets):
        return estimate(path, "--lora", 8, "--lora-targets", *targets)["gradients_bytes"]

    assert trained("to_q", "to_k") == trained('["to_q", "to_k"]') == 2 * 2 * 2 * 2 * 8 * 256 * 4
    layers = VideoModel(str(path), torch.bfloat16).module.modules()
    sides = [sum(layer.weight.shape) for layer in layers if isinstance(layer, torch.nn.Linear)]
    assert trained("all-linear") == 8 * sum(sides) * 4


def test_the_way_a_config_is_saved_changes_nothing(config):
    path = config()
    text, expected = path.read_text(), estimate(path)
    for form, resave in RESAVED.items():
        path.write_bytes(resave(text))
        assert estimate(path) == expected, form


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"_class_name": "os.system"}, "not a class of diffusers"),
        ({"_class_name": "DiffusionPipeline"}, "has no model class DiffusionPipeline"),
        ({"_class_name": "WanModel"}, "needs dim, num_heads and num_layers"),
        ({"num_layers": 10**9}, "from 0 to 256"),
        ({"ffn_dim": "wide"}, "'ffn_dim' must be a whole number"),
        ({"ffn_dim": 10**30}, "'ffn_dim' is beyond any model's"),
        ({"ffn_dim": 10**7, "num_attention_heads": 10**4}, "TiB of weights"),
        ({"patch_size": [1, 0, 2]}, "cannot build"),
        ({"rope_max_seq_len": 8}, "give from 1 frame of 16x16 to 29 frames of 128x128"),
        ({"notes": "x" * 2**20}, "larger than the limit of 1.0 MiB"),
        ({"notes": json.loads("[" * 16 + "]" * 16)}, "nested deeper"),
    ],
)
def test_a_wrong_config_is_refused(settings, cause, config):
    assert cause in refusal_of("estimate", "--model", config(**settings), *SMALL_CLIP)


@pytest.mark.parametrize(
    ("argv", "cause"),
    [
        (["--model", "wan-15b"], "Choose from wan-1.3b"),
        (["--size", "720"], "such as 720x1280"),
        (["--size", "8x8"], "cannot take"),
        (["--frames", "0"], "from 1 to"),
        (["--gpu", "tpu"], "Choose from: rtx-3090"),
        (["--lora", "-1"], "must be a rank"),
        (["--lora", "4", "--lora-targets", "to_q,to_kk"], "'to_kk' matches no layer"),
        (["--quantize", "nf4"], "Add --lora"),
        (["--weights", "stream"], "give --trained stream"),
        (["--step-in-backward", "--ranks", "2"], "keeps no gradients"),
        (["--adapter", "dora"], "Add --lora"),
        (["--adapter", "loha", "--lora", "4"], "Choose from: lora"),
        (["--quantize", "int3", "--lora", "4"], "Choose from: fp8"),
        (["--ram", "64"], "64GiB"),
        (["--disk", "200"], "GiB"),
        (["--disk-rate", "3GB"], "Add --disk"),
        (["--disk", "1GiB", "--disk-rate", "0"], "above zero"),
        (["--gpu", "NVIDIA GeForce RTX 4090 Laptop GPU"], "neither a known GPU"),
        (["--dtype", "int3"], "Choose from: bf16"),
        (["--tflops", "nan"], "above zero"),
    ],
)
def test_mistake_is_one_line_and_status_two(argv, cause, config):
    assert cause in refusal_of("estimate", "--model", config(), *argv)


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        ("4090", "rtx-4090"),
        ("NVIDIA GeForce RTX 5090", "rtx-5090"),
        ("RTX_A6000", "a6000"),
        ("A100-80GB", "a100"),
        ("a100 40gb", "a100-40gb"),
        ("H100-SXM5", "h100"),
        ("NVIDIA H100 80GB HBM3", "h100"),
        ("NVIDIA H100 PCIe", "h100-pcie"),
        ("NVIDIA A100-SXM4-40GB", "a100-40gb"),
        ("NVIDIA A100 80GB PCIe", "a100"),
        ("NVIDIA L40S, 46068 MiB", "l40s"),
        ("L40S 48GB", "l40s"),
        ("GPU 0: NVIDIA GeForce RTX 4060 Ti (UUID: GPU-12ab-34gb)", "rtx-4060-ti"),
        ("NVIDIA RTX PRO 6000 Blackwell Workstation Edition", "rtx-pro-6000"),
        ("NVIDIA RTX 6000 Ada Generation", "rtx-6000-ada"),
    ],
)
def test_gpus_are_found_by_their_usual_names(typed, name):
    assert machines.find(typed) is machines.GPUS[name]


def test_a_size_in_a_gpu_s_name_is_its_memory():
    assert machines.find("RTX 4060 Ti 8GB").memory_bytes == 8 * GIB


def test_a_probe_s_figures_are_those_that_an_estimate_uses(config, tmp_path):
    path = tmp_path / "machine.json"
    figures = json_of("probe", "--device", "cpu", "--offload-dir", tmp_path, "-o", path)
    assert figures == json.loads(path.read_text())
    assert 1e7 < figures["fp32_flops_per_second"] < 1e14
    assert 1e5 < figures["offload_bytes_per_second"] < 1e12
    result = estimate(config(), "--gpu", path)
    assert result["budget_bytes"] == figures["memory_bytes"]
    assert result["policies"]["offload"]["host_bytes"] > 0
    for change, cause in (({"version": 2}, "newer"), ({"bytes_per_second": 0}, "out of range")):
        path.write_text(json.dumps(figures | change))
        assert cause in refusal_of("estimate", "--model", config(), "--gpu", path)
