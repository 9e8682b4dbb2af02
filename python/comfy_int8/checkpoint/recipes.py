"""Chooses which weights to quantise, and how, from their names and shapes."""

import re
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from ..ops.checks import MAX_K
from ..quantized import TensorWiseINT8Layout
from .families import family_of

Shapes = Mapping[str, tuple[int, ...]]
Bits = int | Mapping[str, int]

# The last part of the name of a matrix that is looked up or multiplied elementwise.
_NOT_LINEAR = re.compile(
    r"(^|\.)(\w*(embed|emb_|_emb|codebook|norm|attention_bias|rel_pos|table)\w*"
    r"|emb|wte|wpe|shared|ln(_\w+)?)\.weight$",
    re.IGNORECASE,
)
# Small layers that decide much: output heads, input and time embedders, and the routers of expert
# models.
_KEPT_FLOAT = re.compile(
    r"(^|\.)(\w*_head|heads?|\w*classifier|score|cls|pooler|qa_outputs|final_layer|router"
    r"|(?!embeddings_connector)\w*embed\w*)\."
    r"|^(model\.)?(proj_out|output|output_projection)\.weight$",
    re.IGNORECASE,
)
# A language model's tables of tokens, and its output head.
_TOKEN_TABLE = re.compile(
    r"(^|\.)(embed_(audio_)?tokens(_per_layer)?|(word|tok|token)_embeddings?|shared|wte)\.weight$"
)
_TOKEN_HEAD = re.compile(r"(^|\.)lm_head\.weight$|^(model\.)?(proj_out|output)\.weight$")
# A router too, unless it has more outputs than inputs, as the gate of a SwiGLU has.
_GATE = re.compile(r"(mlp|moe)\.gate\.weight$", re.IGNORECASE)
# The layers of a LoRA in any spelling, of a GLoRA and of a hypernetwork.
ADAPTER = re.compile(r"lora\w*[._](up|down|mid|A|B)\.|\.[ab][12]\.weight$|^\d{3,4}\.[01]\.linear")
_IN_BLOCK = re.compile(r"(^|\.)\d+\..+\.weight$")
_GPT2_LAYER = re.compile(r"\.(c_attn|q_attn|c_proj|c_fc)\.weight$")


def _is_gpt2(shapes: Shapes) -> bool:
    """GPT-2 stores [in, out]. Other models use the same names for ordinary layers."""
    return any(
        name.endswith((".c_attn.weight", ".c_fc.weight"))
        and len(shape) == 2
        and shape[1] > shape[0]
        for name, shape in shapes.items()
    )


def linear_weights(shapes: Shapes) -> list[str]:
    """The tensors of a file that can be the [N, K] weight of a linear layer."""
    transposed = _is_gpt2(shapes)
    return [
        name
        for name, shape in shapes.items()
        if len(shape) == 2
        and name.rpartition(".")[2] == "weight"
        and not _NOT_LINEAR.search(name)
        and not (transposed and _GPT2_LAYER.search(name))
    ]


def token_tables(shapes: Shapes) -> list[str]:
    return [name for name, shape in shapes.items() if len(shape) == 2 and _TOKEN_TABLE.search(name)]


def parse_bits(texts: Iterable[str]) -> dict[str, int]:
    """From texts such as `4` and `depth_decoder=8, mlp=6`."""
    widths = {}
    for word in re.sub(r"\s*=\s*", "=", ",".join(texts)).replace(",", " ").split():
        pattern, _, width = word.rpartition("=")
        if not width.isdecimal():
            raise ValueError(f"bits must be given as a number or as GLOB=NUMBER, got {word!r}")
        widths[pattern or "*"] = int(width)
    return widths


def _is_kept_float(name: str, n: int, k: int) -> bool:
    return bool(_KEPT_FLOAT.search(name) or ADAPTER.search(name) or (n <= k and _GATE.search(name)))


def _matches(name: str, patterns: Sequence[str]) -> bool:
    """A pattern is a glob over any run of whole parts of the name: `mlp`, `blocks.1?`, `*.q_proj`."""
    return any(fnmatchcase(f".{name}.", f"*.{pattern.strip('.')}.*") for pattern in patterns)


