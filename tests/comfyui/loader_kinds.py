"""Every kind of file that stock ComfyUI loads and that has linear layers. It runs in ComfyUI's Python.

Each function yields (name, make, load): `make()` gives a float state dict under the names of the
published files, and `load(state)` hands one to the stock loader and returns the module.
"""

import json
from functools import partial
from pathlib import Path
from unittest import mock

import comfy.audio_encoders.audio_encoders as audio_encoders
import comfy.bg_removal_model
import comfy.cldm.cldm
import comfy.clip_vision
import comfy.controlnet
import comfy.gligen
import comfy.model_detection as detection
import comfy.ops
import comfy.sd
import comfy.supported_models
import comfy.text_encoders as encoders
import comfy.utils
import torch
from comfy import ldm
from comfy_extras import nodes_model_patch, nodes_photomaker, nodes_upscale_model
from hollow import tensor
from spandrel.architectures import HAT, SwinIR, Uformer

OPERATIONS = {"operations": comfy.ops.manual_cast}


def seeds(text):
    """Tensors from words such as `img_in.weight:3072,64`, where the default shape is [128]."""
    pairs = (word.partition(":")[::2] for word in text.split())
    return {name: tensor(*map(int, (shape or "128").split(","))) for name, shape in pairs}


def prefixed(prefix, state):
    return {prefix + name: value for name, value in state.items()}


def through_file(load):
    """For a loader that insists on a path."""

    def from_state(state):
        def read(*_, return_metadata=False, **__):
            return (state, {}) if return_metadata else state

        with (
            mock.patch("comfy.utils.load_torch_file", read),
            mock.patch("folder_paths.get_full_path_or_raise"),
        ):
            return load("file")

    return from_state


UNET = {"image_size": 32, "in_channels": 4, "out_channels": 4, "use_spatial_transformer": True}
UNET |= {"legacy": False, "use_temporal_resblock": False, "use_temporal_attention": False}
SD15 = UNET | {
    "num_res_blocks": [2] * 4,
    "channel_mult": [1, 2, 4, 4],
    "transformer_depth_middle": 1,
}
SD15 |= {"transformer_depth": [1] * 6 + [0] * 2, "transformer_depth_output": [1] * 9 + [0] * 3}
SDXL = UNET | {"num_res_blocks": [2] * 3, "channel_mult": [1, 2, 4], "transformer_depth_middle": 10}
SDXL |= {"transformer_depth_output": [0] * 3 + [2] * 3 + [10] * 3, "num_classes": "sequential"}
# Settings that a family's class leaves to its files; or tensors from which ComfyUI works them out.
FLUX = "double_blocks.0.img_attn.norm.key_norm.weight single_blocks.0.x txt_in.weight:3072,4096 "
COSMOS = "blocks.0.mlp.layer1.weight x_embedder.proj.1.weight:2048,68 "
HUNYUAN = (
    "txt_in.individual_token_refiner.blocks.0.norm1.weight double_blocks.0.x single_blocks.0.x "
)
HUNYUAN += "txt_in.input_embedder.weight:3072,4096 img_in.proj.weight:3072,16,1,2,2 "
HUNYUAN += "final_layer.linear.weight:64,3072 "
LUMINA = "noise_refiner.0.attention.k_norm.weight layers.0.x "
DIFFUSION = {
    "SD15": SD15,
    "SDXL": SDXL,
    "SVD_img2vid": SD15
    | {
        "num_classes": "sequential",
        "video_kernel_size": [3, 1, 1],
        "merge_strategy": "fixed",
        "use_spatial_context": True,
    },
    "Flux": FLUX
    + "img_in.weight:3072,64 guidance_in.in_layer.weight vector_in.in_layer.weight:3072,768",
    "Flux2": FLUX + "img_in.weight:3072,128 double_stream_modulation_img.lin.weight",
    "Chroma": FLUX + "distilled_guidance_layer.norms.0.weight",
    "HunyuanVideo": HUNYUAN + "vector_in.x",
    "HunyuanVideo15": HUNYUAN
    + "vision_in.proj.0.weight:1152 byt5_in.fc1.weight cond_type_embedding.weight",
    "GenmoMochi": "t5_yproj.weight",
    "CosmosT2V": "blocks.block0.blocks.0.block.attn.to_q.0.weight:4096,4096 "
    "x_embedder.proj.1.weight:4096,68",
    "CosmosT2IPredict2": COSMOS,
    "Anima": COSMOS + "llm_adapter.blocks.0.cross_attn.q_proj.weight",
    "Lumina2": LUMINA + "cap_embedder.1.weight:2304,2304",
    "ZImage": LUMINA + "cap_embedder.1.weight:3840,2560",
    "HiDream": "caption_projection.0.linear.weight",
    "ACEStep": "genre_embedder.weight",
    "Omnigen2": "time_caption_embed.timestep_embedder.linear_1.bias",
    "SeedVR2": "blocks.31.mlp.all.proj_in_gate.weight",
}
# The families whose other members differ from one above only in their sizes.
ALIKE = (
    "SD SV3D Lotus Stable_Zero123 SSD1B KOALA Segmind Flux LongCat Chroma HunyuanVideo HunyuanImage "
    "Cosmos ZImage Kandinsky5Image"
)


