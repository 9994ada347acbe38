"""Finds a decoder and the files that go with it, in a folder or in a repository of the Hub."""

import json
import os
import re
import shlex
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from wgpu_runtime.errors import InputError, ModelError, suggest
from wgpu_runtime.files import as_path, open_regular, reason
from wgpu_runtime.graph import HUB_PREFIX, Model, download, load

TOKENIZER = "tokenizer.json"
INSTALL = 'Install it: pip install "wgpu-runtime[text]"'
_DEFAULT = "default"
_EMBEDDING = "embed_tokens"
#: Other parts of a model, and the half of an older export that cannot start a text.
_NO_DECODER = re.compile(rf"({_EMBEDDING}|\w*encoder|decoder_with_past_model)(_|$)")
_DECODER = re.compile(r"(decoder_model_merged|decoder_model|model)(_|$)")


@dataclass(frozen=True)
class Repository:
    """A tree of files, on disk or on the Hub."""

    #: With a file's name after it, what `load` takes.
    prefix: str
    files: Collection[PurePosixPath]
    fetch: Callable[[PurePosixPath], Path]
    #: What an exporter calls it.
    name: str


class Export:
    """One variant of an exported decoder, with its tokenizer's and configuration's files."""

    def __init__(self, source: str | os.PathLike[str], variant: str | None) -> None:
        is_hub = isinstance(source, str) and source.startswith(HUB_PREFIX)
        self._repository, within = _on_hub(str(source)) if is_hub else _on_disk(as_path(source))
        files = self._repository.files
        variants = _variants(files, within)
        if not variants:
            raise ModelError(
                f"{source} has no decoder in ONNX. {export_advice(self._repository.name)}"
            )
        self.variant = _choose(variants, variant, str(source))
        self._decoder = variants[self.variant]
        homes = [folder for folder in self._decoder.parents if folder / TOKENIZER in files]
        if not homes:
            raise ModelError(
                f"There is no {TOKENIZER} beside {self.address(self._decoder)}, or above it. Save "
                "one there with transformers:\n"
                "  AutoTokenizer.from_pretrained(NAME).save_pretrained(FOLDER)"
            )
        self._folders = self._decoder.parent, homes[0]

    def address(self, file: PurePosixPath) -> str:
        return f"{self._repository.prefix}/{file}"

    def load_decoder(self) -> Model:
        return load(self.address(self._decoder))

    def load_embedding(self) -> Model | None:
        """The model that makes the inputs of a decoder that has no embedding of its own."""
        suffix = _DECODER.sub("_", self._decoder.stem).rstrip("_")
        files = (self._decoder.with_stem(stem) for stem in (_EMBEDDING + suffix, _EMBEDDING))
        found = [file for file in files if file in self._repository.files]
        return load(self.address(found[0])) if found else None

    def read_text(self, name: str) -> str | None:
        """The file beside the decoder, or else beside the tokenizer. None if there is none."""
        found = [x / name for x in self._folders if x / name in self._repository.files]
        if not found:
            return None
        try:
            with open_regular(self._repository.fetch(found[0])) as file:
                return file.readall().decode("utf-8-sig")
        except (OSError, ValueError) as error:
            raise self.damaged(name, reason(error)) from error

    def read_json(self, name: str) -> dict[str, Any]:
        """Empty if there is no such file."""
        text = self.read_text(name)
        try:
            content = {} if text is None else json.loads(text)
        except (ValueError, RecursionError) as error:
            raise self.damaged(name, error) from error
        if not isinstance(content, dict):
            raise self.damaged(name, "it holds no JSON object")
        return content

    def damaged(self, name: str, cause: object) -> ModelError:
        return ModelError(
            f"{name} of {self._repository.prefix} cannot be read: {cause}. Download or export it "
            "again, or correct it and save it as UTF-8."
        )


