"""Files that must not be imported as they stand: altered weights, other formats, huge shapes."""

import json
import math
import shutil
import tracemalloc
import zipfile
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn.utils import parametrizations, parametrize, prune

from attention_core import InputError
from victim_server import import_model
from victim_server.importing import import_block

SAVED = Path(__file__).parent.parent / "fixtures/torch/layers"
PARTS = ("readout", "attention", "layer")
ALTERED = "pruning, a parametrization, quantisation or an adapter"


def beside(suffix, shape):
    return lambda module, name: module.register_buffer(name + suffix, torch.ones(shape))


ALTERATIONS = {
    "pruned": partial(prune.l1_unstructured, amount=0.5),
    "normed": parametrizations.weight_norm,
    "parametrized": lambda *at: parametrize.register_parametrization(*at, torch.nn.Tanh()),
    "scaled": beside("_scale", 1),
    "adapted": beside("_lora_A", (8, 8)),
}


def saved(tensors, folder):
    save_file({k: v.clone() for k, v in tensors.items()}, folder / "module.safetensors")
    return folder / "module.safetensors"


@pytest.mark.parametrize("how", ALTERATIONS)
@pytest.mark.parametrize("name", ["in_proj_bias", "in_proj_weight", "out_proj.bias"])
def test_an_altered_block_is_refused(how, name, tmp_path):
    layer = torch.nn.TransformerEncoderLayer(8, 2, 12)
    module, _, tensor = name.rpartition(".")
    ALTERATIONS[how](layer.self_attn.get_submodule(module), tensor)
    for root in (layer.self_attn, layer, torch.nn.Sequential(layer)):
        for part in PARTS[: 2 if root is layer.self_attn else 3]:
            with pytest.raises(InputError, match=ALTERED):
                import_model(saved(root.state_dict(), tmp_path), 2, part=part)


@pytest.mark.parametrize("how", ALTERATIONS)
def test_an_altered_feed_forward_part_stops_only_the_layer(how, tmp_path):
    layer = torch.nn.TransformerEncoderLayer(8, 2, 12)
    ALTERATIONS[how](layer.linear1, "bias")
    file = saved(layer.state_dict(), tmp_path)
    assert import_model(file, 2, part="attention").dim == 8
    with pytest.raises(InputError, match=ALTERED):
        import_model(file, 2, part="layer")


@pytest.mark.parametrize("how", ALTERATIONS)
@pytest.mark.parametrize("name", ["weight", "bias"])
def test_an_altered_read_out_or_head_is_refused(how, name, tmp_path):
    parts = {"body": torch.nn.TransformerEncoderLayer(8, 2, 12), "readout": torch.nn.Linear(8, 1)}
    ALTERATIONS[how](parts["readout"], name)
    file = saved(torch.nn.ModuleDict(parts).state_dict(), tmp_path)
    for options in (
        {},
        {"readout": "readout.weight"},
        {"part": "layer", "readout": "readout"},
        {"part": "attention", "architecture": {"dim": 8, "heads": 2, "outputs": 1}},
    ):
        with pytest.raises(InputError, match=ALTERED):
            import_model(file, 2, **options)


@pytest.mark.parametrize(
    ("prefix", "extra", "cause"),
    [
        ("", {"q_norm.weight": (8,)}, "no tensor like 'q_norm.weight'"),
        ("", {"temperature": ()}, "no tensor like 'temperature'"),
        ("", {"out_proj.down.weight": (2, 8)}, "no tensor like"),
        ("a.", {"readout_orig": (8,), "readout_mask": (8,)}, ALTERED),
        ("a.", {"parametrizations.readout.original": (8,)}, ALTERED),
        ("a.", {"readout.base_layer.weight": (1, 8), "readout.lora_A.weight": (2, 8)}, ALTERED),
        ("a.", {"readout.weight": (1, 8), "readout.gain": (1,)}, "no plain linear layer"),
    ],
)
def test_no_tensor_beside_a_block_or_a_read_out_is_dropped(prefix, extra, cause, tmp_path):
    tensors = torch.nn.MultiheadAttention(8, 2).state_dict(prefix=prefix)
    with pytest.raises(InputError, match=cause):
        import_model(saved(tensors | {k: torch.ones(v) for k, v in extra.items()}, tmp_path), 2)


