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
_AUDIO = re.compile(r"audio|speech|sound")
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
    """Return the towers, or None if there are none or they are not wanted. None is lost unasked."""
    if request.options.text_only:
        return None

    def lost(reason: str) -> MlxqError:
        return MlxqError(f"{reason} --text-only converts its language model alone.")

    hears = any(map(_AUDIO.search, network.unused))
    if not (isinstance(network.model, mlx_vlm_bridge.LanguageModel) or towers_of(network)):
        if hears:
            raise lost(
                f"{request.source} has an audio tower, which mlxq keeps only beside a vision tower."
            )
        if any(map(is_tower, network.unused)):
            raise lost(
                f"{request.source} holds a tower that its config does not describe. "
                "--config FILE gives the multimodal model's, and"
            )
        return None
    if not mlx_vlm_bridge.is_installed():
        raise lost(f"{request.source} has a vision tower. To keep it: {mlx_vlm_bridge.INSTALL}.")
    try:
        vision_model = build_vision_model(network, listener)
    except DamagedModel:
        raise
    except MlxqError as error:
        raise lost(f"The towers of {request.source} cannot be kept. {error}") from error
    if hears and not any(map(_AUDIO.search, vision_model.tensors)):
        raise lost(f"mlx-vlm has no place for the audio tower of {request.source}.")
    return vision_model


def _with_processor(
    request: ConversionRequest,
    vision_model: VisionModel | None,
    files: Mapping[str, bytes],
    listener: Listener,
) -> VisionSetup | None:
    if vision_model is None:
        return None
    trusted = request.options.trust_remote_code
    names_code = any(b'"auto_map"' in files[name] for name in filter(is_processor_file, files))
    try:
        processor = Processor(
            files, vision_model.towers.config, trusted, request.source, splits=False
        )
        sample = processor.process(next(drawn(CALIBRATION)))
        streamed = StreamedVisionModel(vision_model, sample)
    except DamagedModel:
        raise
    except MlxqError as error:
        if names_code and not trusted:
            raise MlxqError(
                f"The processor of {request.source} needs code of its own. Add --trust-remote-code "
                f"to run and copy that, or --text-only. {error}"
            ) from error
        listener.warn(f"The towers are kept, but no picture is used to fit or to score. {error}")
        return VisionSetup(vision_model)
    if names_code and not trusted:
        listener.warn(
            f"The processor of {request.source} names code of its own, which is neither run nor "
            "copied without --trust-remote-code."
        )
    return VisionSetup(vision_model, streamed, processor)
