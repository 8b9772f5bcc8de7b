"""Two jobs for a CPU, from lines of text: Piper's speech, and distilgpt2 with its KV cache.

    benchmark_text.py WORK_DIR piper [OPTION ...]
    benchmark_text.py WORK_DIR distilgpt2 --model MODEL.onnx [OPTION ...]

It needs huggingface_hub, and piper-tts or tokenizers<1. MODEL.onnx is from `optimum-cli export onnx -m
distilbert/distilgpt2 --task text-generation-with-past`, merged or not. Further options go to `qbisect run`. The judge
uses lines that the run did not see, in a default session on one thread.
"""

import argparse
import json
import os
import re
import resource
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx
import onnxruntime as ort
from huggingface_hub import hf_hub_download

VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
LINES = {"piper": (32, 16, 4, 8), "distilgpt2": (48, 48, 14, 24)}  # given, judged, and the fewest and the most words

Feed = dict[str, np.ndarray]


def sentences(fewest: int, most: int) -> list[str]:
    """From Python's help, in a fixed random order."""
    found = re.findall(r"(?<=\. )[A-Z][a-z ,]+\.", " ".join(" ".join(topics.values()).split()))
    fitting = sorted({line for line in found if fewest <= len(line.split()) <= most})
    return [str(line) for line in np.random.default_rng(0).permutation(fitting)]


@cache
def _voice() -> Any:
    from piper import PiperVoice

    return PiperVoice.load(hf_hub_download(*VOICE), hf_hub_download(VOICE[0], f"{VOICE[1]}.json"))


def piper(path: str) -> Feed:
    voice = _voice()
    ids = voice.phonemes_to_ids(voice.phonemize(Path(path).read_text())[0])
    scales = [voice.config.noise_scale, voice.config.length_scale, voice.config.noise_w_scale]
    return {"input": np.array([ids]), "input_lengths": np.array([len(ids)]), "scales": np.array(scales, np.float32)}


@cache
def _tokenizer() -> Any:
    from tokenizers import Tokenizer

    return Tokenizer.from_file(hf_hub_download("distilbert/distilgpt2", "tokenizer.json"))


def distilgpt2(path: str) -> Feed:
    return {"input_ids": np.array([_tokenizer().encode(Path(path).read_text()).ids])}


def session_of(path: Path) -> ort.InferenceSession:
    """Its random nodes get seeds, so that two models draw alike for as long as their lengths agree."""
    model, options = onnx.load(path), ort.SessionOptions()
    for seed, node in enumerate(sorted((n for n in model.graph.node if "Random" in n.op_type), key=lambda n: n.name)):
        node.attribute.append(onnx.helper.make_attribute("seed", float(seed + 1)))
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return ort.InferenceSession(model.SerializeToString(), options)


def speak(session: ort.InferenceSession, feed: Feed) -> np.ndarray:
    return session.run(None, feed)[0].ravel()


def predict(session: ort.InferenceSession, feed: Feed) -> np.ndarray:
    """Token by token. For each next token: the model's pick, whether that is right, and the true one's surprise."""
    names, tokens, rows = [value.name for value in session.get_inputs()], feed["input_ids"], []
    cache = dict.fromkeys((name for name in names if name.startswith("past")), np.zeros((1, 12, 0, 64), np.float32))
    for at, true in enumerate(tokens[0, 1:]):
        step = {"input_ids": tokens[:, at : at + 1], "attention_mask": np.ones((1, at + 1), np.int64)}
        step |= {"position_ids": np.array([[at]]), "use_cache_branch": np.array([at > 0])} | cache
        logits, *presents = session.run(None, {name: step[name] for name in names})
        cache, logits = dict(zip(cache, presents, strict=True)), logits.ravel() - logits.max()
        rows.append([logits.argmax(), logits.argmax() == true, np.log(np.exp(logits).sum()) - logits[true]])
    return np.array(rows)


def speech_figures(exact: Sequence[np.ndarray], got: Sequence[np.ndarray]) -> dict[str, float]:
    if any(len(one) != len(other) for one, other in zip(exact, got, strict=True)):
        return {"same_lengths": False}
    one, other = np.concatenate(exact), np.concatenate(got)
    return {"same_lengths": True, "sqnr_db": 10 * np.log10(np.sum(one**2) / (np.sum((one - other) ** 2) or 1e-30))}


def token_figures(exact: Sequence[np.ndarray], got: Sequence[np.ndarray]) -> dict[str, float]:
    one, other = np.concatenate(exact).T, np.concatenate(got).T
    return {
        "tokens": one.shape[1],
        "agreement": np.mean(one[0] == other[0]),
        "top1_kept": other[1].mean() / one[1].mean(),
        "perplexity_over_float": np.exp(other[2].mean() - one[2].mean()),
    }


def judged(paths: Sequence[Path], feeds: Sequence[Feed], run: Callable, figures: Callable) -> dict[str, float]:
    sessions, outputs, seconds = list(map(session_of, paths)), ([], []), [0.0, 0.0]  # type: ignore[var-annotated]
    for feed in feeds:
        for index, session in enumerate(sessions):
            start = time.thread_time()
            outputs[index].append(run(session, feed))
            seconds[index] += time.thread_time() - start
    found = figures(*outputs) | {"time_over_float": seconds[1] / seconds[0]}
    return {name: round(float(value), 3) for name, value in found.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("job", choices=LINES)
    parser.add_argument("--model", type=Path)
    given, options = parser.parse_known_args()
    if given.job != "piper" and not given.model:
        parser.error("distilgpt2 needs --model")
    model, work = given.model or Path(hf_hub_download(*VOICE)), given.work / given.job
    (seen, unseen, *words), out = LINES[given.job], work / "out"
    shutil.rmtree(work, ignore_errors=True)
    for index, line in enumerate(sentences(*words)[: seen + unseen]):
        (folder := work / ("given" if index < seen else "judged")).mkdir(parents=True, exist_ok=True)
        (folder / f"{index:03}.txt").write_text(line)
    command = ["run", model, "--samples", work / "given", "--preprocess", f"{__file__}:{given.job}", "--target", "cpu"]
    start = time.monotonic()
    done = subprocess.run([sys.executable, "-m", "qbisect", *map(str, command), "-o", str(out), *options])
    if done.returncode > 1:
        sys.exit(done.returncode)
    figures = {
        "wall_s": round(time.monotonic() - start),
        "cpu_s": round(sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])),
    }
    read, run, score = (piper, speak, speech_figures) if given.job == "piper" else (distilgpt2, predict, token_figures)
    feeds = [read(str(path)) for path in sorted((work / "judged").iterdir())]
    verdict = json.loads((out / "result.json").read_text())["verdict"]
    print(
        json.dumps(
            {"job": given.job, "verdict": verdict} | figures | judged([model, out / "mixed.onnx"], feeds, run, score)
        )
    )


if __name__ == "__main__":
    main()
