"""Finds a model's bytes and parses them, naming the cause when they are not a model."""

import contextlib
import os
import posixpath
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, TYPE_CHECKING, TypeAlias

import onnx
from google.protobuf.message import DecodeError

from wgpu_runtime.errors import ModelError, UnsupportedError
from wgpu_runtime.files import open_regular, reason
from wgpu_runtime.graph.data_file import DataFile, FileVersion
from wgpu_runtime.graph.validation import validate_proto
from wgpu_runtime.limits import MAX_NESTING, MAX_PROTO_BYTES

if TYPE_CHECKING:
    from huggingface_hub import HfUri

ModelSource: TypeAlias = (
    str | os.PathLike[str] | bytes | bytearray | memoryview | IO[bytes] | onnx.ModelProto
)

HUB_PREFIX = "hf://"
#: Enough of a file's start to recognise other formats.
_HEAD_BYTES = 256


@dataclass
class Origin:
    """Where a model comes from, and the files and memory that loading it has used so far."""

    #: What errors call it.
    name: str
    path: Path | None = None
    #: The address on the Hugging Face Hub, if the model came from there.
    hub: "HfUri | None" = None
    #: The state of `path` when it was read. None if the model was not that whole file.
    version: FileVersion | None = None
    #: The open external data files, by the `location` that the model gives them.
    data_files: dict[str, DataFile] = field(default_factory=dict)
    #: The total size of the sparse weights so far, once dense.
    dense_bytes: int = 0

    def sibling(self, relative: str) -> Path:
        """The path of a file beside the model. For a Hub model, it is downloaded if missing."""
        assert self.path is not None
        path = self.path.parent / relative
        if self.hub is not None and not path.exists():
            folder = posixpath.dirname(self.hub.path_in_repo)
            return download(self.hub, posixpath.join(folder, relative))
        return path


def read_model(source: ModelSource, title: str | None = None) -> tuple[onnx.ModelProto, Origin]:
    """`title` is what messages call a ModelProto."""
    if isinstance(source, onnx.ModelProto):
        origin = Origin(title or "the ModelProto")
        return _checked(source, b"", origin), origin
    if isinstance(source, bytes | bytearray | memoryview):
        content, origin = bytes(source), Origin("the given bytes")
    elif isinstance(source, str | os.PathLike):
        origin = _locate(os.fsdecode(source))
        content = _read_file(origin)
    elif hasattr(source, "read"):
        name = getattr(source, "name", None)
        is_file = isinstance(name, str) and os.path.isfile(name)
        origin = Origin(str(name), Path(str(name)).absolute()) if is_file else Origin("the stream")
        content = _read_stream(source, origin)
        origin.version = _version_if_whole(origin.path, len(content))
    else:
        raise ModelError(
            f"A model cannot be loaded from {type(source).__name__}. Pass a path, an hf:// "
            "address, bytes, an open file, an onnx.ModelProto or a torch.nn.Module."
        )
    return _parse(content, origin), origin


def reread_model(origin: Origin) -> tuple[onnx.ModelProto, Origin] | None:
    """Read the model's file again. None if it has changed or is gone."""
    again = Origin(origin.name, origin.path, origin.hub, data_files=dict(origin.data_files))
    try:
        content = _read_file(again)
    except ModelError:
        return None
    return (_parse(content, again), again) if again.version == origin.version else None


def _version_if_whole(path: Path | None, length: int) -> FileVersion | None:
    """The file's version, unless the stream started within it or decompressed it."""
    if path is not None:
        with contextlib.suppress(OSError), open_regular(path) as file:
            version = FileVersion.of(file)
            return version if version.size == length else None
    return None


def _locate(text: str) -> Origin:
    if not text.startswith(HUB_PREFIX):
        return Origin(text, Path(os.path.expanduser(text)).absolute())
    hub = _parse_hub_address(text)
    return Origin(text, download(hub, hub.path_in_repo), hub)


