"""Tiny random models that see, as transformers saves them, and what stock mlx-vlm makes of them."""

import functools
import json
import shutil

import mlx.core as mx
import numpy as np
import torch
from converted import tensors
from PIL import Image, ImageDraw
from tiny_checkpoints import EOS, write_json
from tiny_transformers import randomised, save_model, tiny_config
from transformers import CONFIG_MAPPING, AutoModelForImageTextToText

SPECIAL = [
    *("<image>", "<start_of_image>", "<eoi>", "<video>", "<audio>", "[IMG_BREAK]", "[IMG_END]"),
    *("<fake_token_around_image>", "<global-img>", "<end_of_utterance>"),
]
IMAGE, BOI, EOI, VIDEO, AUDIO = range(EOS + 1, EOS + 6)
NAMED = {
    "image_token": "<image>", "boi_token": "<start_of_image>", "eoi_token": "<eoi>",
    "video_token": "<video>", "vision_start_token": "<start_of_image>", "vision_end_token": "<eoi>",
}  # fmt: skip
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ 'MARK' if part.type == 'image' else part.text }}{% endfor %}"
    "{% endif %}<|endoftext|>{% endfor %}{{ 'assistant: ' if add_generation_prompt }}"
)

TOWER = {"hidden_size": 64, "intermediate_size": 96}
SIGLIP = TOWER | {
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 32,
    "patch_size": 8,
}
PIXTRAL = SIGLIP | {"image_size": 64, "head_dim": 32, "hidden_act": "silu"}
QWEN_TOWER = TOWER | {
    "depth": 2, "num_heads": 2, "out_hidden_size": 64, "num_position_embeddings": 16,
}  # fmt: skip
QWEN_IDS = {
    "image_token_id": IMAGE, "video_token_id": VIDEO,
    "vision_start_token_id": BOI, "vision_end_token_id": EOI,
}  # fmt: skip
QWEN_PROCESSOR = {"patch_size": 16, "size": {"shortest_edge": 64**2, "longest_edge": 128**2}}
MROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_interleaved": True}
HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "rope_parameters": MROPE | {"partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]},
}
WINDOWED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 32}
GEMMA4_TEXT = WINDOWED | {"global_head_dim": 32, "vocab_size_per_layer_input": 320}
GEMMA4 = {
    "vision_config": TOWER | {
        "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 32,
        "position_embedding_size": 64, "patch_size": 16, "use_clipped_linears": True,
    },
    "image_token_id": IMAGE, "boi_token_id": BOI, "eoi_token_id": EOI, "video_token_id": VIDEO,
    "audio_token_id": AUDIO,
}  # fmt: skip
GEMMA4_PROCESSOR = {"image_processor": {"max_soft_tokens": 70}}
EARS = {
    "hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2, "output_proj_dims": 64,
    "subsampling_conv_channels": [128, 32],
}  # fmt: skip


def qwen(kind, text, tower=None):
    outer = QWEN_IDS | {"vision_config": QWEN_TOWER | (tower or {})}
    return kind, f"{kind}_text", text, outer, "<start_of_image><image><eoi>", QWEN_PROCESSOR, {}


# The model's type and its language model's; their settings; the template's mark for a picture;
# and the settings of the image processor and of the whole processor.
FAMILIES = {
    "qwen3_5": qwen("qwen3_5", HYBRID),
    "qwen3_5_moe": qwen("qwen3_5_moe", HYBRID),
    "qwen3_vl": qwen(
        "qwen3_vl",
        {"rope_parameters": MROPE | {"mrope_section": [4, 2, 2]}},
        {"deepstack_visual_indexes": [0]},
    ),
    "qwen2_5_vl": qwen(
        "qwen2_5_vl",
        {"rope_parameters": MROPE | {"mrope_interleaved": False, "mrope_section": [4, 2, 2]}},
        {"patch_size": 16, "window_size": 64, "fullatt_block_indexes": [1]},
    ),
    "gemma3": (
        "gemma3", "gemma3_text", WINDOWED | {"query_pre_attn_scalar": 16},
        {
            "vision_config": SIGLIP | {"vision_use_head": False}, "mm_tokens_per_image": 4,
            "image_token_index": IMAGE, "boi_token_index": BOI, "eoi_token_index": EOI,
        },
        "<start_of_image>",
        {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 32, "width": 32}},
        {"image_seq_length": 4},
    ),
    "gemma4": (
        "gemma4", "gemma4_text", GEMMA4_TEXT | {"hidden_size_per_layer_input": 32},
        GEMMA4 | {"audio_config": EARS}, "<image>", {}, GEMMA4_PROCESSOR,
    ),
    "gemma4_moe": (
        "gemma4", "gemma4_text",
        GEMMA4_TEXT | {
            "hidden_size_per_layer_input": 0, "enable_moe_block": True, "top_k_experts": 4,
            "use_bidirectional_attention": "vision", "sliding_window": 256,
        },
        GEMMA4, "<image>", {}, GEMMA4_PROCESSOR,
    ),
    "mistral3": (
        "mistral3", "mistral", {"sliding_window": None},
        {"vision_config": PIXTRAL, "image_token_index": IMAGE},
        "<image>",
        {"image_processor_type": "PixtralImageProcessor", "patch_size": 8}
        | {"size": {"longest_edge": 64}},
        {"patch_size": 8, "spatial_merge_size": 2, "image_token": "<image>"},
    ),
    "idefics3": (
        "idefics3", "llama", {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0}},
        {"vision_config": SIGLIP, "image_token_id": IMAGE, "pad_token_id": EOS},
        "<image>",
        {
            "image_processor_type": "Idefics3ImageProcessor", "do_image_splitting": False,
            "size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 32},
        },
        {"image_seq_len": 4},
    ),
}  # fmt: skip


