"""The operators as citizens of PyTorch: autograd, compilers, export and loading."""

import io
import shutil

import pytest
import torch
import torch.nn.functional as F
from helpers import ROOT, assert_same, random_codes, rotated, run_python
from torch.autograd import forward_ad

import comfy_int8

int8 = torch.ops.int8


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        for name, shape in (("up", (256, 64)), ("down", (64, 128))):
            codes, scale = int8.quantize(torch.randn(shape), 64)
            self.register_buffer(name, codes)
            self.register_buffer(f"{name}_scale", scale)
        self.register_buffer("norm", torch.rand(64))

    def forward(self, x):
        h = torch.ops.int8.linear(
            x, self.up, self.up_scale, None, 64, self.norm, input_act="rms_norm"
        )
        return torch.ops.int8.linear(
            h, self.down, self.down_scale, None, 64, residual=x, input_act="swiglu"
        )


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def test_opcheck():
    weight, scale = random_codes(8, 64), torch.rand(8, 1)
    fused = (leaf(8), 64, leaf(64), leaf(3, 8), leaf(8))
    attention = (torch.randn(1, 3, 48), torch.zeros(1, 2, 1, 4, 16), torch.tensor([1]))
    for operator, arguments, options in [
        (int8.linear, (leaf(2, 3, 64), weight, scale), {}),
        (int8.linear, (leaf(64, 3).T.half().detach(), weight, torch.rand(8, 2)), {}),
        (int8.linear, (leaf(0, 64), weight, scale, None, 16), {"out_dtype": torch.bfloat16}),
        (int8.linear, (leaf(3, 64), weight, scale, *fused), {"input_act": "rms_norm"}),
        (int8.multi_linear, (leaf(3, 128), [weight] * 2, [scale] * 2), {"input_act": "swiglu"}),
        (int8.multi_linear, (leaf(3, 64), [weight.bfloat16()], []), {}),
        (int8.quantize, (torch.randn(8, 64), 64), {}),
        (int8.quantize, (torch.randn(8, 64),), {"per_tensor": True}),
        (int8.quantize, (torch.randn(8, 64),), {"scale_groupsize": 32}),
        (int8.dequantize, (weight, scale, 16), {"out_dtype": torch.float16}),
        (int8.attention, (leaf(2, 4, 50, 16), leaf(2, 2, 70, 16), leaf(2, 2, 70, 8)), {}),
        (int8.attention, (*torch.randn(3, 2, 5, 8).half(), torch.rand(5) > 0.3, True, 0.5), {}),
        (int8._attention, (*attention, torch.rand(4, 16), None, None, 0.0, 1.0, 9, 0), {}),
    ]:
        results = torch.library.opcheck(operator.default, arguments, options)
        assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("act", [None, "gelu", "swiglu", "rms_norm"])
@pytest.mark.parametrize("rows", [(), (2, 3)])
def test_gradients_are_those_of_the_dequantised_layer(act, rows):
    codes, scale = int8.quantize(torch.randn(8, 64), 16)
    x, bias, residual, gain = (
        leaf(*rows, 128 if act == "swiglu" else 64),
        leaf(8),
        leaf(*rows, 8),
        leaf(8),
    )
    norm = leaf(64) if act == "rms_norm" else None
    activated = {
        None: lambda: x,
        "gelu": lambda: F.gelu(x),
        "swiglu": lambda: F.silu(x[..., :64]) * x[..., 64:],
        "rms_norm": lambda: F.rms_norm(x, (64,), norm, 1e-6),
    }[act]()
    expected = residual + gain * F.linear(activated, int8.dequantize(codes, scale, 16), bias)
    actual = int8.linear(x, codes, scale, bias, 16, norm, residual, gain, input_act=act)
    inputs, grad = (
        [t for t in (x, bias, residual, gain, norm) if t is not None],
        torch.randn(*rows, 8),
    )
    torch.testing.assert_close(
        torch.autograd.grad(actual, inputs, grad), torch.autograd.grad(expected, inputs, grad)
    )


