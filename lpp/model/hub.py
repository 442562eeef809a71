"""Finding a model's files, on the hub or in a folder."""

import json
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from lpp.damage import damaged
from lpp.errors import UserError
from lpp.model.spec import ModelSpec
from lpp.settings import digest

_ADAPTER = "adapter_config.json"


@contextmanager
def fetching(name: str) -> Iterator[None]:
    """Turn a failure to get model `name` into a message that says how to supply it."""
    # For weights in .bin files, transformers would otherwise ask the hub to convert the model.
    os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")
    try:
        yield
    except (UserError, MemoryError):
        raise
    except Exception as error:  # each format's parser fails in its own way
        refuse_damaged(name)
        cause = " ".join(str(error).split())[:300]
        raise UserError(
            f"cannot load the model {name}; give a hub id that this machine can reach, or a folder "
            f"with its config, tokenizer and weights ({cause})"
        ) from error


def refuse_damaged(name: str, pattern: str = "*") -> None:
    """Of model `name`'s files on this machine, those that match `pattern`."""
    from huggingface_hub import try_to_load_from_cache

    folder: Path | None = Path(name)
    if not Path(name).is_dir():
        folder = None
        with suppress(ValueError):  # not a name that the hub could have
            if isinstance(config := try_to_load_from_cache(name, "config.json"), str):
                folder = Path(config).parent
    if folder and (fault := damaged(folder, pattern)):
        raise UserError(f"cannot load the model {name}: {fault}; download or copy it again")


def with_base(model: ModelSpec) -> ModelSpec:
    """An adapter's folder, given as the model, becomes its base model with that adapter."""
    own = Path(model.name)
    named = (own / _ADAPTER).is_file() and not (own / "config.json").exists()
    if named and model.adapter:
        raise UserError(f"{own} is an adapter already, and only one can be used")
    if not (named or model.adapter):
        return model
    folder = Path(model.adapter or own).resolve()
    try:
        base = json.loads((folder / _ADAPTER).read_bytes())["base_model_name_or_path"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"{folder} is not the folder of a peft adapter: {error}") from None
    if named and not base:
        raise UserError(
            f"{folder} names no base model; give that as the model, and this as its adapter"
        )
    tokenizer = str(folder) if (folder / "tokenizer_config.json").is_file() else None
    name, tokenizer = base if named else model.name, model.tokenizer or tokenizer
    return replace(model, name=name, adapter=str(folder), tokenizer=tokenizer)


def folder_version(folder: Path, ignored: Collection[Path] = ()) -> str:
    files = sorted(p for p in folder.iterdir() if p.is_file() and p.resolve() not in ignored)
    return digest([(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files])


def revision(model: ModelSpec, ignored: Collection[Path] = ()) -> str | None:
    """Something that changes whenever the weights behind the model's name do."""
    if model.random_config:
        return None
    if model.adapter:
        base = revision(replace(model, adapter=None), ignored)
        return digest(base, folder_version(Path(model.adapter), ignored))
    if model.is_folder:
        return folder_version(Path(model.name), ignored)
    from huggingface_hub import hf_hub_download

    with fetching(model.name):
        return Path(hf_hub_download(model.name, "config.json")).parent.name  # the commit