def diffusion_state(name):
    family, given = getattr(comfy.supported_models, name), DIFFUSION.get(name, {})
    if name.startswith("StableAudio"):
        return stable_audio_state(name)
    settings = (
        detection.detect_unet_config(seeds(given), "")
        if isinstance(given, str)
        else given | family.unet_config
    )
    config = family(settings)
    config.set_inference_dtype(torch.float32, None)
    state = config.get_model({}, "").diffusion_model.state_dict()
    return published_pixel_dit(state) if name in ("PixelDiTT2I", "PiD") else state


def stable_audio_state(name):
    third = name.endswith("3")
    model = ldm.audio.dit.AudioDiffusionTransformer(
        depth=2,
        **({"global_cond_shared_embed": True, "global_cond_type": "adaLN"} if third else {}),
        **OPERATIONS,
    )
    number = ldm.audio.embedders.NumberConditioner(768).state_dict()
    return (
        prefixed("model.model.", model.state_dict())
        | prefixed("conditioner.conditioners.seconds_start.", number)
        | prefixed("conditioner.conditioners.seconds_total.", number)
        | prefixed("pretransform.model.", ldm.audio.autoencoder.AudioOobleckVAE().state_dict())
    )


def published_pixel_dit(state):
    """Its files have one layer where ComfyUI has two."""
    return {
        "core." * ("lq_proj.latent_proj.0.weight" not in state)
        + name.replace("modulation_msa", "modulation.0"): torch.cat(
            [value] * (1 + ("_msa" in name))
        )
        if value.dim()
        else value
        for name, value in state.items()
        if "modulation_mlp" not in name
    }


def load_diffusion(state):
    if any(name.startswith("conditioner.") for name in state):
        return comfy.sd.load_state_dict_guess_config(state, output_clip=False)[0].model
    return comfy.sd.load_diffusion_model_state_dict(state).model


def diffusion_models():
    for family in comfy.supported_models.models:
        name = family.__name__
        if name in DIFFUSION or name == "SD3" or not name.startswith(tuple(ALIKE.split())):
            yield name, partial(diffusion_state, name), load_diffusion
    for name, prefix in (
        ("SDXL", "model.diffusion_model."),
        ("Anima", "net."),
        ("Hunyuan3Dv2", "model."),
    ):
        yield (
            prefix + name,
            lambda n=name, p=prefix: prefixed(p, diffusion_state(n)),
            load_diffusion,
        )


def with_diffusers_names(state, names):
    renamed = {}
    for name, target in names.items():
        own, part = (target, None) if isinstance(target, str) else target[:2]
        flux2_only = name.startswith("single") and name.endswith(
            ("mlp_proj.weight", "to_out.weight")
        )
        if own in state and not flux2_only and "linear_in" not in name and "linear_out" not in name:
            renamed[name] = state[own].narrow(*part) if part else state[own]
    return renamed


def diffusers_models():
    utils, sd15 = comfy.utils, comfy.supported_models.SD15.unet_config
    for name, names in {
        "Flux": utils.flux_to_diffusers(
            {"depth": 1, "depth_single_blocks": 1, "hidden_size": 3072}
        ),
        "SD3": utils.mmdit_to_diffusers({"depth": 28, "num_blocks": 28}),
        "AuraFlow": utils.auraflow_to_diffusers({"n_double_layers": 4, "n_layers": 36}),
        "PixArtSigma": utils.pixart_to_diffusers({"depth": 28}),
        "ZImage": utils.z_image_to_diffusers({"n_layers": 1, "dim": 3840}),
        "SD15": utils.unet_to_diffusers(SD15 | sd15),
    }.items():
        yield (
            name,
            lambda n=name, m=names: with_diffusers_names(diffusion_state(n), m),
            load_diffusion,
        )


