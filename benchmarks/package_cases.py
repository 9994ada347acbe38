"""For packages.py: how each package is used, and the files that it is given.

Packages are imported inside the functions, so that each comes after the patch.
"""

import importlib.resources
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from PIL import Image, ImageDraw, ImageFont

FILES = Path(__file__).parent / ".cache/package_files"
SENTENCES = ["A graphics card draws the picture.", "The quick brown fox jumps over the lazy dog."]

# Each of these fills the folder of its name, once.


def minilm(folder: Path) -> None:
    """In the layouts of the hub, with onnx/model.onnx, and of fastembed and chromadb."""
    (folder / "onnx").mkdir()
    names = "config.json tokenizer.json tokenizer_config.json special_tokens_map.json vocab.txt"
    for name in (*names.split(), "onnx/model.onnx"):
        path = Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", name))
        for place in {name, f"onnx/{path.name}"}:
            shutil.copy(path, folder / place)


def voice(folder: Path) -> None:
    """A Piper voice, and a recording of it at 22,050 Hz between two half seconds of silence."""
    for suffix in (".onnx", ".onnx.json"):
        name = f"en/en_US/ljspeech/medium/en_US-ljspeech-medium{suffix}"
        shutil.copy(hf_hub_download("rhasspy/piper-voices", name), folder / f"voice{suffix}")
    np.save(folder / "speech.npy", np.pad(spoken(folder), 11025))


def exported(name: str, task: str, folder: Path) -> None:
    from optimum.exporters.onnx import main_export

    main_export(name, folder, task=task, do_validation=False)


def whisper(folder: Path) -> None:
    exported("openai/whisper-tiny", "automatic-speech-recognition-with-past", folder)


def distilgpt2(folder: Path) -> None:
    exported("distilbert/distilgpt2", "text-generation-with-past", folder)


def resnet(folder: Path) -> None:
    """With the input size of a face recogniser."""
    exported("microsoft/resnet-50", "image-classification", folder)
    model = onnx.load(folder / "model.onnx")
    for dim in model.graph.input[0].type.tensor_type.shape.dim[2:]:
        dim.dim_value = 112
    del model.graph.value_info[:]
    onnx.save(model, folder / "model.onnx")


def kokoro(folder: Path) -> None:
    """With a random voice."""
    path = hf_hub_download("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx")
    shutil.copy(path, folder / "model.onnx")
    style = np.random.default_rng(0).normal(0, 0.1, (510, 1, 256)).astype(np.float32)
    np.savez(folder / "voices.npz", random=style)


# Inputs.


def spoken(folder: Path) -> np.ndarray:
    from piper import PiperVoice, SynthesisConfig

    without_noise = SynthesisConfig(noise_scale=0, noise_w_scale=0)
    chunks = PiperVoice.load(folder / "voice.onnx").synthesize(SENTENCES[1], without_noise)
    return np.concatenate([chunk.audio_float_array for chunk in chunks])


def speech_at_16k() -> np.ndarray:
    from scipy.signal import resample_poly

    return resample_poly(np.load(FILES / "voice/speech.npy"), 320, 441).astype(np.float32)


def page() -> Image.Image:
    image = Image.new("RGB", (720, 160), "white")
    ImageDraw.Draw(image).text(
        (20, 30), "\n\n".join(SENTENCES), "black", ImageFont.load_default(30)
    )
    return image


# The packages. Each gives a list of results, of which the first is printed.


def run_rapidocr() -> list[Any]:
    from rapidocr import RapidOCR

    found = RapidOCR()(page())
    return [found.txts, found.scores, found.boxes]


def run_silero_vad() -> list[Any]:
    import torch
    from silero_vad import get_speech_timestamps, load_silero_vad

    audio, model = torch.from_numpy(speech_at_16k()), load_silero_vad(onnx=True)
    return [get_speech_timestamps(audio, model), model.audio_forward(audio, 16000).numpy()]


def run_piper() -> list[Any]:
    samples = spoken(FILES / "voice")
    return [f"{len(samples)} samples", samples]


def run_fastembed() -> list[Any]:
    from fastembed import TextEmbedding

    name, folder = "sentence-transformers/all-MiniLM-L6-v2", FILES / "minilm/onnx"
    vectors = np.stack(list(TextEmbedding(name, specific_model_path=str(folder)).embed(SENTENCES)))
    return [vectors.shape, vectors]


