"""Finds a model's bytes and parses them, naming the cause when they are not a model."""

import os
import posixpath
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TypeAlias

import onnx
from google.protobuf.message import DecodeError

from wgpu_runtime.errors import ModelError

ModelSource: TypeAlias = (
    str | os.PathLike[str] | bytes | bytearray | memoryview | IO[bytes] | onnx.ModelProto
)

_HUB_PREFIX = "hf://"


@dataclass(frozen=True)
class Source:
    #: What errors call it.
    name: str
    path: Path | None = None
    #: The hub's repository, revision and file.
    hub: tuple[str, str | None, str] | None = None

    def sibling(self, relative: str) -> Path:
        assert self.path is not None
        path = self.path.parent / relative
        if self.hub is not None and not path.exists():
            repository, revision, file = self.hub
            return _download(
                repository, revision, posixpath.join(posixpath.dirname(file), relative)
            )
        return path


def read_model(source: ModelSource) -> tuple[onnx.ModelProto, Source]:
    if isinstance(source, onnx.ModelProto):
        origin = Source("the ModelProto")
        return _checked(source, b"", origin), origin
    if isinstance(source, bytes | bytearray | memoryview):
        content, origin = bytes(source), Source("the given bytes")
    elif isinstance(source, str | os.PathLike):
        origin = _locate(os.fspath(source))
        content = _read_file(origin)
    elif hasattr(source, "read"):
        name = getattr(source, "name", None)
        is_file = isinstance(name, str) and os.path.isfile(name)
        origin = Source(str(name), Path(str(name)).absolute()) if is_file else Source("the stream")
        content = _read_stream(source, origin)
    else:
        raise ModelError(
            f"A model cannot be loaded from {type(source).__name__}. Pass a path, an hf:// "
            "address, bytes, an open file or an onnx.ModelProto."
        )
    return _parse(content, origin), origin


def reread_model(origin: Source) -> onnx.ModelProto:
    return _parse(_read_file(origin), origin)


def _locate(text: str) -> Source:
    if not text.startswith(_HUB_PREFIX):
        return Source(text, Path(os.path.expanduser(text)).absolute())
    parts = text.removeprefix(_HUB_PREFIX).split("/", 2)
    if len(parts) < 3 or not all(parts):
        raise ModelError(f"{text} names no file. Write it as hf://OWNER/NAME[@REVISION]/FILE.onnx.")
    name, _, revision = parts[1].partition("@")
    hub = f"{parts[0]}/{name}", revision or None, parts[2]
    return Source(text, _download(*hub), hub)


def _download(repository: str, revision: str | None, file: str) -> Path:
    try:
        from huggingface_hub import hf_hub_download
    except ImportError as error:
        raise ModelError(
            "Loading from hf:// needs huggingface_hub. Install it: pip install huggingface_hub"
        ) from error
    try:
        return Path(hf_hub_download(repository, file, revision=revision))
    except Exception as error:
        raise ModelError(
            f"{file} could not be downloaded from {repository}: {error}\nCheck the address and "
            "the network, or load a local copy."
        ) from error


def _read_file(origin: Source) -> bytes:
    assert origin.path is not None
    try:
        return origin.path.read_bytes()
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise ModelError(
            f"{origin.name} cannot be read: {reason}. Check that the path names an ONNX file."
        ) from error


def _read_stream(stream: IO[bytes], origin: Source) -> bytes:
    try:
        return b"" + stream.read()
    except (OSError, ValueError, TypeError) as error:
        raise ModelError(
            f'{origin.name} cannot be read as bytes: {error}. Open it in mode "rb".'
        ) from error


def _parse(content: bytes, origin: Source) -> onnx.ModelProto:
    if not content:
        raise ModelError(f"{origin.name} is empty. Download or export the model again.")
    try:
        model = onnx.ModelProto.FromString(content)
    except DecodeError:
        model = onnx.ModelProto()
    return _checked(model, content[:256], origin)


def _checked(model: onnx.ModelProto, head: bytes, origin: Source) -> onnx.ModelProto:
    if model.graph.output and model.opset_import:
        return model
    if model.HasField("graph"):
        lacks = "operator set" if model.graph.output else "outputs"
        cause = f"declares no {lacks}: it is truncated or incomplete. Export the model again."
    elif head.startswith(b"version https://git-lfs"):
        cause = "is a Git LFS pointer, not the model. Fetch the real file with `git lfs pull`."
    elif head.removeprefix(b"\xef\xbb\xbf").lstrip().lower().startswith((b"<!doctype", b"<html")):
        cause = "is an HTML page, not a model. Download the raw file, not the page that shows it."
    elif head.startswith((b"PK\x03\x04", b"\x80\x02", b"\x80\x04")):
        cause = "is a PyTorch or zip file, not ONNX. Export the model with torch.onnx.export."
    elif head[8:10] == b'{"':
        cause = "is a safetensors file, which has weights but no graph. Export the model to ONNX."
    else:
        cause = "is not an ONNX model, or is truncated. Download or export it again."
    raise ModelError(f"{origin.name} {cause}")
