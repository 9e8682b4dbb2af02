import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
import transformers
from helpers import assert_same, relative_error
from safetensors.torch import load_file, save_file
from torch import nn

from comfy_int8 import (
    CheckpointError,
    Int8Linear,
    TensorWiseINT8Layout,
    load_model,
    quantize_model,
    save_model,
)
from comfy_int8.cli import main


def mlp():
    return nn.Sequential(nn.Linear(256, 192), nn.GELU(), nn.Linear(192, 10, bias=False))


def count_int8(model):
    return sum(isinstance(module, Int8Linear) for module in model.modules())


@pytest.fixture
def layer():
    return Int8Linear.from_linear(nn.Linear(256, 32))


@pytest.mark.parametrize(
    ("cast", "dtype"),
    [
        (lambda m: m.half(), torch.float16),
        (lambda m: m.to("cpu", torch.bfloat16), torch.bfloat16),
        (lambda m: m.type(torch.float16), torch.float16),
        (lambda m: m.double().half().float(), torch.float32),
    ],
)
def test_casts_leave_codes_and_scales_alone(layer, cast, dtype):
    other = cast(copy.deepcopy(layer))
    assert_same((other.codes, other.weight_scale), (layer.codes, layer.weight_scale))
    assert (
        other.bias.dtype == other.weight.dtype == other(torch.ones(256, dtype=dtype)).dtype == dtype
    )


def test_moves_to_another_device(layer):
    layer.to("meta", torch.float16)
    assert layer.weight_scale.dtype == torch.float32
    assert layer(torch.ones(3, 256, device="meta")).shape == (3, 32)


def test_autocast(layer):
    x = torch.randn(3, 256)
    with torch.autocast("cpu", torch.bfloat16):
        y = layer(x)
    assert_same(y, layer(x).bfloat16())


@pytest.mark.parametrize(
    "layout",
    [TensorWiseINT8Layout(16), TensorWiseINT8Layout(0, 64), TensorWiseINT8Layout(64, 0, True)],
)
def test_copies_and_state_dicts_carry_the_whole_layout(layout):
    layer, x = Int8Linear.from_linear(nn.Linear(256, 32), layout), torch.randn(3, 256)
    state = layer.state_dict()
    assert set(state) == {"weight", "weight_scale", "comfy_quant", "bias"}
    assert state["weight"].dtype == torch.int8
    filled, assigned = Int8Linear(256, 32), Int8Linear(256, 32, device="meta")
    filled.load_state_dict(state)
    assigned.load_state_dict(state, assign=True)
    assert filled.codes.data_ptr() != layer.codes.data_ptr()
    for other in (filled, assigned, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert other.layout == layout
        assert_same(other(x), layer(x))


def test_a_float_or_unmarked_state_dict_is_refused(layer):
    with pytest.raises(RuntimeError, match="the layer is INT8"):
        layer.load_state_dict(nn.Linear(256, 32).state_dict())
    with pytest.raises(RuntimeError, match="no comfy_quant marker"):
        layer.load_state_dict({"weight": layer.codes, "weight_scale": layer.weight_scale}, False)


def test_a_parent_that_uses_the_weight_sees_floats(layer):
    x = torch.randn(3, 256)
    assert_same(F.linear(x.to(layer.weight.dtype), layer.weight, layer.bias), layer(x))
    assert_same(x @ layer.weight[:5].T, x @ layer.dequantize()[:5].T)
    for weight in (layer.weight, layer.weight.data):
        with pytest.raises(RuntimeError, match="read-only"):
            weight.add_(1)


@pytest.mark.parametrize("bits", [4, 8])
def test_compiles_and_exports(bits):
    model, x = quantize_model(mlp(), bits=bits), torch.randn(5, 256)
    assert_same(torch.compile(model, fullgraph=True, backend="aot_eager")(x), model(x))
    assert_same(torch.export.export(model, (x,)).module()(x), model(x))


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no torch.jit.script")
@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("bits", [4, 6, 8])
def test_scripts(bits):
    model, x = quantize_model(mlp(), bits=bits), torch.randn(5, 256)
    assert_same(torch.jit.script(model)(x), model(x))


def transformer():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 4, 256, batch_first=True), 2)


def t5():
    config = transformers.T5Config(
        vocab_size=50,
        d_model=64,
        d_ff=128,
        d_kv=16,
        num_heads=4,
        num_layers=1,
        feed_forward_proj="gated-gelu",
    )
    return transformers.T5ForConditionalGeneration(config)


def llama():
    config = transformers.LlamaConfig(
        vocab_size=50,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=1,
        num_attention_heads=4,
        tie_word_embeddings=True,
    )
    return transformers.LlamaForCausalLM(config)


def bert():
    sizes = {
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 1,
        "num_attention_heads": 4,
    }
    return transformers.BertModel(transformers.BertConfig(vocab_size=50, **sizes))