def export_advice(name: str = "OWNER/NAME") -> str:
    return (
        "Export the model, and open the folder that this writes. Give the exporter a virtual "
        "environment of its own, as it installs older Hugging Face libraries.\n"
        '  pip install "optimum-onnx[onnxruntime]"\n'
        f"  optimum-cli export onnx --model {shlex.quote(name)} --task text-generation-with-past "
        f"{shlex.quote(PurePosixPath(name).name + '-onnx')}"
    )


def _on_disk(path: Path) -> tuple[Repository, PurePosixPath]:
    """The repository, and the place in it that the path names."""
    if not os.path.exists(path):
        raise ModelError(
            f"{path} does not exist. Give a model's folder, or hf://OWNER/NAME for one on the Hub."
        )
    path = Path(os.path.abspath(path))
    root = path if path.is_dir() else path.parent
    # The Hub's layout keeps the tokenizer above the decoders.
    if root.name == "onnx" and not (root / TOKENIZER).exists():
        root = root.parent
    repository = Repository(str(root), _files_in(root), root.joinpath, str(root))
    return repository, PurePosixPath(path.relative_to(root).as_posix())


def _files_in(root: Path) -> set[PurePosixPath]:
    found = (x for pattern in ("*", "*/*", "*/*/*") for x in root.glob(pattern))
    return {PurePosixPath(x.relative_to(root).as_posix()) for x in found}


def _on_hub(address: str) -> tuple[Repository, PurePosixPath]:
    try:
        from huggingface_hub import list_repo_files, parse_hf_uri, snapshot_download
    except ImportError as error:
        raise ModelError(f"hf:// needs huggingface_hub 1.13 or newer. {INSTALL}") from error
    try:
        hub = parse_hf_uri(address.rstrip("/"))
    except ValueError as error:
        raise ModelError(f"{error} Write it as hf://OWNER/NAME[@REVISION][/FOLDER].") from error
    where: dict[str, Any] = {"repo_type": hub.type, "revision": hub.revision}
    try:
        files = set(map(PurePosixPath, list_repo_files(hub.id, **where)))
    except Exception as error:
        try:  # Without a network, what was downloaded before serves.
            cached = snapshot_download(hub.id, allow_patterns=[], local_files_only=True, **where)
        except Exception:
            raise ModelError(
                f"The files of {hub.id} could not be listed: {error}\nCheck the address and the "
                "network, or open a local copy."
            ) from error
        files = _files_in(Path(cached))
    prefix = address.rstrip("/").removesuffix(hub.path_in_repo).rstrip("/")
    repository = Repository(prefix, files, lambda file: download(hub, str(file)), hub.id)
    return repository, PurePosixPath(hub.path_in_repo)


def _variants(files: Collection[PurePosixPath], within: PurePosixPath) -> dict[str, PurePosixPath]:
    """Each decoder by its short name: "q4" for onnx/model_q4.onnx, "cpu" for cpu/model.onnx."""
    variants = {}
    # Where two get one name, `model` wins over `decoder_model_merged`, and that over the rest.
    for file in sorted(files, key=lambda x: (x.name[:5] == "model", "merged" in x.name, x)):
        is_hidden = any(part.startswith(".") for part in file.parts)
        is_decoder = file.suffix == ".onnx" and not is_hidden and not _NO_DECODER.match(file.stem)
        if is_decoder and file.is_relative_to(within):
            folders = [x for x in file.parts[len(within.parts) : -1] if x != "onnx"]
            suffix = _DECODER.sub("", file.stem) if _DECODER.match(file.stem) else file.stem
            variants["/".join(filter(None, [*folders, suffix])) or _DEFAULT] = file
    return dict(sorted(variants.items()))


def _choose(variants: Mapping[str, PurePosixPath], wanted: str | None, source: str) -> str:
    name = wanted
    if wanted is None:
        name = next(iter(variants)) if len(variants) == 1 else _DEFAULT
    if isinstance(name, str) and name in variants:
        return name
    problem = "several variants." if wanted is None else f"no variant {wanted!r}."
    hint = "" if wanted is None else suggest(wanted, variants)
    raise InputError(f"{source} has {problem}{hint} Choose one of: {', '.join(variants)}.")
