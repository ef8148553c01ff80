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

    if processes := _tables(document.get("config"), "process"):
        tool, datasets = "ai-toolkit", [each for process in processes for each in _tables(process, "datasets")]
        folders, models = (
            _texts(datasets, "folder_path", "dataset_path"),
            _texts(processes[0].get("model"), "name_or_path"),
        )
        flags = {"--caption-extension": _texts(datasets, "caption_ext"), "--prefix": _texts(processes, "trigger_word")}
    elif isinstance(document.get("directory"), list) or (_texts(document, "dataset") and "model" in document):
        tool, flags = "diffusion-pipe", {}
        named = [each for each in map(located, _texts(document, "dataset")) if each.exists()]
        folders = _texts(_tables(parse(named[0], options.encoding) if named else document, "directory"), "path")
        models = _texts(document.get("model"), "diffusers_path", "checkpoint_path", "ckpt_path")
    elif is_yaml(file.name):
        raise InputError(f"{file} is YAML, which is not an input. Name a file of prompts or a folder of images.")
    else:
        return
    problem = f"{file} is a config of {tool}, and hachimi reads only those of kohya's sd-scripts and musubi-tuner."
    if not folders:
        raise InputError(f"{problem} Give its dataset's folders to `hachimi extract` instead.")
    flags["--model"] = [str(at) if (at := located(model)).exists() else redact(model) for model in models[:1]]
    store = str(file.parent / f"{file.name.partition('.')[0]}-store")
    words = [*dict.fromkeys(str(located(folder)) for folder in folders), "--caption-lines", "whole"]
    words += [f"{flag}={values[0]}" for flag, values in flags.items() if len(set(values)) == 1]
    command = shlex.join(["hachimi", "extract", *words, "--out", store])
    advice = f"To encode the captions in its folders, run `{command}`."
    if not models:
        advice += " Name your model with --model."
    if tool == "ai-toolkit":
        advice += f" For SDXL, `{shlex.join(['hachimi', 'export', store, '--format', tool])}` then writes its caches."
    raise InputError(f"{problem} {advice}")


def _tables(parent: Any, key: str) -> list[Table]:
    found = parent.get(key) if isinstance(parent, dict) else None
    return [each for each in (found if isinstance(found, list) else [found]) if isinstance(each, dict)]


def _texts(tables: Any, *keys: str) -> list[str]:
    """The texts that a table, or a list of them, has under these keys."""
    values = (each.get(key) for each in _tables({"": tables}, "") for key in keys)
    return [value for value in values if isinstance(value, str) and value]
