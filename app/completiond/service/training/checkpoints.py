"""Checks a trainer's folder of full weights against the served model, before any weight changes."""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from transformers import AutoConfig, PreTrainedConfig

from completiond.core.errors import CompletionError, StartupError, first_line, invalid, shown
from completiond.service.loading.source import WEIGHTS, WEIGHTS_INDEX, Source
from completiond.settings import Settings

_WRAPPERS = re.compile(r"^((model|language_model|transformer)\.)*")
"""Whether a name starts with these depends on who saved it."""
_OPTIONAL = re.compile(r"\.(attn|attention)\.(masked_)?bias$|\.inv_freq$|^mtp\.")
"""Buffers and draft layers, which some checkpoints have and transformers does not save."""
_HARMLESS = re.compile(
    r"""_.*|transformers_version|architectures|auto_map|(torch_)?dtype|use_cache|return_dict
    |output_(attentions|hidden_states|router_logits)|(pad|bos|eos)_token_id
    |.*dropout.*|.*pdrop|layerdrop|initializer_range|gradient_checkpointing|router_.*_loss_coef
    |id2label|label2id|problem_type|task_specific_params|unsloth_.*|transformers\.js_config""",
    re.VERBOSE,
)
"""The keys of a config that trainers change, and that the served model does not compute with."""
_JSON_BYTES = 2**26


class Checkpoints:
    def __init__(self, settings: Settings, source: Source) -> None:
        assert settings.weights_dir
        self._root = settings.weights_dir.expanduser().resolve()
        if not self._root.is_dir():
            raise StartupError(f"`weights_dir` names no folder: create {settings.weights_dir}.")
        repo = source.model
        files = [repo.find(name) for name in _file_names(repo.find)]
        if source.config.name != "config.json" or not all(files):
            raise StartupError("`weights_dir` needs a model with config.json and safetensors.")
        self._shapes, self._floats = _layout(filter(None, files))
        self._config = AutoConfig.from_pretrained(
            repo.name,
            revision=repo.revision,
            token=repo.token,
            trust_remote_code=bool(settings.engine_args.get("trust_remote_code")),
        )

    def check(self, place: str, dtype: str) -> Path:
        """The folder, if it has every weight of the model, and all are finite in this dtype."""
        try:
            folder = self._inside(self._root / place)
            if not folder.is_dir():
                raise _bad(f"should be a folder in `weights_dir`; got {shown(place, 400)}.")
            names = _file_names(lambda name: self._find(folder / name))
            strays = {path.name for path in folder.glob("*.safetensors")} - set(names)
            if WEIGHTS in strays or (strays and names == [WEIGHTS]):
                # vLLM and transformers would then read different files.
                raise _bad(f"has {shown(min(strays), 400)} beside its weights. Remove one.")
            files = [self._find(folder / name) for name in names]
            if None in files:
                raise _bad(f"has no {shown(names[files.index(None)], 400)}.")
            if config := self._find(folder / "config.json"):
                self._check_config(_read_json(config))
            shapes, floats = _layout(filter(None, files))
            self._check_shapes(shapes)
            if retyped := (floats ^ self._floats) & shapes.keys() & self._shapes.keys():
                raise _bad(f"has another kind of number in {min(retyped)} than the served model.")
            for file in filter(None, files):
                _check_values(file, getattr(torch, dtype))
        except (
            OSError,
            SafetensorError,
            ValueError,
            LookupError,
            TypeError,
            RecursionError,
        ) as error:
            raise _bad(f"has a file that is cut or broken: {first_line(error)}") from None
        return folder

    def _inside(self, path: Path) -> Path:
        if not (real := Path(os.path.realpath(path))).is_relative_to(self._root):
            raise _bad("should be inside `weights_dir`, and so should all that it links to.")
        return real

    def _find(self, path: Path) -> Path | None:
        return path if self._inside(path).is_file() else None

    def _check_config(self, given: dict[str, Any]) -> None:
        served = self._config
        if (kind := given["model_type"]) != served.model_type:
            raise _bad(f"has a model of type {shown(kind)}, and this one is {served.model_type}.")
        try:
            theirs = type(served).from_dict(given)
        except Exception as error:  # A config's own checks raise all kinds.
            raise _bad(f"has a config.json that is not valid: {first_line(error)}") from None
        for name, new, old in _differences(_as_json(theirs), _as_json(served)):
            raise _bad(
                f"has {shown(name)} of {shown(new)} in config.json, and the served model "
                f"{shown(old)}."
            )

    def _check_shapes(self, shapes: dict[str, list[int]]) -> None:
        tied = getattr(self._config, "tie_word_embeddings", False)
        for name in sorted(shapes.keys() | self._shapes.keys()):
            new, old = shapes.get(name), self._shapes.get(name)
            optional = _OPTIONAL.search(name) or (tied and name == "lm_head.weight")
            if new == old or (optional and None in (new, old)):
                continue
            if new is None:
                raise _bad(f"has no weights for {name}.")
            if old is None:
                raise _bad(f"has weights for {shown(name, 400)}, which the served model lacks.")
            raise _bad(f"has the shape {shown(new)} for {name}, and the served model {old}.")


def _as_json(config: PreTrainedConfig) -> Any:
    """With every default filled in, so that it does not matter which of them a file spells out."""
    return json.loads(config.to_json_string(use_diff=False))


def _differences(
    new: dict[str, Any], old: dict[str, Any], path: str = ""
) -> Iterator[tuple[str, Any, Any]]:
    for name in sorted(new.keys() | old.keys()):
        theirs, ours = new.get(name), old.get(name)
        if theirs == ours or _HARMLESS.fullmatch(name):
            continue
        if isinstance(theirs, dict) and isinstance(ours, dict):
            yield from _differences(theirs, ours, f"{path}{name}.")
        else:
            yield path + name, theirs, ours


def _file_names(find: Callable[[str], Path | None]) -> list[str]:
    index = find(WEIGHTS_INDEX)
    return sorted(set(dict(_read_json(index)["weight_map"]).values())) if index else [WEIGHTS]


def _read_json(path: Path) -> Any:
    with path.open("rb") as file:
        return json.loads(file.read(_JSON_BYTES))


def _layout(files: Iterable[Path]) -> tuple[dict[str, list[int]], set[str]]:
    """Each weight's shape, and the names of those that are unquantized floats."""
    shapes, floats = {}, set()
    for file in files:
        with safe_open(file, "pt") as tensors:
            for saved_as in tensors.keys():  # noqa: SIM118  (It is no dict.)
                name, tensor = _WRAPPERS.sub("", saved_as), tensors.get_slice(saved_as)
                shapes[name] = tensor.get_shape()
                if tensor.get_dtype() in ("F64", "F32", "F16", "BF16") and not _OPTIONAL.search(
                    name
                ):
                    floats.add(name)
    return shapes, floats


def _check_values(file: Path, dtype: torch.dtype) -> None:
    with safe_open(file, "pt") as tensors:
        for name in tensors.keys():  # noqa: SIM118
            tensor = tensors.get_tensor(name)
            if tensor.is_floating_point() and tensor.numel() and not _OPTIONAL.search(name):
                ends = torch.stack(tensor.to(dtype).aminmax())
                if not ends.isfinite().all():
                    raise _bad(f"has a weight in {name} that is not a finite number in {dtype}.")


def _bad(complaint: str) -> CompletionError:
    return invalid("weight_dir", complaint, code="invalid_weights")
