"""The configs of ai-toolkit and diffusion-pipe, which are not inputs. Their folders are, so the refusal names those."""

import shlex
from typing import Any

from hachimi_ray.errors import InputError
from hachimi_ray.location import Location, redact
from hachimi_ray.options import InputOptions
from hachimi_ray.prompts.formats.config_file import Table, choose_base_dir, is_yaml, parse, resolve


def refuse_other_trainers(file: Location, document: Table, options: InputOptions) -> None:
    def located(path: str) -> Location:
        return resolve(file, choose_base_dir([file], options.base_dir, [path]), path)

    # The folders, by the flags that read their captions as the tool does.
    groups: dict[tuple[str, ...], list[str]] = {}
    if processes := _tables(document.get("config"), "process"):
        tool, models = "ai-toolkit", _texts(processes[0].get("model"), "name_or_path")
        for process in processes:
            for dataset in _tables(process, "datasets"):
                for folder in _texts(dataset, "folder_path", "dataset_path"):
                    groups.setdefault(_ai_toolkit_flags(process, dataset), []).append(folder)
    elif isinstance(document.get("directory"), list) or (_texts(document, "dataset") and "model" in document):
        tool, models = "diffusion-pipe", _texts(document.get("model"), "diffusers_path", "checkpoint_path", "ckpt_path")
        named = [each for each in map(located, _texts(document, "dataset")) if each.exists()]
        for folder in _texts(_tables(parse(named[0], options.encoding) if named else document, "directory"), "path"):
            groups.setdefault((), []).append(folder)
    elif is_yaml(file.name):
        raise InputError(f"{file} is YAML, which is not an input. Name a file of prompts or a folder of images.")
    else:
        return
    problem = f"{file} is a config of {tool}, and hachimi reads only those of kohya's sd-scripts and musubi-tuner."
    if not groups:
        raise InputError(f"{problem} Give its dataset's folders to `hachimi extract` instead.")
    model = [f"--model={at if (at := located(path)).exists() else redact(path)}" for path in models[:1]]
    extracts, exports = [], []
    for number, (flags, folders) in enumerate(groups.items(), 1):
        store = str(file.parent / f"{file.name.partition('.')[0]}-store{number if len(groups) > 1 else ''}")
        inputs = dict.fromkeys(str(located(folder)) for folder in folders)
        extracts.append(_command("extract", *inputs, "--caption-lines", "whole", *flags, *model, "--out", store))
        exports.append(_command("export", store, "--format", tool))
    advice = f"To encode the captions in its folders, run {' and '.join(extracts)}."
    if not model:
        advice += " Name your model with --model."
    if any(flag.startswith("--prefix") for flags in groups for flag in flags):
        advice += " Leave out --prefix if the captions already hold the trigger word."
    if tool == "ai-toolkit":
        advice += f" To write its caches for SDXL, then run {' and '.join(exports)}."
    raise InputError(f"{problem} {advice}")


def _ai_toolkit_flags(process: Table, dataset: Table) -> tuple[str, ...]:
    extension = "".join(_texts(dataset, "caption_ext")).removeprefix(".") or "txt"
    files = "--column=caption" if extension == "json" else f"--caption-extension={extension}"
    return (files, *(f"--prefix={word}" for word in _texts([dataset, process], "trigger_word")[:1]))


def _command(*words: str) -> str:
    return f"`{shlex.join(['hachimi', *words])}`"


def _tables(parent: Any, key: str) -> list[Table]:
    found = parent.get(key) if isinstance(parent, dict) else None
    return [each for each in (found if isinstance(found, list) else [found]) if isinstance(each, dict)]


def _texts(tables: Any, *keys: str) -> list[str]:
    """The texts that a table, or a list of them, has under these keys."""
    values = (each.get(key) for each in _tables({"": tables}, "") for key in keys)
    return [value for value in values if isinstance(value, str) and value]
