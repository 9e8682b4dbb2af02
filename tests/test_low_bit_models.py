"""Whole models with fewer bits, and with quantised embeddings."""

import copy
import shutil

import pytest
import torch
import transformers
from helpers import assert_same, relative_error
from random_decoders import surface
from torch import nn

import comfy_int8
from comfy_int8 import BreezeTTS, Int8Embedding, Int8Linear, load_model, quantize_model, save_model
from comfy_int8.checkpoint import Recipe, convert, open_checkpoint
from comfy_int8.models.transformer import Transformer

IDS = torch.tensor([[1, 5, 99, 5]])


def llama(tied=True):
    config = transformers.LlamaConfig(
        vocab_size=100,
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=2,
        tie_word_embeddings=tied,
    )
    return transformers.LlamaForCausalLM(config).eval()


def dequantized(model):
    plain = llama(tied=False)
    for name, tensor in plain.named_parameters():
        tensor.data = model.get_submodule(name.removesuffix(".weight")).weight + 0
    return plain


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("bits", [3, 4, 8, {"*": 5, "mlp": 6, "embed_tokens": 4}])
def test_a_language_model_is_saved_and_loaded(tmp_path, bits, tied):
    model, path = (
        quantize_model(llama(tied), bits=bits, embeddings=True),
        tmp_path / "m.safetensors",
    )
    expected = model(IDS).logits
    assert relative_error(expected, dequantized(model)(IDS).logits) < 0.03
    save_model(model, path)
    assert ("lm_head.weight" in open_checkpoint(path).entries) != tied
    with torch.device("meta"):
        empty = llama(tied)
    for fresh in (llama(tied), empty, quantize_model(llama(tied), bits=6, embeddings=True)):
        again = load_model(fresh, path)
        assert (type(again.model.embed_tokens), type(again.lm_head)) == (Int8Embedding, Int8Linear)
        assert (again.lm_head.codes is again.model.embed_tokens.codes) == tied
        assert_same(again(IDS).logits, expected)
    other = quantize_model(llama(tied), embeddings=True)
    other.load_state_dict(copy.deepcopy(model).state_dict())
    assert_same(other(IDS).logits, expected)


@pytest.mark.parametrize("options", [{}, {"embeddings": True, "exclude": "lm_head"}])
def test_a_tied_pair_stays_float_together(options):
    model = quantize_model(llama(), bits=4, **options)
    assert model.lm_head.weight is model.model.embed_tokens.weight


def test_casts_keep_the_tables_and_an_embedding_checks_its_indices():
    model = quantize_model(llama(), bits={"*": 3, "embed_tokens": 4}, embeddings=True)
    table, before = model.model.embed_tokens, model.model.embed_tokens(IDS)
    assert_same(table.bfloat16()(IDS), before.bfloat16())
    assert_same(table.float()(IDS), table.weight[IDS])
    assert_same(torch.compile(table, fullgraph=True, backend="aot_eager")(IDS), before)
    for index in (-1, 100):
        with pytest.raises(IndexError):
            table(torch.tensor([index]))


def test_an_embedding_that_changes_its_rows_stays_float():
    model = nn.ModuleDict({"wte": nn.Embedding(9, 64, max_norm=1), "fc": nn.Linear(64, 4)})
    assert type(quantize_model(model, embeddings=True)["wte"]) is nn.Embedding


def test_breeze_with_a_width_for_each_part(native, tiny_breeze, tmp_path):
    folder = shutil.copytree(tiny_breeze, tmp_path / "copy")
    bits = {"*": 4, "depth_decoder.model.layers": 6, "backbone_model.*.down_proj": 8}
    bits |= {"text_encoder": 3}
    file = folder / "a-smaller.safetensors"
    convert(open_checkpoint(folder / "model.safetensors"), file, Recipe(bits=bits))
    assert BreezeTTS.load(folder, "cpu").network.backbone.layers[0].gate_up.operands()[0].bits == 8
    convert(open_checkpoint(file), file := folder / "b.safetensors", Recipe(embeddings=True))
    logits = []
    for precision in ("float", "stored"):
        tts = BreezeTTS.load(file, "cpu", precision)
        state = tts.network.advance(tts.network.embed_segment((2, 9, 300))[None], None, 0)
        logits.append(tts.network.depth(state.expand(1, 2, -1), None, 0))
    assert 0 < relative_error(*logits) < 0.06
    stack, x = tts.network.backbone, state.expand(1, 3, -1)
    with torch.profiler.profile() as profile:
        y = stack(x)
    assert "int8::_gated_layers" in {event.name for event in profile.events()}
    assert_same(y, Transformer.bound(stack, stack.new_cache(1, 3))(x, torch.tensor([0])))
    ids = torch.tensor([3, 0])
    assert tts.network.table.codes.dtype == torch.int8
    assert_same(tts.network.table(ids, 5), tts.network.table(ids + 5))
    assert tts.speak("Hi.", max_frames=3).waveform.isfinite().all()


@pytest.mark.parametrize("bits", [3, 4, 5, 6])
def test_the_decoders(tiny_sam3d, tiny_same_s, tmp_path, bits):
    voxels, latent = surface(200), torch.randn(1, 256, 3)
    for source, kind, run in (
        (
            tiny_sam3d,
            comfy_int8.Sam3dGaussianDecoder,
            lambda m: m(comfy_int8.StructuredLatent.checked(*voxels)),
        ),
        (tiny_same_s, comfy_int8.SameSDecoder, lambda m: m.decode(latent)),
    ):
        file = tmp_path / f"{kind.__name__}.safetensors"
        written = convert(open_checkpoint(source), file, Recipe(bits=bits))
        assert {layer.layout.bits for layer in written.int8_layers().values()} == {bits}
        assert (
            0
            < relative_error(*(run(kind.load(file, "cpu", p)) for p in ("stored", "float")))
            < 0.05
        )