@functools.cache
def seeing_model(family):
    kind, text_kind, text, outer, *_ = json.loads(json.dumps(FAMILIES[family]))
    torch.manual_seed(0)
    inner = tiny_config(text_kind, max_position_embeddings=1024, pad_token_id=0, **text)
    config = CONFIG_MAPPING[kind](
        text_config=inner.to_dict(), tie_word_embeddings=kind.startswith("gemma"), **outer
    )
    return randomised(AutoModelForImageTextToText.from_config(config, attn_implementation="eager"))


def save_seeing(family, folder):
    *_, mark, image_settings, settings = FAMILIES[family]
    save_model(seeing_model(family), folder)
    tokenizer = (folder / "tokenizer.json").read_text()
    for number, token in enumerate(SPECIAL):
        tokenizer = tokenizer.replace(f"<|extra_{number}|>", token)
    (folder / "tokenizer.json").write_text(tokenizer)
    stated = json.loads((folder / "tokenizer_config.json").read_text())
    write_json(folder / "tokenizer_config.json", stated | {"extra_special_tokens": NAMED})
    (folder / "chat_template.jinja").write_text(TEMPLATE.replace("MARK", mark))
    write_json(folder / "preprocessor_config.json", image_settings)
    write_json(folder / "processor_config.json", settings)
    return folder


def with_prediction_head(source):
    stored, config = tensors(source), json.loads((source / "config.json").read_text())
    mx.eval(stored)
    block = "model.language_model.layers.1."
    head = {f"mtp.layers.0.{k.removeprefix(block)}": v * 2 for k, v in stored.items() if block in k}
    head["mtp.fc.weight"] = mx.random.normal((64, 128), key=mx.random.key(0)) * 0.1
    for number, norm in enumerate(("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"), 1):
        head[f"mtp.{norm}.weight"] = mx.full(64, 0.125 * number)
    mx.save_safetensors(str(source / "model.safetensors"), stored | head, {"format": "pt"})
    config["text_config"]["mtp_num_hidden_layers"] = 1
    write_json(source / "config.json", config)
    return source


def copy_of(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / folder.name)


def draw_circle(path, colour="red"):
    picture = Image.new("RGB", (96, 96), "white")
    ImageDraw.Draw(picture).circle((40, 52), 30, colour)
    picture.save(path)
    return path


def stock_inputs(folder, picture, question="What is it?"):
    from mlx_vlm import prompt_utils, utils

    config = utils.load_config(folder)
    utils.get_model_and_args(config)
    processor = utils.load_processor(folder, add_detokenizer=False)
    text = prompt_utils.apply_chat_template(processor, config, question, num_images=1)
    inputs = utils.prepare_inputs(processor, images=[str(picture)], prompts=text)
    del inputs["attention_mask"]
    return inputs


def stock_vlm_logits(folder, inputs, in_float32=True):
    from mlx_vlm import utils

    model = utils.load_model(folder)
    if in_float32:
        model.set_dtype(mx.float32)
    mx.disable_compile()
    try:
        return np.array(model(mask=None, **inputs).logits.astype(mx.float32))
    finally:
        mx.enable_compile()


def torch_logits_with(family, inputs):
    given = {key: torch.tensor(np.array(value)) for key, value in inputs.items()}
    given = {
        key: value if value.is_floating_point() else value.long() for key, value in given.items()
    }
    if family.startswith(("qwen", "gemma")):
        key = "token_type_ids" if family == "gemma3" else "mm_token_type_ids"
        given[key] = (given["input_ids"] == IMAGE).long()
    if family.startswith("gemma4") and "image_position_ids" not in given:  # it takes patches
        patches = given["pixel_values"][0].unfold(1, 16, 16).unfold(2, 16, 16)
        rows, columns = torch.meshgrid(*map(torch.arange, patches.shape[1:3]), indexing="ij")
        given["pixel_values"] = patches.permute(1, 2, 3, 4, 0).reshape(1, rows.numel(), -1)
        given["image_position_ids"] = torch.stack([columns, rows], -1).reshape(1, -1, 2)
    with torch.no_grad():
        return seeing_model(family)(**given, use_cache=False).logits.numpy()
