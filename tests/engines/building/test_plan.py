"""What TensorRT-RTX plans to run in each profile: what it copies, what it fuses, and its scratch memory."""

import shutil

import pytest
from support import tiny
from support.plan import build_plans, bytes_moved

from specdec.engines.bundle import Bundle
from specdec.export import export

pytest.importorskip("tensorrt_rtx")

LIMITS = {"max_source_length": 1024, "max_batch_size": 32, "draft_lengths": [4, 16], "engines": "none"}


def save_model(folder, layers):
    """Give it BART's heads and lengths, so that its KV caches outweigh the rest as they do in BART."""
    heads = {"encoder_attention_heads": 4, "decoder_attention_heads": 4}
    depth = {"encoder_layers": layers, "decoder_layers": layers}
    model = tiny.make_model("bart", d_model=256, max_position_embeddings=1024, **heads, **depth)
    return tiny.save(model, "bart", folder)


def copied(kernels):
    return [cache.cache for kernel in kernels for cache in kernel.copied_caches]


@pytest.mark.parametrize(
    ("precision", "capability", "weights", "layers"),
    [  # a build's time grows with the layers, so only one case has two
        ("fp16", "8.9", "Half", 2),
        ("fp16", "12.0", "Half", 1),
        ("bf16", "8.0", "BFloat16", 1),
        ("int8", "8.6", "Int8", 1),
    ],
)
def test_a_wide_step_costs_little_more_than_a_plain_one(tmp_path, caplog, precision, capability, weights, layers):
    path = export(save_model(tmp_path / "model", layers), tmp_path / "bundle", precision=precision, **LIMITS)
    engines, plans = build_plans(path, capability)
    plain, *wide = plans["verifier"]
    assert copied(plain) == []
    for kernels in wide:
        assert copied(kernels) == ["self"] * 2 * layers
        assert all("Slic" in kernel.name for kernel in kernels if kernel.copied_caches)  # only the filled part
    for kernels in plans["verifier"]:
        assert sum(kernel.is_attention for kernel in kernels) == 2 * layers
    for kernels in plans["encoder"]:
        assert sum(kernel.is_attention for kernel in kernels) == layers
    for kernels in (*plans["verifier"], *plans["encoder"]):  # asking for fp32 sums has widened no weight
        matrices = [t for k in kernels if k.is_product for t in k.constants if min(t.shape[-2:]) > 1 < len(t.shape)]
        assert {matrix.dtype for matrix in matrices} == {weights}
    # The advice to use fp16 is given exactly where whole matrices are dequantized.
    dequantizes = any(kernel.dequantizes_a_matrix for kernels in plans["verifier"] for kernel in kernels)
    assert dequantizes == (precision == "int8") == ("--precision fp16" in caplog.text)

    graph = Bundle.open(path).manifest.graphs["verifier"]
    axes = {"batch": 32, "source": 1024, "edits": 16}
    a_cross_cache = 32 * 1024 * 256 * 2
    plain_bytes = bytes_moved(plain, graph, axes | {"width": 1, "filled": 64})
    assert 2 * layers * a_cross_cache < plain_bytes < 1.2 * 2 * layers * a_cross_cache
    assert bytes_moved(wide[0], graph, axes | {"width": 5, "filled": 96}) < 1.4 * plain_bytes
    for engine in engines.engines.values():
        assert len(engine.scratch_bytes) == len(engine.profiles)
        assert max(engine.scratch_bytes) < 2 * a_cross_cache


def test_a_drafted_step_of_t5_smalls_layers_has_at_most_a_fifth_more_kernels_than_a_plain_one(tmp_path):
    sizes = {"d_model": 256, "d_kv": 64, "num_heads": 4, "num_layers": 1, "num_decoder_layers": 6}
    folder = tiny.save(tiny.make_model("t5", **sizes), "t5", tmp_path / "model")
    bundle = export(folder, tmp_path / "bundle", precision="fp16", draft_lengths=[4], engines="none")
    _, plans = build_plans(bundle, graphs=["verifier"])
    plain, wide = map(len, plans["verifier"])
    assert plain <= 86 and wide <= 1.2 * plain


def test_the_plan_shows_the_copies_of_format_1(tmp_path):
    """This shows that the tests of copies can fail, and that a bundle of format 1 still builds."""
    shutil.unpack_archive(tiny.__file__.replace("support/tiny.py", "release/format_1.tar.xz"), tmp_path, filter="data")
    _, plans = build_plans(tmp_path / "bundles/int8")
    assert "cross" in copied(plans["verifier"][1])


@pytest.mark.parametrize(
    ("design", "graphs"),
    [  # each leaves out the graphs that an earlier case builds too
        ("attached", ["encoder", "verifier", "ranking", "drafter"]),
        ("heads", ["drafter"]),
        ("independent", ["drafter_encoder", "drafter"]),
        ("autoregressive", ["verifier", "drafter_encoder", "drafter"]),
        ("shared encoder", ["encoder", "drafter"]),
        ("block", ["encoder", "verifier", "drafter_encoder", "drafter"]),
    ],
)
def test_every_drafter_builds_for_a_t4_and_copies_no_cross_cache(designs, tmp_path, design, graphs):
    _, plans = build_plans(shutil.copytree(designs(design, "fp16"), tmp_path / "bundle"), "T4", graphs)
    for kernels in (*plans.get("verifier", ()), *plans["drafter"]):
        crossing = {cache.name for kernel in kernels for cache in kernel.copied_caches if "cross" in cache.cache}
        # The block design also attends to the source's embeddings, with one head that is too wide to be fused.
        assert crossing <= ({"drafter_cross.key.2", "drafter_cross.value.2"} if design == "block" else set())
    assert any(kernel.is_attention for kernel in plans["drafter"][1]) == (design != "heads")