@pytest.mark.parametrize("kind", ["int8", "float"])
@pytest.mark.parametrize("rotation", [0, 16])
def test_every_mode_of_differentiation(kind, rotation):
    codes, scale = int8.quantize(torch.randn(8, 64), rotation)
    operands = ([codes], [scale]) if kind == "int8" else ([codes * scale], [])
    w = rotated(codes * scale, rotation).float()
    primals = tuple(torch.randn(shape) for shape in [(3, 64), 8, 64, (3, 8), 8])
    tangents, grad = tuple(map(torch.randn_like, primals)), torch.randn(3, 8)

    def ours(x, bias, *fused):
        return int8.multi_linear(x, *operands, bias, rotation, *fused, input_act="rms_norm")

    def plain(x, bias, norm, residual, gain):
        return residual + gain * F.linear(F.rms_norm(x, (64,), norm, 1e-6), w, bias)

    def derivatives(f):
        with forward_ad.dual_level():
            dual = forward_ad.unpack_dual(f(*map(forward_ad.make_dual, primals, tangents)))
        assert_same(dual.primal, f(*primals))
        leaves = [t.clone().requires_grad_() for t in primals]
        return (
            dual.tangent,
            torch.func.jvp(f, primals, tangents)[1],
            torch.autograd.grad(f(*leaves), leaves, grad),
            torch.func.vjp(f, *primals)[1](grad),
            torch.func.jacfwd(f, 1)(*primals),
        )

    torch.testing.assert_close(derivatives(ours), derivatives(plain), rtol=1e-4, atol=1e-4)


def test_codes_and_scales_of_a_parameter_are_constants():
    assert not int8.quantize(leaf(4, 64))[1].requires_grad


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_compiles_once_for_all_sizes(compiler):
    block = Block()
    torch.compiler.reset()
    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend=compiler)
    compiled(torch.randn(3, 64))
    with torch.compiler.set_stance("fail_on_recompile"):
        for m in (2, 9, 70):
            x = torch.randn(m, 64)
            assert_same(compiled(x), block(x))


def test_export():
    block, file = Block(), io.BytesIO()
    shapes = ({0: torch.export.Dim("m")},)
    torch.export.save(
        torch.export.export(block, (torch.randn(3, 64),), dynamic_shapes=shapes), file
    )
    x = torch.randn(40, 64)
    assert_same(torch.export.load(io.BytesIO(file.getvalue())).module()(x), block(x))


def test_torchscript_function():
    source = (
        "def f(x, w, s):\n  return torch.ops.int8.linear(x, w, s, None, 16, input_act='gelu')\n"
    )
    arguments = (torch.randn(3, 64), random_codes(8, 64), torch.rand(8))
    expected = int8.linear(*arguments, None, 16, input_act="gelu")
    assert_same(torch.jit.CompilationUnit(source).f(*arguments), expected)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no torch.jit.script")
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_module():
    block, file = Block(), io.BytesIO()
    torch.jit.save(torch.jit.script(block), file)
    x = torch.randn(5, 64)
    assert_same(torch.jit.load(io.BytesIO(file.getvalue()))(x), block(x))


CALL = """
w = torch.ops.int8.quantize(torch.eye(64) * 127)
x = torch.arange(64.0, 128.0)
with torch.autocast("cpu"):
    assert torch.equal(torch.ops.int8.linear(x, *w), x * 127)
"""


def test_the_native_library_is_built_and_serves():
    assert "portable" in comfy_int8.backends()
    assert comfy_int8.backends()[-1] == "torch"


@pytest.mark.parametrize("first", ["", "torch"])
def test_second_copies_of_the_library_and_the_package_are_harmless(tmp_path, first):
    shutil.copytree(ROOT / "python/comfy_int8", tmp_path / "twin")
    program = f"""
import glob, torch, comfy_int8, twin
torch.ops.load_library(*glob.glob("twin/*comfy_int8_cpu*"))
assert twin.backends() == comfy_int8.backends()
{CALL}"""
    run_python(program, cwd=tmp_path, COMFY_INT8_BACKEND=first)


@pytest.mark.parametrize("name", ["portable", "torch"])
def test_the_environment_forces_a_back_end(name):
    program = f"import torch, comfy_int8{CALL}print(comfy_int8.backends()[0])"
    assert run_python(program, COMFY_INT8_BACKEND=name).stdout.strip() == name


def test_an_unknown_back_end_is_named():
    with pytest.raises(AssertionError, match=r"COMFY_INT8_BACKEND: .*'sse9'.*portable"):
        run_python("import comfy_int8", COMFY_INT8_BACKEND="sse9")
