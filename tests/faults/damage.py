"""Seeded ways to damage a file."""

import io
import json
import re
import zipfile

import torch
from safetensors.torch import save

JUNK = [None, True, -1, 0, 1, 3, 2**31, 2**63, 10**30, 0.5, 1e400, "", "a", "..", "\0", "\ud800"]
JUNK += [
    [],
    [0],
    [2**30] * 3,
    [0, 2**30, 2**30, 2**30],
    [1] * 100,
    [[]],
    {},
    {"a": {}},
    "int8",
    "raw",
]
WORDS = [
    b"-1",
    b"0",
    b"9" * 15,
    b"9" * 5000,
    b"1e9",
    b"nan",
    b"i8",
    b"f32",
    b"[" * 5000,
    b"\n",
    b'"',
    b"\xff",
]
DOWNLOADS = [b"", b"version https://git-lfs.github.com/spec/v1\n", b"<!DOCTYPE html>", bytes(100)]


def damaged_bytes(rng, data):
    at, kind = rng.randrange(len(data)), rng.randrange(20)
    if kind == 0:
        return rng.choice(DOWNLOADS)
    if kind < 4:
        return data[:at]
    if kind < 9:
        word = rng.choice(list(re.finditer(rb"\w+|$", data[:20000])))
        return data[: word.start()] + rng.choice(WORDS) + data[word.end() :]
    if kind < 12:
        lines = data.splitlines(keepends=True)
        lines[rng.randrange(len(lines))] = rng.choice([b"", *lines])
        return b"".join(lines)
    at = rng.choice([at, at % 300, len(data) - 1 - at % min(300, len(data))])
    return data[:at] + rng.randbytes(1) + data[at + 1 :]


def damaged_value(rng, value):
    """One place of a JSON value is replaced, removed or repeated."""
    if not isinstance(value, dict | list) or not value or rng.random() < 0.08:
        return rng.choice(JUNK)
    copy = value.copy()
    key = rng.choice(list(copy) if isinstance(copy, dict) else range(len(copy)))
    if rng.random() < 0.1:
        del copy[key]
    elif isinstance(copy, list) and rng.random() < 0.1:
        copy.append(copy[key])
    else:
        copy[key] = damaged_value(rng, copy[key])
    return copy


def damaged_json(rng, data):
    if rng.random() < 0.3:
        return damaged_bytes(rng, data)
    return json.dumps(damaged_value(rng, json.loads(data))).encode()


def damaged_header(rng, data):
    if rng.random() < 0.3:
        return damaged_bytes(rng, data)
    end = 8 + int.from_bytes(data[:8], "little")
    header = damaged_json(rng, data[8:end])
    return len(header).to_bytes(8, "little") + header + data[end:]


def damaged_member(rng, data):
    """Inside an archive that is itself whole, and so has the right checksums."""
    with (
        zipfile.ZipFile(io.BytesIO(data)) as source,
        zipfile.ZipFile(out := io.BytesIO(), "w") as copy,
    ):
        victim = source.namelist()[0]
        for name in source.namelist():
            copy.writestr(
                name, damaged_bytes(rng, source.read(name)) if name == victim else source.read(name)
            )
    return out.getvalue()


def damaged_tensors(rng, tensors):
    """A whole file of the wrong contents."""
    name, copy = rng.choice(list(tensors)), dict(tensors)
    t = copy.pop(name)
    changes = [
        lambda: t[None],
        lambda: t[:-1],
        lambda: t[..., :-1],
        lambda: t[:0],
        t.flatten,
        t.long,
        t.sum,
        lambda: t.double() * float("nan"),
        lambda: (t.double() * 1e38).float(),
        lambda: t.to(torch.float8_e4m3fn),
        t.bool,
        lambda: torch.cat((t, t)),
    ]
    if rng.random() < 0.85:
        copy[name] = rng.choice(changes)().contiguous()
    elif rng.random() < 0.5:
        copy[re.sub(r"\d+", "999999999", name, count=1)] = t
    return save(copy)
