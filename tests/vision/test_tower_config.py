"""The config with which mlx-vlm builds a model's towers."""

import copy

import transformers

from mlxq.converters.architectures.tower_config import for_mlx_vlm
from mlxq.models.mlx_vlm_bridge import build_towers


def test_what_transformers_derives_or_leaves_out_is_stated_for_mlx_vlm():
    config = {
        "model_type": "gemma4_unified",
        "text_config": {"model_type": "gemma4_unified_text", "num_hidden_layers": 6},
        "vision_config": {"model_type": "gemma4_unified_vision", "patch_size": 4},
    }
    theirs = transformers.AutoConfig.for_model(**copy.deepcopy(config))
    ours = build_towers(for_mlx_vlm(config)).config
    assert ours.audio_config is theirs.audio_config is None
    assert ours.vision_config.model_patch_size == theirs.vision_config.model_patch_size == 12
