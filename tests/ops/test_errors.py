"""One table of bad arguments, for the C++ checks and for their Python twins."""

import re

import pytest
import torch
from helpers import random_codes

X, WEIGHT, SCALE = torch.zeros(2, 64), random_codes(8, 64), torch.ones(8, 1)
Q, K = torch.zeros(2, 4, 3, 8), torch.zeros(2, 2, 5, 8)
GOOD = {
    "attention": {"q": Q, "k": K, "v": K},
    "linear": {"x": X, "weight": WEIGHT, "weight_scale": SCALE},
    "multi_linear": {"x": X, "weights": [WEIGHT], "weight_scales": [SCALE]},
    "quantize": {"w": X},
    "dequantize": {"weight": WEIGHT, "weight_scale": SCALE},
}
GOOD["_quantize_low_bits"] = {
    "w": X,
    "bits": 4,
    "convrot_groupsize": 64,
    "scale_groupsize": 16,
    "codebook": None,
}
GROUP_SCALE = torch.zeros(8, 4, dtype=torch.uint8)
W4 = {"weight": WEIGHT[:, :32], "group_scale": GROUP_SCALE, "bits": 4}
LOW_BITS = [
    ({"bits": 7}, "bits", "7"),
    ({"bits": 8}, "group_scale", "8"),
    ({"group_scale": None}, "group_scale", "4"),
    ({"bits": 5}, "weight", "[8, 32]"),
    ({"weight": WEIGHT[:, :0]}, "weight", "[8, 0]"),
    ({"group_scale": GROUP_SCALE.float()}, "group_scale", "torch.float32"),
    ({"group_scale": GROUP_SCALE.to("meta")}, "group_scale", "meta"),
    *(
        ({"group_scale": GROUP_SCALE.new_zeros(s)}, "group_scale", str(s))
        for s in ([8, 8], [8, 3], [7, 4], [8])
    ),
    ({"weight_scale": torch.ones(8, 2)}, "weight_scale", "[8, 2]"),
    ({"codebook": torch.ones(8)}, "codebook", "[8]"),
    ({"codebook": torch.ones(16).half()}, "codebook", "torch.float16"),
    ({"weight": WEIGHT[:, :40], "bits": 5, "codebook": torch.ones(32)}, "codebook", "5"),
]
LONG = {"x": torch.zeros(1, 131073), "weight": random_codes(8, 131073)}
CASES = [
    ("linear", {"x": X.double()}, "x", "torch.float64"),
    ("linear", {"x": X.long()}, "x", "torch.int64"),
    ("linear", {"x": X[:, :63]}, "x", "[2, 63]"),
    ("linear", {"x": X[0, 0]}, "x", "[]"),
    ("linear", {"input_act": "swiglu"}, "x", "[2, 64]"),
    ("linear", {"weight": WEIGHT.float()}, "weight", "torch.float32"),
    ("linear", {"weight": WEIGHT.byte()}, "weight", "torch.uint8"),
    ("linear", {"weight": WEIGHT[None]}, "weight", "[1, 8, 64]"),
    ("linear", {"weight": WEIGHT.to("meta")}, "weight", "meta"),
    ("linear", LONG, "weight", "131073"),
    ("linear", {"weight_scale": SCALE.double()}, "weight_scale", "torch.float64"),
    ("linear", {"weight_scale": SCALE[:7]}, "weight_scale", "[7, 1]"),
    ("linear", {"weight_scale": SCALE.T}, "weight_scale", "[1, 8]"),
    ("linear", {"weight_scale": torch.ones(8, 4)}, "weight_scale", "[8, 4]"),
    ("linear", {"weight_scale": torch.ones(8, 0)}, "weight_scale", "[8, 0]"),
    ("linear", {"weight_scale": torch.ones(8, 1, 1)}, "weight_scale", "[8, 1, 1]"),
    ("linear", {"bias": torch.ones(7)}, "bias", "[7]"),
    ("linear", {"bias": torch.ones(8).int()}, "bias", "torch.int32"),
    ("linear", {"bias": torch.ones(8, device="meta")}, "bias", "meta"),
    *(("linear", {"convrot_groupsize": g}, "convrot_groupsize", str(g)) for g in (-4, 2, 32, 256)),
    ("linear", {"out_dtype": torch.int8}, "out_dtype", "torch.int8"),
    ("linear", {"input_act": "relu"}, "input_act", "'relu'"),
    ("linear", {"input_act": "rms_norm"}, "norm_weight", "rms_norm"),
    ("linear", {"norm_weight": X[0]}, "norm_weight", "None"),
    ("linear", {"input_act": "rms_norm", "norm_weight": X}, "norm_weight", "[2, 64]"),
    ("linear", {"residual": X}, "residual", "[2, 64]"),
    ("linear", {"residual_scale": torch.ones(8)}, "residual_scale", "None"),
    ("multi_linear", {"weight_scales": [SCALE, SCALE]}, "weight_scales", "2 and 1"),
    ("multi_linear", {"weight_scales": []}, "weight", "torch.int8"),
    ("multi_linear", {"weights": [X, X[:, :5]], "weight_scales": []}, "weights", "K = 5"),
    ("quantize", {"w": WEIGHT}, "w", "torch.int8"),
    ("quantize", {"w": X[0]}, "w", "[64]"),
    ("quantize", {"convrot_groupsize": 8}, "convrot_groupsize", "8"),
    *(("quantize", {"scale_groupsize": g}, "scale_groupsize", str(g)) for g in (-32, 16, 96)),
    ("quantize", {"scale_groupsize": 32, "per_tensor": True}, "scale_groupsize", "32"),
    ("dequantize", {"weight_scale": torch.ones(64)}, "weight_scale", "[64]"),
    ("dequantize", {"convrot_groupsize": 256}, "convrot_groupsize", "256"),
    ("dequantize", {"out_dtype": torch.float64}, "out_dtype", "torch.float64"),
    *((op, W4 | changes, *rest) for op in ("linear", "dequantize") for changes, *rest in LOW_BITS),
    ("multi_linear", {"group_scales": [GROUP_SCALE] * 2}, "group_scales", "2 and 1"),
    ("multi_linear", {"weights": [X], "weight_scales": [], "bits": 4}, "bits", "4"),
    *(("_quantize_low_bits", {"bits": bits}, "bits", str(bits)) for bits in (2, 8)),
    ("_quantize_low_bits", {"w": X[:, :32]}, "w", "[2, 32]"),
    *(
        ("_quantize_low_bits", {"scale_groupsize": g}, "scale_groupsize", str(g))
        for g in (0, 8, 128)
    ),
    ("attention", {"q": Q.double()}, "q", "torch.float64"),
    ("attention", {"q": Q[0, 0, 0]}, "q", "[8]"),
    ("attention", {"q": Q[..., :0]}, "q", "[2, 4, 3, 0]"),
    ("attention", {"k": K.half()}, "k", "torch.float16"),
    ("attention", {"v": K.to("meta")}, "v", "meta"),
    ("attention", {"k": K[0]}, "k", "[2, 5, 8]"),
    ("attention", {"k": K[..., :4]}, "k", "[2, 2, 5, 4]"),
    ("attention", {"q": Q[:, :3]}, "k", "[2, 2, 5, 8]"),
    ("attention", {"q": Q[:1]}, "k", "[2, 2, 5, 8]"),
    ("attention", {"v": K[:, :, :4]}, "v", "[2, 2, 4, 8]"),
    ("attention", {"attn_mask": torch.ones(5).long()}, "attn_mask", "torch.int64"),
    ("attention", {"attn_mask": torch.ones(5, 3)}, "attn_mask", "[5, 3]"),
    ("attention", {"attn_mask": torch.ones(1, 1, 1, 3, 5)}, "attn_mask", "[1, 1, 1, 3, 5]"),
]


@pytest.mark.parametrize(("operator", "changes", "argument", "value"), CASES)
def test_the_error_names_the_argument_and_its_value(fallback, operator, changes, argument, value):
    arguments = {**GOOD[operator], **changes}
    required = [arguments.pop(name) for name in GOOD[operator]]
    messages = []
    for ops in (torch.ops.int8, fallback):
        with pytest.raises(
            RuntimeError, match=rf"\b{argument} .*got .*{re.escape(value)}"
        ) as error:
            getattr(ops, operator)(*required, **arguments)
        messages.append(str(error.value))
    assert messages[1] in messages[0]
