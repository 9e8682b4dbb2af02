"""Gives each stock loader what we would write for its kind of file: `loader_sweep.py [WORD ...]`.

It runs in ComfyUI's Python and folder. For each file whose name has one of the words, it prints a line
of JSON: the name, and the outcomes by default, with every layer included, without the guard, and with
four bits and quantised embeddings.
"""

import json
import logging
import sys
from pathlib import Path

import torch
from hollow import Hollow, tensor

sys.path[:0] = [str(Path.cwd()), str(Path(__file__).parents[2] / "python")]
OPTIONS = ({}, {"include": "*"}, {"guard": False}, {"bits": 4, "embeddings": True})


def as_written(state, guard, recipe):
    """The tensors of the converted file, of which only the markers have their values."""
    from comfy_int8.checkpoint import Checkpoint, Recipe, StoredTensor
    from comfy_int8.checkpoint.convert import converted
    from comfy_int8.checkpoint.writing import stored_tensors

    source = Checkpoint(Path("file"), {name: StoredTensor.of(t) for name, t in state.items()})
    return {
        name: t.load() if name.endswith("comfy_quant") else tensor(*t.shape, dtype=t.dtype)
        for name, t in stored_tensors(converted(source, Recipe(**recipe), guard=guard)).items()
    }


def outline(model):
    """What a loader has decided from a file's shapes."""
    return [
        (name, {key: value for key, value in vars(module).items() if type(value) in (int, float)})
        for name, module in model.named_modules()
    ]


def outcome(load, state, expected, guard=True, **recipe):
    from comfy_kitchen.tensor import QuantizedTensor

    try:
        written = as_written(state, guard, recipe)
    except ValueError:
        return "not written"
    try:
        with Hollow() as watch:
            model = load(written)
    except (RuntimeError, KeyError, ValueError, AttributeError):
        return "refused"
    read = [t for t in model.parameters() if isinstance(t, QuantizedTensor)]
    bare = [t for t in model.parameters() if t.dtype == torch.int8]
    misfits = [t for t in read if (len(t._qdata), len(t._params.scale)) != (len(t), len(t))]
    misfits += [t for t in read if t._qdata.shape[1:] not in ((t.shape[1],), (t.shape[1] // 2,))]
    if watch.casts or bare or misfits or outline(model) != expected:
        return "noise"
    return "right" if read else "unused"


def main(words):
    from comfy.cli_args import args

    args.cpu = True
    from loader_kinds import KINDS

    logging.disable(logging.CRITICAL)
    for kind in KINDS:
        for name, make, load in kind():
            title = f"{kind.__name__}: {name}"
            if not words or any(word in title for word in words):
                with Hollow():
                    state = make()
                    expected = outline(load(dict(state)))  # a kind counts only if it loads in float
                found = [outcome(load, state, expected, **options) for options in OPTIONS]
                print(json.dumps([title, *found]), flush=True)


main(sys.argv[1:])
