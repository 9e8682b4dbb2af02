import hashlib
import time

import pytest
from hub import stand_in_hub
from huggingface_hub import constants

from comfy_int8 import CheckpointError
from comfy_int8.cli import main
from comfy_int8.models.breeze.download import WEIGHTS, download


@pytest.fixture
def hub(tiny_breeze, monkeypatch):
    with stand_in_hub(tiny_breeze) as server:
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "DOWNLOAD_CHUNK_SIZE", 50_000)
        yield server


def test_an_interrupted_download_resumes(hub, tmp_path, caplog):
    def stop_late(done, total):
        assert total == sum(map(len, hub.files.values()))
        if done > total - 200_000:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        download(tmp_path, progress=stop_late)
    assert not (tmp_path / WEIGHTS[0]).exists()
    assert "Non-Commercial" in caplog.text
    hub.fetched.clear()
    assert download(tmp_path) == tmp_path / WEIGHTS[0]
    ((name, start),) = hub.fetched
    assert (name, start > len(hub.files[name]) - 200_000) == (WEIGHTS[0], True)
    assert contents(tmp_path) == hub.files


def test_a_damaged_download_is_discarded(hub, tmp_path):
    hub.damage = lambda data: data[::-1]
    with pytest.raises(CheckpointError, match="damaged"):
        download(tmp_path)
    assert not list(tmp_path.iterdir())


def test_the_command_downloads_only_when_asked_and_only_once(hub, tmp_path):
    speak = [
        "speak",
        str(tmp_path / "breeze"),
        "Hi.",
        "-o",
        str(tmp_path / "a.wav"),
        "--max-frames",
        "2",
    ]
    assert (main(speak), hub.fetched) == (1, [])
    assert [main([*speak, "--download"]) for _ in range(2)] == [0, 0]
    assert len(hub.fetched) == len(hub.files)


def contents(folder):
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*.*")}


@pytest.mark.parametrize("tag", [hashlib.sha256, hashlib.sha1])
def test_sizes_that_are_not_announced(hub, tmp_path, tag):
    hub.announces_sizes, hub.tag, hub.damage = False, tag, lambda data: data[:-9]
    with pytest.raises(CheckpointError, match="damaged"):
        download(tmp_path)
    hub.damage = lambda data: data
    (tmp_path / "config.json").touch()  # as release 0.2.0 left it
    download(tmp_path)
    assert contents(tmp_path) == hub.files


def test_a_dropped_connection_is_explained_and_the_download_goes_on(
    hub, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(time, "sleep", lambda _: None)
    hub.damage = lambda data: data[:150_000] if data == hub.files[WEIGHTS[0]] else data
    assert main(["speak", str(tmp_path), "--download", "Hi.", "-o", str(tmp_path / "a.wav")]) == 1
    assert "could not be downloaded" in capsys.readouterr().err
    hub.damage = lambda data: data
    download(tmp_path)
    assert (hub.fetched[-1], contents(tmp_path)) == ((WEIGHTS[0], 150_000), hub.files)
