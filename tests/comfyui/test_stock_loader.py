import json
import subprocess
from pathlib import Path


def test_stock_comfyui_reads_each_kind_of_file_correctly_or_refuses_it(comfyui, tmp_path):
    command = [comfyui[1], Path(__file__).with_name("stock_loader.py"), tmp_path]
    done = subprocess.run(command, cwd=comfyui[0], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    results = json.loads(done.stdout.splitlines()[-1])
    assert [0 < error < 0.03 for error in results["convrot"] + results["rows"]] == [True] * 8
    assert [0 < error < 0.1 for error in results["w4a8"]] == [True] * 4
    assert ["int8_groupwise" in refusal for refusal in results["groups"]] == [True] * 4
    # A dropped LoRA must show above stock's own noise. Stock rounds the merged weight again, and
    # at four bits that noise grows with the LoRA, to between a fifth and a quarter of its effect.
    for lora, margin in zip(results["lora"], [5, 5, 5, 5, 4, 5], strict=True):
        assert lora["effect"] > margin * lora["stock"]
        assert lora["ours"] < 1.2 * lora["stock"]
        assert lora["apart"] < 1.5 * lora["stock"]  # two independent noises are 1.41 apart


def test_no_stock_loader_reads_a_file_of_ours_as_noise(comfyui):
    command = [comfyui[1], Path(__file__).with_name("loader_sweep.py")]
    done = subprocess.run(command, cwd=comfyui[0], capture_output=True, text=True, timeout=1800)
    assert done.returncode == 0, done.stderr
    rows = [json.loads(line) for line in done.stdout.splitlines()]
    assert len(rows) > 150
    for title, default, included, unguarded, low_bit in rows:
        assert "noise" not in (default, included, low_bit), title
        assert (default == "right") == (low_bit == "right"), title
        # The guard is never put on a file that would have been read right.
        assert (default == "right") == (unguarded == "right"), title
        assert default == "right" or not title.startswith("diffusion_models"), title
    assert sum(unguarded == "noise" for *_, unguarded, _ in rows) > 30
