"""KL on answers about photographs, for SmolVLM as mlx-vlm converts it and as mlxq does.

The original, in transformers at float32, answers a question about each of scikit-image's sample
photographs, which no fit sees. Stock mlx-vlm loads each folder, and is scored on those answers.
"""

from dataclasses import dataclass
from importlib.metadata import distribution
from pathlib import Path

import mlx.core as mx
import numpy as np
import torch
from mlx_vlm import prompt_utils, utils
from PIL import Image
from transformers import AutoModelForImageTextToText

from benchmarks.judge import through_torch
from benchmarks.work import Figures, Work, source_folder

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


@dataclass(frozen=True)
class Answer:
    ids: torch.Tensor  # the question and all but the last token of the answer
    pixels: dict[str, np.ndarray]
    log_probabilities: torch.Tensor  # [the answer's tokens, vocabulary]


def measure(work: Work, model: str, rows: tuple[str, ...]) -> Figures:
    answers = _original_answers(source_folder(model))
    return {row: _score(work.path(model, row), answers) for row in rows}


def _original_answers(source: Path) -> list[Answer]:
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


def _score(folder: Path, answers: list[Answer]) -> Figures:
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
    return {
        "bytes": sum(file.stat().st_size for file in folder.glob("*.safetensors")),
        "kl": float(every.mean()),
        "standard_error": float(error),
        "top1": float(torch.cat(agreements).float().mean()),
    }
