"""The functions of sd-scripts that the launcher replaces, and the checks that its code still works as they assume.

They are all called in the training process, before the first step. DataLoader workers need none of them.
"""

import argparse
import contextlib
import dataclasses
import functools
import importlib
import inspect
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import xxhash

from hachimi_ray.errors import HachimiError, InputError
from hachimi_ray.integrations.kohya.encoder_check import check_encoder, check_settings, check_tokens, check_weights
from hachimi_ray.integrations.kohya.feed import TRAINERS, Feed, Outputs, Sample
from hachimi_ray.integrations.kohya.matching import Image, Match, StoredCaptions
from hachimi_ray.prompts.kohya_variants import CaptionSettings

TESTED = "0.10.1"


def _misfit(problem: str) -> HachimiError:
    return HachimiError(
        f"This version of sd-scripts does not fit the launcher: {problem}. Use sd-scripts {TESTED}, upgrade "
        "hachimi-ray-light, or train without the launcher after `hachimi export STORE --format kohya`."
    )


@contextlib.contextmanager
def _using_kohya() -> Iterator[None]:
    """Reports a name or signature that sd-scripts has changed."""
    try:
        yield
    except (AttributeError, KeyError, TypeError) as error:
        raise _misfit(f"{type(error).__name__}: {error}") from None


def _replace(owner: Any, name: str, replacement: Callable[..., Any], parameters: list[str]) -> None:
    """`replacement` is called with the original function, and then with that function's arguments."""
    original = getattr(owner, name)
    if (found := list(inspect.signature(original).parameters))[: len(parameters)] != parameters:
        raise _misfit(f"{name} takes ({', '.join(found)})")

    @functools.wraps(original)
    def replaced(*arguments: Any, **keywords: Any) -> Any:
        return replacement(original, *arguments, **keywords)

    setattr(owner, name, replaced)


def _image(key: str, info: Any, subset: Any) -> Image:
    # Read one by one, because a renamed setting would otherwise count as turned off.
    settings = {field.name: getattr(subset, field.name) for field in dataclasses.fields(CaptionSettings)}
    return Image(key, info.caption, CaptionSettings.of(settings))


def _sample(key: str, info: Any, subset: Any, match: Match) -> Sample:
    first = xxhash.xxh32_intdigest(ascii(key).encode()) if info.num_repeats == 1 else None
    return Sample(
        match.texts, match.variants, first, subset.caption_dropout_rate, subset.caption_dropout_every_n_epochs
    )


def _unloaded_t5(*_: object, **__: object) -> Any:
    """Takes the place of kohya's T5, which it would load only to move it about."""

    def refuse(*_: object) -> None:
        raise _misfit("it ran T5, which the launcher does not load")

    transformers = importlib.import_module("transformers")
    sizes = dict.fromkeys(["vocab_size", "d_model", "d_kv", "d_ff", "num_layers", "num_heads"], 1)
    model = transformers.T5EncoderModel(transformers.T5Config(feed_forward_proj="gated-gelu", **sizes))
    model.register_forward_pre_hook(refuse)
    return model


class _Witness(Feed):
    """A feed that remembers what it gave."""

    def __init__(self, feed: Feed) -> None:
        self._feed = feed
        self.given: list[list[np.ndarray]] = []

    def load_outputs_npz(self, sample: Sample) -> list[np.ndarray]:
        self.given.append(self._feed.load_outputs_npz(sample))
        return self.given[-1]


