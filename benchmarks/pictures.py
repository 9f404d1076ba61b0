"""KL on answers about photographs, for SmolVLM as mlx-vlm converts it and as mlxq does.

    python -m benchmarks.pictures [--work DIR] [--only NAME ...]

The original, in transformers at float32, answers a question about each of scikit-image's sample
photographs, which no fit sees. Stock mlx-vlm loads each folder, and is scored on those answers.
"""

import argparse
import subprocess
import sys
from dataclasses import dataclass
from importlib.metadata import distribution
from pathlib import Path

import mlx.core as mx
import numpy as np
import torch
from huggingface_hub import snapshot_download
from mlx_vlm import prompt_utils, utils
from PIL import Image
from transformers import AutoModelForImageTextToText

from benchmarks.judge import through_torch

SOURCE = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTIONS = {
    "astronaut.png": "Describe this picture in detail.",
    "chelsea.png": "What animal is this, and what does it look like?",
    "coffee.png": "Describe what is on the table.",
    "rocket.jpg": "Describe this picture in detail.",
    "motorcycle_left.png": "Describe this place and what is in it.",
    "camera.png": "Describe what the man is doing.",
    "coins.png": "Describe this picture in detail.",
    "page.png": "What does this page say?",
}
ANSWER_TOKENS = 64
MLXQ = ("-m", "mlxq", "convert", SOURCE, "--uniform")
ROWS = {
    "mlx-vlm": ("-m", "mlx_vlm", "convert", "--hf-path", SOURCE, "-q"),
    "imatrix": (*MLXQ, "--method", "imatrix"),
    "imatrix-no-pictures": (*MLXQ, "--method", "imatrix", "--calibration-pictures", "0"),
    "gptq": (*MLXQ, "--method", "gptq"),
    "gptq-no-pictures": (*MLXQ, "--method", "gptq", "--calibration-pictures", "0"),
}


@dataclass(frozen=True)
class Answer:
    ids: torch.Tensor  # the question and all but the last token of the answer
    pixels: dict[str, np.ndarray]
    log_probabilities: torch.Tensor  # [the answer's tokens, vocabulary]


def original_answers() -> list[Answer]:
    source = Path(snapshot_download(SOURCE, ignore_patterns="onnx/*"))
    config = utils.load_config(source)
    utils.get_model_and_args(config)
    processor = utils.load_processor(source)
    processor.image_processor.do_image_splitting = False
    model = AutoModelForImageTextToText.from_pretrained(source, dtype=torch.float32)
    answers = []
    for name, question in QUESTIONS.items():
        photo = Image.open(distribution("scikit-image").locate_file(f"skimage/data/{name}"))
        text = prompt_utils.apply_chat_template(processor, config, question, num_images=1)
        inputs = utils.prepare_inputs(processor, images=[photo], prompts=text)
        arrays = {key: np.array(value) for key, value in inputs.items()}
        written = model.generate(
            **{key: torch.tensor(value) for key, value in arrays.items()},
            max_new_tokens=ANSWER_TOKENS,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
        )
        pixels = {key: value for key, value in arrays.items() if key.startswith("pixel")}
        expected = torch.cat(written.logits).log_softmax(-1)
        answers.append(Answer(written.sequences[:, :-1], pixels, expected))
    return answers


def score(folder: Path, answers: list[Answer]) -> tuple[float, float, float]:
    """Return the mean KL, its standard error over the answers, and the top-1 agreement."""
    model = utils.load_model(folder)
    model.set_dtype(mx.float32)
    divergences, agreements = [], []
    for answer in answers:
        pixels = {key: mx.array(value) for key, value in answer.pixels.items()}
        with through_torch():
            logits = np.array(model(mx.array(answer.ids.numpy()), **pixels).logits)
        p = answer.log_probabilities
        q = torch.tensor(logits[0, -len(p) :]).log_softmax(-1)
        divergences.append((p.exp() * (p - q)).sum(-1))
        agreements.append(p.argmax(-1) == q.argmax(-1))
    every = torch.cat(divergences)
    excesses = torch.stack([(kl - every.mean()).sum() for kl in divergences])
    error = excesses.std() * len(answers) ** 0.5 / len(every)
    return every.mean(), error, torch.cat(agreements).float().mean()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--work", type=Path, default=Path("build/pictures"), help="keeps folders")
    parser.add_argument("--only", nargs="+", choices=ROWS, default=list(ROWS))
    args = parser.parse_args()
    answers = original_answers()
    print(f"{sum(len(answer.log_probabilities) for answer in answers)} tokens of answers")
    print("| | Weight files | Folder | KL | Top-1 |\n|---|---:|---:|---:|---:|")
    for name in args.only:
        if not (folder := args.work / name).exists():
            command = [sys.executable, *ROWS[name], "--mlx-path", folder]
            subprocess.run(command, check=True, stdout=sys.stderr)
        sizes = (sum(f.stat().st_size for f in folder.glob(g)) for g in ("*.safetensors", "*"))
        kl, error, top1 = score(folder, answers)
        cells = (name, *(f"{size / 1e6:.2f} MB" for size in sizes), f"{kl:.3f} ± {error:.3f}")
        print(f"| {' | '.join(cells)} | {top1:.1%} |", flush=True)


if __name__ == "__main__":
    main()
