"""The server's options, and from them the options of each model that it offers (see `hachimi_ray.options`)."""

import contextlib
import dataclasses
import math
from dataclasses import dataclass
from typing import Any, get_args, get_origin

from hachimi_ray.errors import InputError
from hachimi_ray.location import is_uri, redact
from hachimi_ray.options import ModelOptions, Options, fill, option

MIB = 2**20

# How long a stopping replica may take to finish the requests that it has accepted.
DRAIN_SECONDS = 600

# For each of a replica's tokenizer queues, the size in characters of the largest request that it accepts.
TOKENIZER_QUEUE_CHARS = (16_000, 128_000, math.inf)
DEFAULT_NAME = "default"  # of a model that is given as --model

_FIELDS = {field.name: field for field in dataclasses.fields(ModelOptions)}


@dataclass(frozen=True)
class ServeOptions(Options):
    """How many replicas run, what each accepts, and which models and LoRAs requests may choose."""

    min_replicas: int = option(
        1,
        "The minimum number of replicas (copies of the encoders). With 0, an idle server releases its hardware.",
        least=0,
    )
    max_replicas: int | None = option(
        None, "The maximum number of replicas. The default is as many as fit on the GPUs, or 1 on a CPU.", least=1
    )
    gpus_per_replica: float | None = option(
        None,
        "The fraction of a GPU that each replica uses, or 0 to run on CPUs. The default is 1 if there are GPUs.",
        least=0,
        most=1,
    )
    cpus_per_replica: int | None = option(
        None,
        "The number of CPU cores that each replica reserves and computes on. By default, CPU replicas divide all the "
        "cores, up to 16 each, and GPU replicas reserve none.",
        least=1,
    )
    target_requests: int | None = option(
        None,
        "Add a replica when there are more open requests per replica than this. The default is 32 on a GPU "
        "and 4 on a CPU.",
        least=1,
    )
    upscale_delay: float = option(5.0, "How many seconds the load must stay high before a replica is added.", least=0)
    downscale_delay: float = option(
        300.0, "How many seconds the load must stay low before a replica is removed.", least=0
    )
    cache_mb: int = option(512, "The size of each replica's cache of embeddings, in MiB.", least=0)
    requests_mb: int = option(
        2048, "The memory for each replica's open requests, including replies that are not read yet, in MiB.", least=8
    )
    max_queue: int = option(
        512, "The maximum number of requests in each of a replica's encoder and tokenizer queues.", least=1
    )
    max_wait: float = option(240.0, "Refuse a request whose expected wait is longer than this many seconds.", least=0)
    # The indices of truncated prompts must fit in a header.
    max_prompts: int = option(256, "The maximum number of prompts per request.", least=1, most=2048)
    max_prompt_chars: int = option(20_000, "The maximum number of characters per prompt.", least=1, most=1_000_000)
    max_body_mb: int = option(2, "The maximum size of a request body, in MiB.", least=1)
    no_auth: bool = option(False, "Allow an address other than loopback although HACHIMIMT_API_KEY is not set.")
    no_access_log: bool = option(False, "Don't write a line for each request to Ray's log folder.")
    log_prompts: bool = option(False, "Write each request's prompts to the replica's log.")
    checkpoint: tuple[str, ...] = option(
        (),
        "Serve a model under a name that requests can choose. You can repeat this option. The default model is "
        "--model if it is given, which may be one of these names, and otherwise the first checkpoint.",
        metavar="NAME=MODEL",
    )
    model_option: tuple[str, ...] = option(
        (),
        "Give one model its own value of a model option, as in flux:max_length=256. An empty value stands for the "
        "option's default. You can repeat this option.",
        metavar="NAME:OPTION=VALUE",
    )
    settle_seconds: float = option(
        10.0, "Use a model's new files only once none of them has changed for this many seconds.", least=0
    )
    lora_dir: str | None = option(
        None, "A folder of .safetensors LoRAs, which requests can choose by their file names.", metavar="DIR"
    )
    models_mb: int | None = option(
        None,
        "The memory for the models that each replica keeps loaded, in MiB. The default is half of the replica's "
        "share of the GPU's memory, or on a CPU of the free memory.",
        least=0,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_replicas is not None and self.min_replicas > self.max_replicas:
            raise InputError(f"--min-replicas {self.min_replicas} is more than --max-replicas {self.max_replicas}.")
        self.checkpoints()

    def checkpoints(self) -> dict[str, str]:
        """The models of --checkpoint, by name."""
        models: dict[str, str] = {}
        for given in self.checkpoint:
            name, _, model = given.partition("=")
            if not name or not model or is_uri(name):
                example = "NAME=MODEL, such as anime=anime.safetensors"
                raise InputError(f"--checkpoint takes {example}, not {redact(given)!r}.")
            if name in models:
                raise InputError(f"--checkpoint gives the name {name!r} twice. Give each model its own name.")
            models[name] = model
        return models

    @property
    def max_reply_windows(self) -> int:
        """Padding can multiply a request's size by --max-windows, so replies have their own limit."""
        return max(1024, 2 * self.max_prompts)

    @property
    def max_queued_windows(self) -> int:
        return 16 * self.max_queue

    @property
    def max_queued_chars(self) -> int:
        """Limits a tokenizer queue's memory, and its waiting time until its speed has been measured."""
        return 32_000 * self.max_queue


def without_model(model: ModelOptions, options: ServeOptions) -> ModelOptions:
    """The options to use if --model was not given: the first checkpoint, if there is one, takes its place."""
    return dataclasses.replace(model, model=next(iter(options.checkpoints()), model.model))


def named_models(model: ModelOptions, options: ServeOptions) -> dict[str, ModelOptions]:
    """The default model comes first. `--model` is either the name of a checkpoint or one more model."""
    sources = options.checkpoints()
    if model.model in sources:
        sources = {model.model: sources[model.model], **sources}
    elif DEFAULT_NAME in sources:
        raise InputError(
            f"--model is served under the name {DEFAULT_NAME!r}, which a --checkpoint also has. Rename that checkpoint."
        )
    else:
        sources = {DEFAULT_NAME: model.model, **sources}
    models = {}
    for name, own in _own_options(options, list(sources)).items():
        try:
            (models[name],) = fill(vars(model) | own | {"model": sources[name]}, ModelOptions)
        except InputError as error:
            raise InputError(f"--model-option for {name}: {error}") from None
    return models


def _own_options(options: ServeOptions, names: list[str]) -> dict[str, dict[str, Any]]:
    own: dict[str, dict[str, Any]] = {name: {} for name in names}
    for given in options.model_option:
        target, equals, text = given.partition("=")
        name, _, option = target.rpartition(":")
        if not name or not equals or "://" in target:
            example = "NAME:OPTION=VALUE, such as flux:max_length=256"
            raise InputError(f"--model-option takes {example}, not {redact(given)!r}.")
        if name not in own:
            raise InputError(f"--model-option: there is no model {name!r}. The models are: {', '.join(names)}.")
        if (option := option.replace("-", "_")) == "model":
            raise InputError("--model-option can't choose a model's files. Give them with --checkpoint NAME=MODEL.")
        own[name][option] = _value(option, text, own[name].get(option, ()))
    return own


def _value(option: str, text: str, earlier: Any) -> Any:
    """An unknown option, or text that is not of the option's type, is left for `fill` to explain."""
    if (field := _FIELDS.get(option)) is None:
        return text
    if not text:
        return field.default
    if get_origin(field.type) is tuple:
        return (*earlier, text)
    kinds: tuple[Any, ...] = get_args(field.type) or (field.type,)
    with contextlib.suppress(ValueError):
        return kinds[0](text)
    return text
