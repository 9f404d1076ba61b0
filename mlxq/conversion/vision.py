"""What a conversion settles about a model's towers: whether they are kept, and on what pictures."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from mlxq.conversion.request import ConversionRequest
from mlxq.converters.architectures.roots import is_tower
from mlxq.errors import DamagedModel, MlxqError
from mlxq.files.mlx_folder import is_processor_file
from mlxq.listener import Listener
from mlxq.models import mlx_vlm_bridge
from mlxq.models.layer_names import block_number
from mlxq.network.build import Network
from mlxq.network.layers import Layer, quantizable_layers
from mlxq.network.vision import StreamedVisionModel, VisionModel, build_vision_model, towers_of
from mlxq.text.shipped import CALIBRATION
from mlxq.text.user_file import UserText
from mlxq.vision.chats import drawn, process_some, users_chats
from mlxq.vision.processor import Processed, Processor

_LONGEST_CHAT = 4096  # tokens: a chat goes through the model in one batch
# Classes cast their inputs to the type of these layers' weights, which must so be floats.
_TAKES_RAW_INPUTS = re.compile(r"patch_embed|pos_proj|relative_k_proj")


@dataclass(frozen=True)
class VisionSetup:
    vision_model: VisionModel
    # Both are None if no picture can be put through the model here.
    streamed: StreamedVisionModel | None = None
    processor: Processor | None = None
    chats: list[Processed] = field(default_factory=list)  # to calibrate on

    @property
    def layers(self) -> dict[str, Layer]:
        """The towers' layers that can be quantized, in the order of their calls."""
        towers = self.streamed and self.streamed.towers
        found = towers.layers if towers else quantizable_layers(self.vision_model.towers.model)
        return {
            name: found[name]
            for name in (towers.order if towers else found)
            if f"{name}.weight" in self.vision_model.tensors
            and found[name].kind == "linear"
            and not _TAKES_RAW_INPUTS.search(name)
            and not (towers and name in towers.wiring.float_only)
        }

    @property
    def connectors(self) -> frozenset[str]:
        """The layers between a tower and the language model that mlx-vlm quantizes too."""
        outside = (name for name in self.layers if block_number(name) is None)
        return frozenset(name for name in outside if not mlx_vlm_bridge.is_left_float(name))


def prepare_vision(
    request: ConversionRequest,
    network: Network,
    files: Mapping[str, bytes],
    file: UserText | None,
    listener: Listener,
) -> VisionSetup | None:
    """Return None for a folder that will hold no towers."""
    count = request.recipe.calibration_pictures
    own = file if file and file.picture_chats and count != 0 else None
    vision = _with_processor(request, _vision_model(request, network, listener), files, listener)
    if not (vision and vision.processor):
        if own or count:
            listener.warn("This conversion takes no pictures, so it is calibrated on text alone.")
        return vision
    if not request.recipe.calibrates or count == 0:
        return vision
    chats = users_chats(own) if own else drawn(CALIBRATION)
    tokens = request.recipe.calibration_tokens or request.recipe.method.tokens
    processed = process_some(vision.processor, chats, tokens // 2, count)
    if own and count and len(processed) < count:
        listener.warn(f"{own.path} gives only {len(processed)} of the {count} pictures wanted.")
    longest = network.window_length(_LONGEST_CHAT)
    fitting = [chat for chat in processed if len(chat.ids) <= longest]
    if len(fitting) < len(processed):
        listener.warn(
            f"{len(processed) - len(fitting)} of {len(processed)} chats about pictures are left "
            f"out of the calibration, as they are longer than {longest:,} tokens."
        )
    return VisionSetup(vision.vision_model, vision.streamed, vision.processor, fitting)


def _vision_model(
    request: ConversionRequest, network: Network, listener: Listener
) -> VisionModel | None:
    needs_towers = isinstance(network.model, mlx_vlm_bridge.LanguageModel)
    if request.options.text_only:
        return None
    if not (needs_towers or towers_of(network)):
        if any("audio" in name for name in network.unused):
            listener.warn(
                f"{request.source} hears and does not see. mlxq keeps an audio tower only beside "
                "a vision tower, so this folder will be for text only."
            )
        elif any(map(is_tower, network.unused)):
            listener.warn(
                f"{request.source} holds a tower that its config does not describe, so this folder "
                "will be for text only. --config FILE gives the multimodal model's."
            )
        return None
    if not mlx_vlm_bridge.is_installed():
        listener.warn(
            f"{request.source} also sees, and this folder will be for text only. To keep its "
            f"towers: {mlx_vlm_bridge.INSTALL}"
        )
        return None
    try:
        return build_vision_model(network, listener)
    except DamagedModel:
        raise
    except MlxqError as error:
        fault = f"The towers of {request.source} cannot be kept. {error}"
        if needs_towers:
            raise MlxqError(f"{fault} --text-only converts its language model.") from error
        listener.warn(f"{fault} This folder will be for text only.")
        return None


def _with_processor(
    request: ConversionRequest,
    vision_model: VisionModel | None,
    files: Mapping[str, bytes],
    listener: Listener,
) -> VisionSetup | None:
    if vision_model is None:
        return None
    trusted = request.options.trust_remote_code
    if not trusted and any(b'"auto_map"' in files[n] for n in filter(is_processor_file, files)):
        listener.warn(
            f"The processor of {request.source} names code of its own, which is neither run nor "
            "copied without --trust-remote-code."
        )
    try:
        processor = Processor(
            files, vision_model.towers.config, trusted, request.source, splits=False
        )
        sample = processor.process(next(drawn(CALIBRATION)))
        return VisionSetup(vision_model, StreamedVisionModel(vision_model, sample), processor)
    except DamagedModel:
        raise
    except MlxqError as error:
        listener.warn(f"The towers are kept, but no picture is used to fit or to score. {error}")
        return VisionSetup(vision_model)