@dataclass(frozen=True)
class Recipe:
    """What to quantise and how.

    `include` replaces the default choice of layers, and `exclude` removes from either. With no
    `convrot_groupsize`, a layer gets 256, else 64, and stays float if neither divides its K.

    `bits` is one width, or a width for each glob. The last glob that matches counts, and `*` stands for
    all other layers. `embeddings` adds token tables and output heads, which have 8 bits unless a glob
    of their own says otherwise.
    """

    include: Sequence[str] = ()
    exclude: Sequence[str] = ()
    convrot_groupsize: int | None = None
    scale_groupsize: int = 0
    bits: Bits = 8
    embeddings: bool = False

    def __post_init__(self) -> None:
        for field in ("include", "exclude"):
            if isinstance(getattr(self, field), str):
                object.__setattr__(self, field, (getattr(self, field),))
        for bits in self.widths.values():
            self._layout(256 if self.convrot_groupsize is None else self.convrot_groupsize, bits)

    @property
    def widths(self) -> dict[str, int]:
        return {"*": 8, **self.bits} if isinstance(self.bits, Mapping) else {"*": self.bits}

    def excludes(self, name: str) -> bool:
        return _matches(name, self.exclude)

    def _layout(self, rotation: int, bits: int, k: int = 0) -> TensorWiseINT8Layout:
        """Beside layers of fewer bits, the size of groups is theirs alone."""
        is_for_others = min(self.widths.values()) < 8 or self.scale_groupsize == k
        run = 0 if bits == 8 and is_for_others else self.scale_groupsize
        return TensorWiseINT8Layout(rotation, run, bits=bits)

    def layout_for(self, n: int, k: int, bits: int = 8) -> TensorWiseINT8Layout | None:
        for rotation in (256, 64) if self.convrot_groupsize is None else (self.convrot_groupsize,):
            layout = self._layout(rotation, bits, k)
            if n > 0 and 0 < k <= MAX_K and layout.fits(k):
                return layout
        return None

    def _layers(self, shapes: Shapes, linear: Sequence[str]) -> list[str]:
        if self.include:
            for pattern in self.include:
                if not any(_matches(name, [pattern]) for name in linear):
                    raise ValueError(f"the pattern {pattern!r} matches no linear layer")
            return [name for name in linear if _matches(name, self.include)]
        # Outside a model's numbered blocks, a name says too little of what a matrix is.
        has_blocks = any(_IN_BLOCK.search(name) and len(s) == 2 for name, s in shapes.items())
        family = family_of(shapes)

        def is_chosen(name: str) -> bool:
            is_inner = bool(_IN_BLOCK.search(name)) or not has_blocks
            usually = is_inner and not _is_kept_float(name, *shapes[name])
            return family.quantizes(name, usually) if family else usually

        return list(filter(is_chosen, linear))

    def choose(
        self,
        shapes: Shapes,
        linear: Sequence[str],
        tables: Sequence[str] = (),
        wide: Container[str] = (),
    ) -> dict[str, TensorWiseINT8Layout]:
        """A layout for each chosen name among `linear` and `tables`. `shapes` covers the whole model.

        Layers in `wide` have 8 bits, as tables do, unless a glob of their own says otherwise.
        """
        for pattern in self.exclude:
            if not any(_matches(name, [pattern]) for name in shapes):
                raise ValueError(f"the pattern {pattern!r} matches no tensor")
        own = self.widths
        usual = own.pop("*")
        defaults = {name: 8 if name in wide else usual for name in self._layers(shapes, linear)}
        if self.embeddings:
            defaults = dict.fromkeys([*tables, *filter(_TOKEN_HEAD.search, linear)], 8) | defaults
        widths = {name: bits for name, bits in defaults.items() if not self.excludes(name)}
        for pattern, bits in own.items():
            matched = [name for name in widths if _matches(name, [pattern])]
            if not matched:
                raise ValueError(
                    f"the pattern {pattern!r} in bits matches no layer that is quantised"
                )
            widths.update(dict.fromkeys(matched, bits))
        layouts = {
            name: self.layout_for(shapes[name][0], shapes[name][1], b) for name, b in widths.items()
        }
        return {name: layout for name, layout in layouts.items() if layout}


NOTHING_CHOSEN = (
    "there is nothing to quantise. These stay float: norms, GPT-2's transposed matrices, "
    "excluded layers, and layers whose K no group size divides (a ConvRot group size of 0 fits any). "
    "So do embeddings and heads without `embeddings` and, unless `include` names it, a file's CLIP"
)
