"""ONNX Runtime's exception classes, and the error for a part of its interface that we lack."""

from typing import TYPE_CHECKING, NoReturn

from wgpu_runtime.errors import DeviceError, Error, InputError, ModelError, UnsupportedError


class NoSuchFile(ModelError):
    """The model's file, or its external data, is missing."""


class NeverRaised(Error):
    """For the faults of features that we lack, which packages may still name."""


#: By ONNX Runtime's name, our class for the same faults. Its two general ones stand for any.
EXCEPTIONS: dict[str, type[Error]] = {
    "InvalidArgument": InputError,
    "NoSuchFile": NoSuchFile,
    "NotImplemented": UnsupportedError,
    **dict.fromkeys(["Fail", "RuntimeException"], Error),
    **dict.fromkeys(["InvalidGraph", "InvalidProtobuf", "NoModel"], ModelError),
    **dict.fromkeys(["DeviceReset", "EngineError", "EPFail"], DeviceError),
    **dict.fromkeys(
        ["ModelLoadCanceled", "ModelLoaded", "ModelRequiresCompilation", "NotFound"], NeverRaised
    ),
}


class LackingError(UnsupportedError, AttributeError):
    """Also an AttributeError, since packages probe for newer features with `hasattr`."""


def lack(owner: str, name: str) -> NoReturn:
    raise LackingError(
        f"{owner}.{name} does not exist in wgpu-runtime, which has only a part of ONNX Runtime's "
        "interface. Do without it, or use onnxruntime itself."
    )


class Subset:
    """Base of the classes that have only some members of their namesakes in ONNX Runtime."""

    __slots__ = ()

    if not TYPE_CHECKING:  # With __getattr__, a type checker would accept any misspelt name.

        def __getattr__(self, name: str) -> NoReturn:
            lack(type(self).__name__, name)
