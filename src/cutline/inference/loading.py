"""`cutline.load`, which opens any supported model for captioning."""

from cutline.data.dataset import StrPath
from cutline.errors import CutlineError
from cutline.inference.checkpoints import find_checkpoint, open_model_directory, pin_model_revision
from cutline.inference.model import Model
from cutline.inference.pretrained_model import DEFAULT_MODEL, SmolVlmCheckpoint
from cutline.inference.trained_model import TrainedModel
from cutline.inference.transformers_model import TransformersCheckpoint, load_transformers_adapter
from cutline.utils.devices import DeviceConfig, check_device_options, might_have_gpu
from cutline.utils.parameter_names import format_parameter
from cutline.utils.progress import logger


def load(
    model: StrPath | None = None,
    *,
    device: str = "auto",
    precision: str = "auto",
    prompt: str | None = None,
    max_tokens: int | None = None,
) -> Model:
    """Load a model for captioning.

    Args:
        model: A Cutline model or export, a transformers image-text-to-text checkpoint or a PEFT
            adapter: a directory, or `OWNER/NAME[@REVISION]` on the Hugging Face hub. Defaults to
            HuggingFaceTB/SmolVLM-256M-Instruct.
        device: `auto`, `cpu`, `cuda`, `cuda:N` or `mps`. An export runs only on the CPU.
        precision: `auto`, `int8` or `float`. `auto` is float on a GPU and int8 on the CPU, except
            that a ViT + GPT-2 checkpoint runs in float and an export in its exported precision.
        prompt: The instruction for a pretrained model. Defaults to a request for one sentence.
        max_tokens: The maximum number of new tokens for a pretrained model, from 1 to 1,024.
            Defaults to 128.

    Returns:
        A `Model`. Call its `caption` method.

    Raises:
        CutlineError: The model is missing, corrupt or unsupported, the device is unavailable, or a
            parameter does not apply to this kind of model.
    """
    check_device_options(device, precision)
    model = pin_model_revision(DEFAULT_MODEL if model is None else model)
    checkpoint = find_checkpoint(model)
    if checkpoint and (smolvlm := SmolVlmCheckpoint.from_directory(checkpoint[0])):
        return smolvlm.load_model(DeviceConfig.resolve(device, precision), prompt, max_tokens)
    if general := TransformersCheckpoint.find(model):
        return general.load_model(device, precision, prompt, max_tokens)
    if prompt is not None or max_tokens is not None:
        raise CutlineError(
            f"Only a pretrained vision-language model takes {format_parameter('prompt')} or "
            f"{format_parameter('max_tokens')}, and {model} is not one."
        )
    is_int8 = precision != "float" and device in ("auto", "cpu") and not might_have_gpu()
    directory = open_model_directory(model, allow_export=True, onnx_only=is_int8)
    if reasons := directory.config.unusable_reasons:
        logger.warning("Training found %s not usable. %s", model, " ".join(reasons))
    if directory.config.stored_encoder is None:
        return load_transformers_adapter(directory, device, precision)
    if export_precision := directory.config.export_precision:
        if device not in ("auto", "cpu") or precision not in ("auto", export_precision):
            raise CutlineError(
                f"{model} is an export, which runs in {export_precision} on a CPU. It cannot run "
                f"with {format_parameter('device', device)} and "
                f"{format_parameter('precision', precision)}."
            )
        return TrainedModel(directory, DeviceConfig("cpu", export_precision))
    if precision == "auto" and not directory.config.has_onnx_graphs:
        precision = "float"
    return TrainedModel(directory, DeviceConfig.resolve(device, precision))