class Hooks:
    def __init__(self, captions: StoredCaptions, *, check_encoder: bool) -> None:
        self._captions, self._check_encoder = captions, check_encoder
        self._has_t5 = bool(captions.windows.layout.max_length)
        self._args: dict[str, Any] = {}
        self._feed: Callable[[Any], Feed] | None = None  # from kohya's counter of epochs
        self._datasets: list[Any] = []

    def install(self) -> None:
        try:
            train_util = importlib.import_module("library.train_util")
        except ModuleNotFoundError as error:
            raise InputError(
                f"Can't import sd-scripts: {error}. Run the launcher in kohya's environment, on a script in its folder."
            ) from None
        accelerator = importlib.import_module("accelerate").Accelerator
        with _using_kohya():
            dataset = train_util.BaseDataset
            _replace(train_util, "read_config_from_file", self._read_arguments, ["args", "parser"])
            _replace(dataset, "is_text_encoder_output_cacheable", lambda *_, **__: True, ["self"])
            _replace(dataset, "new_cache_text_encoder_outputs", self._match, ["self", "models", "accelerator"])
        _replace(accelerator, "prepare_data_loader", self._connect, ["self", "data_loader"])

    def _read_arguments(self, original: Callable[..., Any], *arguments: Any, **keywords: Any) -> argparse.Namespace:
        """Sees the script's settings once its command line and its config file are merged."""
        args = original(*arguments, **keywords)
        self._args = vars(args)
        is_chroma = self._args.get("model_type") == "chroma"
        if "cache_text_encoder_outputs" not in self._args or is_chroma != (self._captions.family == "chroma"):
            raise self._other_script()
        if self._has_t5 and "t5xxl" not in self._args:
            raise self._other_script()
        _refuse_unsupported(self._args, check_encoder=self._check_encoder)
        args.cache_text_encoder_outputs = True
        if self._has_t5 and not self._args.get("sample_prompts"):  # kohya encodes those itself
            with _using_kohya():
                for module, name in (("flux_utils", "load_t5xxl"), ("sd3_utils", "flux_utils_load_t5xxl")):
                    _replace(importlib.import_module(f"library.{module}"), name, _unloaded_t5, ["ckpt_path"])
        return args

    def _other_script(self) -> InputError:
        family = self._captions.family
        return InputError(
            f"This script did not ask for cached {family} embeddings, so it would not train on the store. Run "
            f"{TRAINERS[family].scripts} of sd-scripts {TESTED}."
        )

    def _match(self, _: object, dataset: Any, models: list[Any], accelerator: Any) -> None:
        """Runs where kohya would fill its cache, and gives each image a `Sample` instead of a file."""
        captions = self._captions
        with _using_kohya():
            strategies = importlib.import_module("library.strategy_base")
            tokenizing = strategies.TokenizeStrategy.get_strategy()
            encoding = strategies.TextEncodingStrategy.get_strategy()
            if type(encoding).__name__ != TRAINERS[captions.family].strategy:
                raise self._other_script()
            length = 1 if self._has_t5 else (tokenizing.max_length - 2) // captions.windows.layout.tokens
            if self._has_t5:
                check_settings(captions, self._args, tokenizing.t5xxl_max_length)
            images = [_image(key, info, dataset.image_to_subset[key]) for key, info in dataset.image_data.items()]
        matches = captions.match(images, length)
        with _using_kohya():
            for (key, info), match in zip(dataset.image_data.items(), matches, strict=True):
                info.text_encoder_outputs_npz = _sample(key, info, dataset.image_to_subset[key], match)
        if not self._args.get("skip_cache_check"):
            captions.verify(matches, accelerator.process_index, accelerator.num_processes)

        def tokenize(text: str) -> Any:
            with _using_kohya():
                return tokenizing.tokenize(text)

        def encode(text: str) -> Any:
            with _using_kohya():
                return encoding.encode_tokens(tokenizing, models, tokenizing.tokenize(text))

        check_tokens(captions, matches, tokenize, length)
        outputs = Outputs(captions.windows, captions.family, length)
        if self._check_encoder and self._has_t5:
            check_weights(captions, self._args)
        elif self._check_encoder and matches:
            in_bf16 = accelerator.mixed_precision == "bf16" or models[0].dtype == torch.bfloat16
            check_encoder(captions, matches, encode, outputs, in_bf16=in_bf16)
        self._feed = functools.partial(Feed, outputs, tokenizing.tokenize)
        self._datasets.append(dataset)
        if variants := sum(len(match.variants) for match in matches):
            accelerator.print(f"hachimi: {len(matches):,} images draw from {variants:,} captions in {captions.root}")

    def _connect(
        self, original: Callable[..., Any], accelerator: Any, data_loader: Any, *rest: Any, **more: Any
    ) -> Any:
        """Runs just before training. Loads a batch of each dataset, to see that it holds the store's embeddings."""
        if len(data_loader.dataset):  # kohya makes an empty loader when it has nothing to validate
            if not self._feed:
                raise self._other_script()
            state = random.getstate()
            with _using_kohya():
                feed = self._feed(data_loader.collate_fn.current_epoch)
                for dataset in data_loader.dataset.datasets:
                    self._try_batch(dataset, feed)
            self._use(feed)
            random.setstate(state)
        return original(accelerator, data_loader, *rest, **more)

    def _try_batch(self, dataset: Any, feed: Feed) -> None:
        if not len(dataset):
            return
        witness = _Witness(feed)
        self._use(witness)
        loaded = dataset[0]["text_encoder_outputs_list"] or []
        expected = [np.stack(arrays) for arrays in zip(*witness.given, strict=True)]
        if not expected or len(loaded) != len(expected) or not all(map(np.array_equal, loaded, expected)):
            raise _misfit("its batches do not hold the embeddings from the store")

    def _use(self, feed: Feed) -> None:
        for dataset in self._datasets:
            dataset.text_encoder_output_caching_strategy = feed


def _refuse_unsupported(args: dict[str, Any], *, check_encoder: bool) -> None:
    if args.get("train_text_encoder") or not args.get("network_train_unet_only", True):
        fix = "Remove --train_text_encoder" if args.get("train_text_encoder") else "Add --network_train_unet_only"
        raise InputError(f"Stored embeddings can't be used to train the text encoders. {fix}.")
    for name in ("weighted_captions", "dataset_class", "use_t5xxl_cache_only"):
        if args.get(name):
            raise InputError(f"The launcher does not support --{name}. Remove it, or train without the launcher.")
    if args.get("base_weights") and check_encoder:
        raise InputError(
            "kohya merges --base_weights into the text encoders only after the launcher has checked them. Pass the "
            "same files to `hachimi extract --lora`, and put --skip-encoder-check before the store."
        )