def test_a_folder_with_an_adapter_is_refused(tmp_path):
    shutil.copytree(SAVED / "gpt2", tmp_path, dirs_exist_ok=True)
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(InputError, match="has an adapter"):
        import_model(tmp_path, layer="1")


def test_old_shards_give_way_to_a_whole_file(tmp_path):
    shutil.copytree(SAVED / "bert", tmp_path, dirs_exist_ok=True)
    shutil.copytree(SAVED / "gpt2", tmp_path, dirs_exist_ok=True)
    assert "GPT-2 block" in import_block(tmp_path, None, "1", None).summary


def test_a_tensor_that_the_index_forgot_is_not_taken_for_zero(tmp_path):
    shutil.copytree(SAVED / "bert", tmp_path, dirs_exist_ok=True)
    index = json.loads((path := tmp_path / "model.safetensors.index.json").read_text())
    del index["weight_map"]["encoder.layer.1.attention.self.query.bias"]
    path.write_text(json.dumps(index))
    with pytest.raises(InputError, match=r"query\.bias', which its index does not list"):
        import_model(tmp_path, layer="1")


def test_a_scale_by_depth_needs_the_layers_number(tmp_path):
    tensors = load_file(SAVED / "gpt2/model.safetensors")
    block = {k.removeprefix("h.1."): v for k, v in tensors.items() if k.startswith("h.1.")}
    save_file(block, tmp_path / "model.safetensors")
    shutil.copy(SAVED / "gpt2/config.json", tmp_path)
    with pytest.raises(InputError, match="layer's number"):
        import_model(tmp_path)


def test_one_row_of_a_bfloat16_read_out(tmp_path):
    tensors = torch.nn.MultiheadAttention(8, 2).state_dict()
    rows = torch.randn(3, 8).bfloat16()
    file = saved(tensors | {"rows.weight": rows, "last": rows[2]}, tmp_path)
    a, b = (import_model(file, 2, readout=name) for name in ("rows[2]", "last"))
    assert (a.v - b.v).is_zero()


def archive(path, member):
    with zipfile.ZipFile(path, "w") as file:
        file.writestr(member, "never read")


@pytest.mark.parametrize(
    ("name", "member", "cause"),
    [
        ("model.onnx", "", "an ONNX model"),
        ("model.pt2", "", "a torch.export program"),
        ("model.pt", "model/archive_format", "a torch.export program"),
        ("model.pt", "model/constants.pkl", "a TorchScript program"),
        ("model", "model/constants.pkl", "a TorchScript program"),
        ("config.json", "", "model_type is 'patchtst'"),
    ],
)
def test_another_kind_of_model_is_sent_to_the_audit(name, member, cause, tmp_path):
    if member:
        archive(tmp_path / name, member)
    else:
        (tmp_path / name).write_text('{"model_type": "patchtst"}')
    hint = r"audited as a whole with `extractor audit`, from an ONNX export or as FILE\.py:FUNCTION"
    for source in (tmp_path, tmp_path / name)[: 1 if name == "config.json" else 2]:
        with pytest.raises(InputError, match=rf"\A.*{cause}.*{hint}\Z"):
            import_model(source)


def header_only(path, shapes, sparse):
    """A sparse file is valid, and takes no room on the disk."""
    header, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        header[name] = {"dtype": "F16", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end * sparse)
    return path


@pytest.mark.parametrize(
    ("dim", "sparse", "options", "limit"),
    [
        (10**9, False, {}, "50,000,000"),
        (10**30, False, {}, "50,000,000"),
        (8000, True, {}, "50,000,000"),
        (4000, True, {}, "50,000,000"),
        (4000, True, {"part": "attention"}, "50,000,000"),
        (2000, True, {"heads": 2000}, "100,000,000"),
        (
            8,
            True,
            {"part": "layer", "architecture": {"dim": 8, "heads": 2, "ffn": 1e9}},
            "50,000,000",
        ),
    ],
)
def test_a_huge_shape_is_refused_before_memory_is_spent(dim, sparse, options, limit, tmp_path):
    shapes = {"in_proj_weight": (3 * dim, dim), "out_proj.weight": (dim, dim)}
    file = header_only(tmp_path / "huge.safetensors", shapes, sparse)
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=limit):
            import_model(file, **{"heads": 2} | options)
        assert tracemalloc.get_traced_memory()[1] < 5e6
    finally:
        tracemalloc.stop()