IDS = torch.arange(24).view(2, 12)
FEATURES, PADDING = torch.randn(2, 12, 256), IDS > 20
MODELS = {
    "mlp": (mlp, lambda m: m(FEATURES), 2),
    "transformer": (transformer, lambda m: m(FEATURES[..., :64], None, PADDING)[~PADDING], 4),
    "t5": (t5, lambda m: m(IDS, decoder_input_ids=IDS).logits, 18),
    "bert": (bert, lambda m: m(IDS).last_hidden_state, 6),
    "llama": (llama, lambda m: m(IDS).logits, 7),
}


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_quantise_save_and_load(tmp_path, name):
    make, call, layers = MODELS[name]
    model, path = make().eval(), tmp_path / "model.safetensors"
    before = call(model)
    assert quantize_model(model) is model
    assert count_int8(model) == layers
    assert 0 < relative_error(call(model), before) < 0.04
    save_model(model, path)
    for fresh in (make().eval(), quantize_model(make().eval(), convrot_groupsize=4)):
        assert load_model(fresh, path) is fresh
        assert_same(call(fresh), call(model))
    save_model(fresh, path)  # over the very file that it maps
    assert_same(call(fresh), call(load_model(make().eval(), path)))


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_a_converted_file_fills_a_model_on_the_meta_device(tmp_path, name):
    make, call, layers = MODELS[name]
    model, paths = make().eval(), [str(tmp_path / f"{n}.safetensors") for n in "ab"]
    save_model(model, paths[0])
    assert main(["quantize", *paths]) == 0
    with torch.device("meta"):
        fresh = make().eval()
    load_model(fresh, paths[1])
    assert count_int8(fresh) == layers
    assert len(list(fresh.parameters())) == len(list(model.parameters())) - layers  # ties hold
    assert relative_error(call(fresh), call(model)) < 0.04


def test_tied_hooked_and_custom_layers_stay_and_shared_ones_stay_shared(tmp_path):
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    def make():
        first, tied, hooked, shared = (nn.Linear(64, 64) for _ in range(4))
        tied.weight = first.weight
        hooked.register_forward_hook(lambda *call: -call[-1])
        return nn.Sequential(first, tied, hooked, Doubled(64, 64), shared, shared)

    model, x = quantize_model(make()), torch.randn(64)
    save_model(model, tmp_path / "model.safetensors")
    for one in (model, load_model(make(), tmp_path / "model.safetensors")):
        assert [isinstance(layer, Int8Linear) for layer in one] == [False] * 4 + [True] * 2
        assert one[4] is one[5]
        assert_same(one(x), model(x))


def test_quantising_nothing_or_a_faulty_weight_changes_nothing():
    with pytest.raises(ValueError, match="nothing to quantise"):
        quantize_model(nn.Sequential(nn.Linear(10, 10)))
    model = mlp()
    model[2].weight.data[0, 0] = torch.nan
    with pytest.raises(ValueError, match=r"2\.weight: it holds NaN"):
        quantize_model(model)
    assert count_int8(model) == 0


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"0.bias": None}, r"0\.bias: this tensor is missing"),
        ({"0.bias": torch.zeros(7)}, r"0\.bias: its shape is \[7\], and the model needs \[192\]"),
        ({"0.bias": torch.zeros(192, dtype=torch.int8)}, r"0\.bias: it is torch.int8"),
        ({"2.bias": torch.zeros(10)}, r"2\.bias: the model has no such tensor"),
        ({"2.comfy_quant": None}, r"2\.weight: it is int8 but has no comfy_quant marker"),
    ],
)
def test_a_file_that_does_not_fit_leaves_the_model_unchanged(tmp_path, changes, cause):
    save_model(quantize_model(mlp()), tmp_path / "good.safetensors")
    tensors = load_file(tmp_path / "good.safetensors") | changes
    save_file({n: t for n, t in tensors.items() if t is not None}, tmp_path / "bad.safetensors")
    model = mlp()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(CheckpointError, match=cause):
        load_model(model, tmp_path / "bad.safetensors")
    assert_same(model.state_dict(), before)


def test_an_int8_embedding_is_dequantised(tmp_path, layer):
    layer.bias = None
    save_model(layer, tmp_path / "table.safetensors")
    table = load_model(nn.Embedding(32, 256), tmp_path / "table.safetensors")
    assert_same(table.weight.data, layer.dequantize())


def test_a_buffer_that_nothing_can_fill_is_named(tmp_path):
    save_model(mlp(), tmp_path / "model.safetensors")
    with torch.device("meta"):
        model = mlp()
        model[1].register_buffer("table", torch.ones(3), persistent=False)
    with pytest.raises(ValueError, match=r"1\.table is on the meta device"):
        load_model(model, tmp_path / "model.safetensors")


def test_compiled_models_and_old_names(tmp_path):
    model, path = quantize_model(bert().eval()), tmp_path / "model.safetensors"
    save_model(torch.compile(model), path)
    old = {n.replace("Norm.weight", "Norm.gamma"): t.clone() for n, t in load_file(path).items()}
    save_file(old, path)
    fresh = bert().eval()
    load_model(torch.compile(fresh), path)
    assert_same(fresh(IDS).last_hidden_state, model(IDS).last_hidden_state)