def configured(model, file):
    return partial(model, json.loads(next(Path("comfy").rglob(f"{file}.json")).read_bytes()))


def encoder_state(model):
    return model(torch.float32, "cpu", comfy.ops.manual_cast).state_dict()


def load_text_encoder(kind, companions, state):
    """Tokenizers are left out, since most need a file of their own."""
    stock = comfy.sd.CLIP

    def without_tokenizer(target, **options):
        target.tokenizer = mock.Mock()
        return stock(
            target, model_options={"initial_device": "cpu"}, state_dict=options["state_dict"]
        )

    with mock.patch("comfy.sd.CLIP", without_tokenizer):
        states = [state, *(encoder_state(model) for model in companions)]
        clip = comfy.sd.load_text_encoder_state_dicts(states, clip_type=comfy.sd.CLIPType[kind])
        return clip.cond_stage_model


def published_qwen(model):
    return {
        name.replace("model.", "model.language_model.").replace("visual.", "model.visual."): value
        for name, value in encoder_state(model).items()
    }


def text_encoders():
    t5, llama, gemma4 = partial(configured, encoders.t5.T5), encoders.llama, encoders.gemma4
    clip_l = configured(comfy.clip_model.CLIPTextModel, "sd1_clip_config")
    bert = configured(encoders.bert.BertModel, "hydit_clip")

    def plain(model):
        return partial(model, {})

    for name, model, kinds, *companions in [
        ("CLIP-L", clip_l, "STABLE_DIFFUSION"),
        ("T5-XXL", t5("t5_config_xxl"), "SD3 LTXV PIXART HIDREAM COGVIDEOX MOCHI"),
        ("T5-XXL", t5("t5_config_xxl"), "FLUX", clip_l),
        ("UMT5-XXL", t5("umt5_config_xxl"), "WAN"),
        ("old T5-XXL", t5("t5_old_config_xxl"), "COSMOS"),
        ("T5-XL", t5("t5_pile_config_xl"), "STABLE_DIFFUSION"),
        ("T5-base", t5("t5_config_base"), "STABLE_AUDIO"),
        ("UMT5-base", t5("umt5_config_base"), "ACE"),
        ("ByT5", t5("byt5_config_small_glyph"), "HUNYUAN_IMAGE", plain(llama.Qwen25_7BVLI)),
        ("BERT", bert, "HUNYUAN_DIT", t5("mt5_config_xl")),
        ("T5Gemma", plain(encoders.sa3.T5GemmaModel), "STABLE_AUDIO"),
        ("Jina CLIP", plain(encoders.jina_clip_2.XLMRobertaModel), "STABLE_DIFFUSION"),
        ("Llama 3", plain(llama.Llama2), "HUNYUAN_VIDEO", clip_l),
        ("Llama 3.1", partial(llama.Llama2, {"vocab_size": 128256}), "HIDREAM", clip_l),
        ("Mistral", plain(llama.Mistral3Small24B), "FLUX2"),
        ("Ministral", plain(llama.Ministral3_3B), "FLUX2"),
        ("Qwen2.5 3B", plain(llama.Qwen25_3B), "OMNIGEN2"),
        ("Qwen2.5 VL", plain(llama.Qwen25_7BVLI), "QWEN_IMAGE HUNYUAN_IMAGE LONGCAT_IMAGE"),
        ("Qwen2.5 VL", plain(llama.Qwen25_7BVLI), "KANDINSKY5", clip_l),
        ("Qwen3 0.6B", plain(llama.Qwen3_06B), "STABLE_DIFFUSION"),
        ("Qwen3 0.6B", plain(llama.Qwen3_06B_ACE15), "ACE", plain(llama.Qwen3_2B_ACE15_lm)),
        ("Qwen3 2B", plain(llama.Qwen3_2B_ACE15_lm), "ACE", plain(llama.Qwen3_06B_ACE15)),
        ("Ovis", plain(llama.Ovis25_2B), "OVIS"),
        ("Qwen3 4B", plain(llama.Qwen3_4B), "FLUX2 LUMINA2"),
        ("Qwen3 8B", plain(llama.Qwen3_8B), "FLUX2 IDEOGRAM4"),
        ("Gemma 2", plain(llama.Gemma2_2B), "LUMINA2 PIXELDIT"),
        ("Gemma 3 4B", plain(llama.Gemma3_4B_Vision), "LUMINA2"),
        (
            "Gemma 3 4B",
            plain(llama.Gemma3_4B),
            "NEWBIE",
            plain(encoders.jina_clip_2.XLMRobertaModel),
        ),
        ("Gemma 3 12B", plain(llama.Gemma3_12B), "STABLE_DIFFUSION"),
        ("Gemma 3 12B", plain(llama.Gemma3_12B), "LTXV", lambda *_: torch.nn.Module()),
        ("Gemma 4", plain(gemma4.Gemma4_E2B), "STABLE_DIFFUSION"),
        ("Gemma 4 12B", plain(gemma4.Gemma4_12B), "STABLE_DIFFUSION"),
        ("Qwen3.5", plain(encoders.qwen35.Qwen35), "STABLE_DIFFUSION"),
        ("Qwen3-VL", plain(encoders.qwen3vl.Qwen3VL), "STABLE_DIFFUSION IDEOGRAM4 BOOGU JOYIMAGE"),
    ]:
        make = published_qwen if name in ("Qwen3.5", "Qwen3-VL") else encoder_state
        for kind in kinds.split():
            yield (
                f"{name} as {kind}",
                partial(make, model),
                partial(load_text_encoder, kind, companions),
            )

    def first_ltx_2():
        connector = ldm.lightricks.embeddings_connector.Embeddings1DConnector(
            **OPERATIONS
        ).state_dict()
        state = seeds("text_embedding_projection.aggregate_embed.weight:3840,188160")
        state |= prefixed("model.diffusion_model.", diffusion_state("LTXV"))
        for kind in ("video", "audio"):
            state |= prefixed(f"model.diffusion_model.{kind}_embeddings_connector.", connector)
        return state

    gemma = [plain(llama.Gemma3_12B)]
    yield "LTX-2's connectors", first_ltx_2, partial(load_text_encoder, "LTXV", gemma)


