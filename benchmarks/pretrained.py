"""Real pretrained models, INT8 against float32: speed end to end, and how often they agree.

python benchmarks/pretrained.py    # needs transformers, and espeak-ng to speak the sentences
"""

import copy
import io
import itertools
import random
import re
import subprocess
import time
from collections.abc import Callable, Sequence
from typing import Any

import soundfile
import soxr
import torch
import transformers

from comfy_int8 import quantize_model
from comfy_int8.bench.timing import describe_machine

SUBJECTS = [
    "My sister",
    "The old teacher",
    "Our new neighbour",
    "Everyone in the office",
    "The driver",
]
DEEDS = [
    "loved the film",
    "hated the cold soup",
    "bought a small red car",
    "waited for the train",
    "wrote a wonderful letter",
    "lost the keys again",
    "enjoyed a long walk in the park",
    "complained about the noise",
]
TIMES = ["yesterday", "this morning", "on Friday night", "last summer", "before dinner"]
SENTENCES = [" ".join(words) + "." for words in itertools.product(SUBJECTS, DEEDS, TIMES)]
random.Random(0).shuffle(SENTENCES)


def compare(name: str, kind: Any, inputs: Sequence[Any], run: Callable[[Any, Any], object]) -> None:
    """The two models take turns on each input."""
    model = kind.from_pretrained(name, dtype=torch.float32).eval()
    models = (model, quantize_model(copy.deepcopy(model)))
    seconds, same = [0.0, 0.0], 0
    with torch.inference_mode():
        for one in models:
            run(one, inputs[0])
        for item in inputs:
            results = []
            for i, one in enumerate(models):
                start = time.perf_counter()
                results.append(run(one, item))
                seconds[i] += time.perf_counter() - start
            same += results[0] == results[1]
    print(
        f"{name}: {same} of {len(inputs)} agree; {seconds[0] / len(inputs) * 1e3:.0f} ms in float32, "
        f"{seconds[1] / len(inputs) * 1e3:.0f} ms in INT8, {seconds[0] / seconds[1]:.2f}x",
        flush=True,
    )


def spoken(sentence: str) -> Any:
    command = ["espeak-ng", "-v", "en-us", "-s", "150", "--stdout", sentence]
    samples, rate = soundfile.read(io.BytesIO(subprocess.check_output(command)), dtype="float32")
    return soxr.resample(samples, rate, 16000)


def speech(name: str) -> None:
    processor: Any = transformers.AutoProcessor.from_pretrained(name)

    def transcribe(model: Any, samples: Any) -> list[str]:
        features = processor(samples, sampling_rate=16000, return_tensors="pt").input_features
        ids = model.generate(features, language="en", max_new_tokens=40)
        return re.findall(r"\w+", processor.decode(ids[0], skip_special_tokens=True).lower())

    clips = [spoken(sentence) for sentence in SENTENCES[:40]]
    compare(name, transformers.WhisperForConditionalGeneration, clips, transcribe)


def text(name: str, kind: Any, sentences: Sequence[str]) -> None:
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)

    def predict(model: Any, sentence: str) -> int:
        logits = model(**tokenizer(sentence, return_tensors="pt")).logits
        return int(logits.flatten(0, -2)[-1].argmax())

    compare(name, kind, sentences, predict)


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    print(describe_machine())
    speech("openai/whisper-small")
    classifier = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    text(classifier, transformers.AutoModelForSequenceClassification, SENTENCES)
    openings = [sentence.rsplit(" ", 1)[0] for sentence in SENTENCES]
    text("HuggingFaceTB/SmolLM2-135M-Instruct", transformers.AutoModelForCausalLM, openings)