def _parse_hub_address(text: str) -> "HfUri":
    try:
        from huggingface_hub import parse_hf_uri
    except ImportError as error:
        raise ModelError(
            "Loading from hf:// needs huggingface_hub 1.13 or newer. Install it: "
            "pip install --upgrade huggingface_hub"
        ) from error
    remedy = "Write it as hf://OWNER/NAME[@REVISION]/FILE.onnx."
    try:
        hub = parse_hf_uri(text)
    except ValueError as error:
        raise ModelError(f"{text} names no file: {error} {remedy}") from error
    if hub.type == "bucket" or not hub.path_in_repo:
        raise ModelError(f"{text} names no file of a repository. {remedy}")
    return hub


def download(hub: "HfUri", file: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(hub.id, file, repo_type=hub.type, revision=hub.revision))
    except Exception as error:
        raise ModelError(
            f"{file} could not be downloaded from {hub.id}: {error}\nCheck the address and the "
            "network, or load a local copy."
        ) from error


def _read_file(origin: Origin) -> bytes:
    assert origin.path is not None
    try:
        with open_regular(origin.path) as file:
            origin.version = FileVersion.of(file)
            if origin.version.size > MAX_PROTO_BYTES:
                raise _too_long(origin.version.size, file.read(_HEAD_BYTES), origin)
            return file.readall()
    except (OSError, ValueError) as error:
        raise ModelError(
            f"{origin.name} cannot be read: {reason(error)}. Give the path of an ONNX file."
        ) from error


def _read_stream(stream: IO[bytes], origin: Origin) -> bytes:
    try:
        return b"" + stream.read()
    except (OSError, ValueError, TypeError) as error:
        raise ModelError(
            f'{origin.name} cannot be read as bytes: {error}. Open it in mode "rb".'
        ) from error


def _parse(content: bytes, origin: Origin) -> onnx.ModelProto:
    if not content:
        raise ModelError(f"{origin.name} is empty. Download or export the model again.")
    if len(content) > MAX_PROTO_BYTES:
        raise _too_long(len(content), content[:_HEAD_BYTES], origin)
    try:
        model = onnx.ModelProto.FromString(content)
    except DecodeError as error:
        if "depth" in str(error).lower():
            raise UnsupportedError(
                f"{origin.name} is nested too deeply to be parsed. Subgraphs may be {MAX_NESTING} "
                "deep: flatten its branches and loops."
            ) from error
        model = onnx.ModelProto()
    return _checked(model, content[:_HEAD_BYTES], origin)


def _checked(model: onnx.ModelProto, head: bytes, origin: Origin) -> onnx.ModelProto:
    if model.graph.output and model.opset_import:
        return validate_proto(model, origin.name)
    if model.HasField("graph"):
        lacks = "operator set" if model.graph.output else "outputs"
        cause = f"declares no {lacks}: it is truncated or incomplete. Export the model again."
    else:
        cause = "is not an ONNX model, or is truncated. Download or export it again."
    raise ModelError(f"{origin.name} {_other_format(head) or cause}")


def _too_long(size: int, head: bytes, origin: Origin) -> ModelError:
    cause = (
        f"has {size:,} bytes, and an ONNX file holds at most {MAX_PROTO_BYTES:,}. If it is "
        "external data, load the .onnx file beside it."
    )
    return ModelError(f"{origin.name} {_other_format(head) or cause}")


def _other_format(head: bytes) -> str | None:
    if head.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the model. Fetch the real file with `git lfs pull`."
    if head.removeprefix(b"\xef\xbb\xbf").lstrip().lower().startswith((b"<!doctype", b"<html")):
        return "is an HTML page, not a model. Download the raw file, not the page that shows it."
    if head.startswith((b"PK\x03\x04", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")):
        return (
            "is a PyTorch or zip file, not ONNX. Open it with PyTorch, and pass the module to "
            "load() with example_inputs, or export it with torch.onnx.export."
        )
    if head[4:8] == b"ORTM":
        return "is in ONNX Runtime's .ort format, not ONNX. Load the .onnx file it was made from."
    if head[8:10] == b'{"':
        return "is a safetensors file, which has weights but no graph. Export the model to ONNX."
    return None