def grown(load, text):
    """The state dict of the model that a loader builds from the tensors by which it knows the kind."""
    with mock.patch("torch.nn.Module.load_state_dict", return_value=([], [])):
        return seeds(text) | load(seeds(text)).state_dict()


def load_vae(state):
    return comfy.sd.VAE(state).first_stage_model


def autoencoders():
    for name, text in {
        "SVD": "decoder.mid.block_1.mix_factor:1",
        "Cascade A": "vquantizer.codebook.weight:8192,4",
        "SeedVR2": "decoder.up_blocks.2.upsamplers.0.upscale_conv.weight:1024,256,1,1,1",
        "Mage": "student.dconv_encoder.proj_out.weight:256,384,1,1",
        "LTX diffusion": "decoder.conv_in_x_t.weight decoder.conv_in.weight:128,128",
        "Mochi": "decoder.blocks.2.blocks.3.stack.5.weight",
        "CogVideoX": "decoder.conv_in.conv.weight:512,16,3,3,3 encoder.conv_out.conv.weight:32 "
        "decoder.mid_block.resnets.0.norm1.norm_layer.weight",
        "Hunyuan3D": "geo_decoder.cross_attn_decoder.ln_1.bias",
        "ACE-Step": "vocoder.backbone.channel_layers.0.0.bias",
        "SAME-L": "decoder.layers.3.transformers.0.pre_norm.alpha "
        "decoder.layers.3.transformers.11.self_attn.to_out.weight",
        "MiniMax video": "decoder.transformer_blocks.0.scale1 encoder.down.5.block.0.conv1.weight",
        "MiniMax audio": "pre_block.attn.zero_k_bias",
        "TripoSplat": "gs.base_offset_scale octree.out_proj.weight",
    }.items():
        yield name, partial(grown, load_vae, text), load_vae

    def diffusers():
        from huggingface_hub import hf_hub_download
        from safetensors.torch import load_file

        return load_file(
            hf_hub_download("stabilityai/sd-vae-ft-mse", "diffusion_pytorch_model.safetensors")
        )

    yield "diffusers' names", diffusers, load_vae


def load_controlnet(state):
    return comfy.controlnet.load_controlnet_state_dict(state).control_model


