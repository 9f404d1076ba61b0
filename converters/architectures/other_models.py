"""Refuses, from the config alone, a model that does not write text."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING

from mlxq.errors import MlxqError
from mlxq.models.mlx_lm_bridge import is_in_mlx_lm
from mlxq.models.mlx_vlm_bridge import claims_vision

_ENCODER_TYPE = re.compile(r".*(bert|clip|siglip|mpnet|electra).*")
_ENCODER_CLASS = re.compile(r".*For(MaskedLM|SequenceClassification|TokenClassification)")


def refuse_other_models(config: Mapping[str, Any], where: Path | str) -> None:
    kind = config.get("model_type")
    if not isinstance(kind, str) or kind not in CONFIG_MAPPING:
        return
    if "model_file" in config or is_in_mlx_lm(kind):
        return
    from transformers.models.auto.feature_extraction_auto import FEATURE_EXTRACTOR_MAPPING_NAMES

    classes = config["architectures"] if isinstance(config.get("architectures"), list) else []
    usual = getattr(CONFIG_MAPPING[kind], "is_encoder_decoder", False)
    if kind in FEATURE_EXTRACTOR_MAPPING_NAMES and not claims_vision(config):
        what, tool = "a speech or audio model", "mlx-audio converts those"
    elif config.get("is_encoder_decoder", usual) is True:
        what, tool = "an encoder-decoder model", "The t5 folder of mlx-examples runs T5 and its kin"
    elif _ENCODER_TYPE.fullmatch(kind) or any(_ENCODER_CLASS.fullmatch(str(c)) for c in classes):
        what, tool = "an embedding model", "mlx-embeddings converts those"
    else:
        return
    raise MlxqError(f"{where} is {what} ({kind}), and mlxq takes language models. {tool}.")
