"""`serve`: run a captioning model behind an HTTP API."""

import io
from collections.abc import Sequence

from PIL import Image

from cutline.data.dataset import StrPath
from cutline.data.images import MAX_IMAGE_PIXELS
from cutline.errors import CutlineError
from cutline.inference.loading import load
from cutline.inference.model import Model
from cutline.serving.app import create_app
from cutline.utils.parallel import count_cpu_cores
from cutline.utils.parameter_names import format_parameter
from cutline.utils.progress import logger
from cutline.web.listener import Listener, is_loopback_host


def serve(
    model: StrPath | Model,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    api_key: str | None = None,
    beams: int | None = None,
    prefix: str | None = None,
    banned_words: Sequence[str] = (),
    max_words: int | None = None,
    max_characters: int | None = None,
    device: str = "auto",
    precision: str = "auto",
    queue: int = 64,
    megabytes: float = 50,
    megapixels: float = 110,
) -> None:
    """Caption images over HTTP, until interrupted.

    Args:
        model: A model directory, or a loaded model.
        host: The address to listen on. A non-loopback address requires `api_key`.
        port: The port to listen on. 0 selects a free one.
        api_key: The bearer token that clients must send.
        beams: The beam size. By default, the model's.
        prefix: Text that starts each caption, unless a request gives its own.
        banned_words: Words or phrases that no caption may hold. A request may add to them.
        max_words: The most words in a caption, unless a request gives its own limit.
        max_characters: The same limit, in characters.
        device: The device on which to run the model.
        precision: The numeric precision in which to run the model.
        queue: The maximum number of requests that are uploading, waiting or running.
        megabytes: The maximum size of an upload.
        megapixels: The maximum size of an image.

    Returns:
        None, after an interrupt has stopped the server.

    Raises:
        CutlineError: A limit is out of range, `host` requires `api_key`, the model cannot be
            loaded, or the port is unavailable.
    """
    for name, limit, is_valid, requirement in (
        ("queue", queue, queue >= 1, "at least 1"),
        ("megabytes", megabytes, megabytes > 0, "above 0"),
        (
            "megapixels",
            megapixels,
            0 < megapixels * 1e6 <= MAX_IMAGE_PIXELS,
            f"above 0 and at most {MAX_IMAGE_PIXELS // 10**6}",
        ),
    ):
        if not is_valid:
            raise CutlineError(f"{format_parameter(name, limit)} must be {requirement}.")
    if not api_key and not is_loopback_host(host):
        raise CutlineError(
            f"{format_parameter('host', host)} is not a loopback address, so it requires an API "
            f"key. Pass {format_parameter('api_key')}. The command line also reads CUTLINE_API_KEY."
        )
    if not isinstance(model, Model):
        model = load(model, device=device, precision=precision)
    config = model.create_generation_config(
        beams=beams,
        prefix=prefix,
        banned_words=banned_words,
        max_words=max_words,
        max_characters=max_characters,
    )
    Image.new("RGB", (64, 64)).save(warmup_image := io.BytesIO(), "PNG")
    for thread_count in {1, count_cpu_cores()}:  # so that no request waits for a session to load
        model.caption_batch([warmup_image.getvalue()], config, thread_count)
    with Listener(host, port) as listener:
        app = create_app(
            model,
            config,
            api_key=api_key,
            max_requests=queue,
            max_megabytes=megabytes,
            max_megapixels=megapixels,
        )
        logger.info("Serving on %s", listener.url)
        listener.run(app)