def controlnets():
    def unet():
        settings = comfy.supported_models.SD15(
            SD15 | comfy.supported_models.SD15.unet_config
        ).unet_config
        del settings["out_channels"]
        return comfy.cldm.cldm.ControlNet(hint_channels=3, **settings).state_dict()

    def flux():
        settings = detection.detect_unet_config(seeds(DIFFUSION["Flux"]), "") | {
            "depth_single_blocks": 0
        }
        state = ldm.flux.controlnet.ControlNetFlux(**settings, **OPERATIONS).state_dict()
        return {name.replace("_norm.weight", "_norm.scale"): value for name, value in state.items()}

    def qwen():
        return ldm.qwen_image.controlnet.QwenImageControlNetModel(
            num_layers=1, **OPERATIONS
        ).state_dict()

    yield "SD15", unet, load_controlnet
    yield "SD15 with a prefix", lambda: prefixed("control_model.", unet()), load_controlnet
    yield "Flux", flux, load_controlnet
    yield "Qwen-Image", qwen, load_controlnet
    yield (
        "Hunyuan DiT",
        lambda: ldm.hydit.controlnet.HunYuanControlNet(**OPERATIONS).state_dict(),
        load_controlnet,
    )


def others():
    def vision(state):
        return comfy.clip_vision.load_clipvision_from_sd(state).model

    def audio(state):
        return audio_encoders.load_audio_encoder_from_sd(state).model

    def background(state):
        return comfy.bg_removal_model.load_background_removal_model(state).model

    def gligen():
        fuser = comfy.gligen.GatedSelfAttentionDense(320, 768, 8, 40).state_dict()
        position = comfy.gligen.PositionNet(768, 768).state_dict()
        return prefixed("input_blocks.1.1.fuser.", fuser) | prefixed("position_net.", position)

    for name, load, text in [
        ("CLIP vision", vision, "vision_model.encoder.layers.30.layer_norm1.weight"),
        ("DINOv2", vision, "encoder.layer.23.layer_scale2.lambda1"),
        ("DINOv3", vision, "layer.0.mlp.gate_proj.weight layer.31.norm1.weight"),
        ("wav2vec2", audio, "encoder.layer_norm.bias:768"),
        ("BiRefNet", background, "bb.layers.1.blocks.0.attn.relative_position_index"),
    ]:
        yield name, partial(grown, load, text), load
    whisper = partial(audio_encoders.WhisperLargeV3, **OPERATIONS)
    yield "Whisper", lambda: prefixed("model.", whisper().state_dict()), audio
    yield "GLIGEN", gligen, comfy.gligen.load_gligen

    style = through_file(lambda path: comfy.sd.load_style_model(path).model)
    patch = through_file(
        lambda path: nodes_model_patch.ModelPatchLoader().load_model_patch(path)[0].model
    )
    upscaler = through_file(
        lambda path: nodes_upscale_model.UpscaleModelLoader.execute(path)[0].model
    )
    photomaker = through_file(lambda path: nodes_photomaker.PhotoMakerLoader.execute(path)[0])
    for name, model, load in [
        ("Redux", ldm.flux.redux.ReduxImageEncoder, style),
        ("PhotoMaker", nodes_photomaker.PhotoMakerIDEncoder, photomaker),
        (
            "Qwen-Image patch",
            partial(nodes_model_patch.QwenImageBlockWiseControlNet, **OPERATIONS),
            patch,
        ),
        ("Z-Image patch", partial(ldm.lumina.controlnet.ZImage_Control, **OPERATIONS), patch),
        ("MultiTalk", partial(nodes_model_patch.MultiTalkModelPatch, **OPERATIONS), patch),
        (
            "SwinIR",
            partial(SwinIR.SwinIR, window_size=8, embed_dim=192, depths=[2], num_heads=[6]),
            upscaler,
        ),
        (
            "HAT",
            partial(
                HAT.HAT,
                embed_dim=192,
                depths=[2],
                num_heads=[6],
                window_size=16,
                upsampler="pixelshuffle",
                upscale=2,
            ),
            upscaler,
        ),
        ("Uformer", Uformer.Uformer, upscaler),
    ]:
        yield name, lambda m=model: m().state_dict(), load


KINDS = (diffusion_models, diffusers_models, text_encoders, autoencoders, controlnets, others)