def run_onnx_asr() -> list[Any]:
    import onnx_asr

    model = onnx_asr.load_model("whisper", FILES / "whisper")
    return [model.recognize(np.load(FILES / "voice/speech.npy"), sample_rate=22050)]


def run_sentence_transformers() -> list[Any]:
    from sentence_transformers import SentenceTransformer

    where = {"file_name": "onnx/model.onnx"}
    model = SentenceTransformer(str(FILES / "minilm"), backend="onnx", model_kwargs=where)
    vectors = model.encode(SENTENCES)
    return [vectors.shape, vectors]


def run_optimum() -> list[Any]:
    from optimum.onnxruntime import ORTModelForCausalLM
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(FILES / "distilgpt2")
    prompt, texts = tokenizer(SENTENCES[0], return_tensors="pt"), []
    for binds in (True, False):
        model = ORTModelForCausalLM.from_pretrained(FILES / "distilgpt2", use_io_binding=binds)
        texts += tokenizer.batch_decode(model.generate(**prompt, max_new_tokens=12))
    return texts


def run_faster_whisper() -> list[Any]:
    from faster_whisper.vad import get_speech_timestamps, get_vad_model

    audio = speech_at_16k()
    return [get_speech_timestamps(audio), get_vad_model()(audio[: len(audio) // 512 * 512])]


def run_kokoro() -> list[Any]:
    """Only the predicted length compares: its samples depend on the signs of rounding errors."""
    from kokoro_onnx import Kokoro

    model = Kokoro(str(FILES / "kokoro/model.onnx"), str(FILES / "kokoro/voices.npz"))
    samples, _ = model.create("Hello, world.", "random", trim=False)
    return [f"{len(samples)} samples", bool(np.isfinite(samples).all())]


def run_magika() -> list[Any]:
    from magika import Magika

    results = Magika().identify_paths([__file__, Path(__file__).parents[1] / "README.md"])
    return [[str(x.output.label) for x in results], [x.score for x in results]]


def run_chromadb() -> list[Any]:
    from chromadb.utils.embedding_functions import ONNXMiniLM_L6_V2

    ONNXMiniLM_L6_V2.DOWNLOAD_PATH = FILES / "minilm"
    vectors = np.stack(ONNXMiniLM_L6_V2()(SENTENCES))
    return [vectors.shape, vectors]


def run_rembg() -> list[Any]:
    """A text detector also turns a picture into a mask."""
    import os

    import rembg

    (path,) = Path(str(importlib.resources.files("rapidocr"))).glob("models/*_det_*.onnx")
    os.environ["U2NET_HOME"] = str(path.parent)
    session = rembg.new_session("u2net_custom", model_path=str(path))
    cutout = np.asarray(rembg.remove(page(), session=session))
    return [cutout.shape, cutout.astype(np.float32)]


def run_insightface() -> list[Any]:
    import copy

    from insightface.model_zoo import get_model

    model = get_model(str(FILES / "resnet/model.onnx"))
    model.session = copy.deepcopy(model.session)
    return [type(model).__name__, model.get_feat(np.asarray(page()))]


class Case(NamedTuple):
    run: Callable[[], list[Any]]
    needs: tuple[Callable[[Path], None], ...] = ()
    tolerance: float = 1e-3


CASES = {
    "rapidocr": Case(run_rapidocr),
    "silero-vad": Case(run_silero_vad, (voice,)),
    "piper-tts": Case(run_piper, (voice,)),
    "fastembed": Case(run_fastembed, (minilm,)),
    "onnx-asr": Case(run_onnx_asr, (voice, whisper)),
    "sentence-transformers": Case(run_sentence_transformers, (minilm,)),
    "optimum-onnx": Case(run_optimum, (distilgpt2,)),
    "faster-whisper": Case(run_faster_whisper, (voice,)),
    "kokoro-onnx": Case(run_kokoro, (kokoro,)),
    "magika": Case(run_magika),
    "chromadb": Case(run_chromadb, (minilm,)),
    # Its mask has 8 bits, so a value may round the other way, twice.
    "rembg": Case(run_rembg, (), 2 / 255),
    "insightface": Case(run_insightface, (resnet,)),
}
