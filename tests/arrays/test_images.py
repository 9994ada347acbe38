"""Pictures to tensors and back, with Pillow as the oracle."""

import numpy as np
import onnx
import pytest
from conftest import open_device
from graphs import assert_same, noise, oracle
from hypothesis import given
from hypothesis import strategies as st
from isolation import isolated
from PIL import Image
from processes import script

import wgpu_runtime as wr

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
COPIES = "COPY_SRC|COPY_DST"


def pixels(*shape, low=0, high=256):
    return np.random.default_rng(shape).integers(low, high, shape, np.uint8)


def unit(image):
    """From 0 to 1, as one NCHW picture."""
    return (np.atleast_3d(image).transpose(2, 0, 1)[None] / 255).astype(np.float32)


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "PA", "RGB", "RGBA", "CMYK", "YCbCr", "HSV"])
def test_every_mode_gives_what_pillow_converts_it_to(software_device, mode):
    source = Image.fromarray(pixels(5, 7, 4))
    image = (source if mode in ("LA", "P", "RGBA") else source.convert("RGB")).convert(mode)
    rgba = np.asarray(image.convert("RGBA"))
    for channels in ("RGB", "BGR", "RGBA", "BGRA"):
        actual = wr.from_image(image, channels=channels, device=software_device)
        assert_same(actual.numpy(), unit(rgba[..., ["RGBA".index(c) for c in channels]]))
    for channels in ("L", "LA"):
        grey = wr.from_image(image, channels=channels, device=software_device).numpy()
        assert np.abs(grey - unit(Image.fromarray(rgba).convert(channels))).max() < 0.51 / 255


@pytest.mark.parametrize("dtype", ["<u2", ">u2", np.int32, np.float32])
def test_deep_images_keep_their_depth(software_device, dtype):
    values = np.array([[0, 1, 257], [40000, 65534, 65535]])
    image = Image.fromarray((values / 65535 if dtype == np.float32 else values).astype(dtype))
    actual = wr.from_image(image, channels="L", device=software_device)
    assert_same(actual.numpy()[0, 0], (values / 65535).astype(np.float32), 1e-6)


@given(
    sides=st.tuples(*[st.integers(1, 70)] * 4), resample=st.sampled_from(["bilinear", "bicubic"])
)
def test_resizing_is_within_one_level_of_pillow(device, sides, resample):
    # Away from black and white, since Pillow also clamps between its two passes.
    image = Image.fromarray(pixels(*sides[:2], 3, low=50, high=200))
    expected = image.resize(sides[:1:-1], Image.Resampling[resample.upper()])
    actual = wr.from_image(image, sides[2:], resample=resample, device=device).numpy()
    assert np.abs(actual - unit(expected)).max() < 1.01 / 255


@pytest.mark.parametrize("size", [(3, 4), (12, 16), (5, 13)])
def test_nearest_picks_pillows_pixels(software_device, size):
    image = Image.fromarray(pixels(6, 8))
    actual = wr.from_image(image, size, resample="nearest", channels="L", device=software_device)
    assert_same(actual.numpy(), unit(image.resize(size[::-1], Image.Resampling.NEAREST)))


def prepare(image, **options):
    return wr.from_image(image, 16, crop=14, mean=MEAN, std=STD, **options)


def test_a_classifiers_preparation_eager_compiled_and_saved(device, tmp_path):
    array = pixels(30, 47, 3)
    cropped = np.asarray(Image.fromarray(array).resize((25, 16), Image.BILINEAR))[1:15, 5:19]
    mean, std = (np.float32(x)[:, None, None] for x in (MEAN, STD))
    tensor = wr.tensor(array, device)
    eager = prepare(tensor).numpy()
    assert np.abs(eager - (unit(cropped) - mean) / std).max() < 1.01 / 255 / min(STD)
    compiled = wr.compile(lambda image: prepare(image))
    assert_same(compiled(tensor).numpy(), eager)
    compiled.save(tmp_path / "prepare.onnx")
    (saved,) = oracle(onnx.load(tmp_path / "prepare.onnx"), {"image": array})
    assert np.abs(saved - eager).max() < 1.01 / 255 / min(STD)
    assert_same(prepare(tensor, layout="NHWC").numpy(), eager.transpose(0, 2, 3, 1))
    assert_same(prepare(tensor, dtype=np.float16).numpy(), eager.astype(np.float16), 1e-3)
    assert_same(tensor.numpy(), array)


def test_batches_lists_and_untidy_arrays(software_device):
    batch = pixels(3, 4, 5, 3)
    expected = np.concatenate([unit(each) for each in batch])
    for given_as in (
        batch,
        list(map(Image.fromarray, batch)),
        np.asfortranarray(batch),
        batch / 255,
    ):
        assert_same(wr.from_image(given_as, device=software_device).numpy(), expected)
    assert_same(wr.from_image(batch, scale=1, device=software_device).numpy(), expected * 255)
    assert wr.from_image(batch[:0], (2, 2), device=software_device).shape == (0, 3, 2, 2)
    floats = wr.tensor(noise(1, 4, 5, 3), software_device)
    wr.from_image(floats, layout="NHWC")[...] = 0
    assert_same(floats.numpy(), noise(1, 4, 5, 3))


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("channels", ["L", "LA", "RGB", "BGR", "BGRA"])
def test_the_way_back_gives_the_same_pixels(software_device, layout, channels):
    array, count = pixels(9, 7, len(channels)), len(channels)
    options = {"channels": channels, "layout": layout, "mean": 0.4, "std": np.arange(1, count + 1)}
    tensor = wr.from_image(array, device=software_device, **options)
    assert_same(np.atleast_3d(wr.to_image(tensor, **options)), array)
    assert_same(wr.to_image(tensor, into="array", **options), array[None])
    assert_same(wr.to_image(tensor[0], into="tensor", **options).numpy(), array)


def test_the_way_back_rounds_and_clamps(device):
    values = np.float32([[-np.inf, -1, 0.4 / 255, 0.6 / 255, 254.6 / 255, 2, np.inf, np.nan]])
    tensor, expected = wr.tensor(values, device), np.uint8([[0, 0, 0, 1, 255, 255, 255, 0]])
    assert_same(wr.to_image(tensor, into="array"), expected)
    assert_same(wr.compile(lambda x: wr.to_image(x, into="tensor"))(tensor).numpy(), expected)
    assert wr.to_image(tensor, (2, 4)).size == (4, 2)
    assert wr.to_image(tensor > 1, into="array").tolist() == [[0, 0, 0, 0, 0, 255, 255, 0]]
    assert wr.to_image(wr.tensor([[-3, 7, 300]], device), into="array").tolist() == [[0, 7, 255]]


FORMATS = {
    "rgba8unorm": "RGBA",
    "rgba8unorm-srgb": "RGBA",
    "bgra8unorm": "BGRA",
    "bgra8unorm-srgb": "BGRA",
    "r8unorm": "L",
    "rg8unorm": "RG",
    "r16float": "L",
    "rgba16float": "RGBA",
    "r32float": "L",
    "rgba32float": "RGBA",
}


@pytest.mark.parametrize("size", [(5, 3, 1), (256, 2, 2)], ids=["padded", "layers"])
@pytest.mark.parametrize("format", FORMATS)
def test_textures_both_ways(software_device, format, size):
    handle, stored = software_device.wgpu_device, FORMATS[format]
    raw = pixels(*size[::-1], len(stored))
    expected = (raw / 255).astype(np.float32)
    if "float" in format:
        raw = (expected * 4 - 1).astype(np.float16 if "16" in format else np.float32)
        expected = raw.astype(np.float32)
    source, target = (handle.create_texture(size=size, format=format, usage=COPIES) for _ in "ab")
    rows = {"bytes_per_row": raw[0, 0].nbytes, "rows_per_image": size[1]}
    handle.queue.write_texture({"texture": source}, raw, rows, size)
    channels = "RGBA" if len(stored) == 4 else stored
    tensor = wr.from_image(source, channels=channels)
    order = [stored.index(name) for name in channels]
    assert_same(tensor.numpy(), expected[..., order].transpose(0, 3, 1, 2))
    assert wr.to_image(tensor, into=target, channels=channels) is target
    written = b"".join(
        handle.queue.read_texture({"texture": target, "origin": (0, 0, at)}, rows, (*size[:2], 1))
        for at in range(size[2])
    )
    assert written == raw.tobytes()


def test_a_picture_is_fitted_to_its_texture(software_device):
    handle = software_device.wgpu_device
    texture = handle.create_texture(size=(6, 4, 1), format="bgra8unorm", usage=COPIES)
    wr.to_image(np.full((2, 3), 0.2), into=texture)
    written = handle.queue.read_texture({"texture": texture}, {"bytes_per_row": 24}, (6, 4, 1))
    assert bytes(written) == bytes([51, 51, 51, 255] * 24)


def misuse_textures():
    device = open_device()
    tensor = wr.from_image(pixels(4, 4), device=device)

    def make(on=device, **options):
        usual = {"size": (4, 4, 1), "format": "rgba8unorm", "usage": COPIES}
        return on.wgpu_device.create_texture(**{**usual, **options})

    wr.from_image(destroyed := make())
    destroyed.destroy()
    for texture, message in [
        (destroyed, "destroyed"),
        (make(usage="TEXTURE_BINDING"), "lacks the usage COPY_"),
        (make(format="rgba8uint"), "rgba8uint.*rgba8unorm"),
        (make(dimension="3d"), "3d"),
        (make(sample_count=4, usage="RENDER_ATTACHMENT"), "resolve"),
        (make(open_device()), "another wgpu device"),
    ]:
        with pytest.raises(wr.Error, match=message):
            wr.from_image(texture, device=device)
        with pytest.raises(wr.Error, match=message):
            wr.to_image(tensor, into=texture)
    with pytest.raises(wr.InputError, match="room for 2"):
        wr.to_image(tensor, into=make(size=(4, 4, 2)))
    with pytest.raises(wr.UnsupportedError, match="outside"):
        wr.compile(lambda x: wr.to_image(x, into=make()))(tensor)
    assert_same(wr.to_image(tensor, into="array")[0, ..., 0], pixels(4, 4))


def test_bad_textures_raise_and_never_abort():
    assert isolated(misuse_textures) == ""


@pytest.mark.parametrize(
    ("function", "argument", "options", "message"),
    [
        ("from_image", "cat.png", {}, "Image.open"),
        ("from_image", pixels(3, 8, 8), {}, "channels last"),
        ("from_image", pixels(0, 8), {}, "shape"),
        ("from_image", np.ones((4, 4), np.int64), {}, "int64"),
        ("from_image", [Image.new("L", (n, n)) for n in (1, 2)], {}, "one size"),
        ("from_image", Image.new("I", (1, 1), 70000), {}, "16 bits"),
        ("from_image", pixels(4, 4), {"size": 0}, "size"),
        ("from_image", pixels(4, 4), {"size": (2, 2, 2)}, "size"),
        ("from_image", pixels(4, 4), {"size": 2.5}, "size"),
        ("from_image", pixels(4, 4), {"crop": 5}, "only 4 high"),
        ("from_image", pixels(4, 4), {"resample": "lanczos"}, "bicubic"),
        ("from_image", pixels(4, 4), {"channels": "rgb"}, "RGB"),
        ("from_image", pixels(4, 4), {"mean": (1, 2)}, "each channel"),
        ("from_image", pixels(4, 4), {"std": 0}, "std"),
        ("from_image", pixels(4, 4), {"dtype": np.uint8}, "floating"),
        ("to_image", noise(8, 8, 3), {}, "layout"),
        ("to_image", noise(8), {}, "shape"),
        ("to_image", noise(3, 8, 8), {"channels": "L"}, "channels"),
        ("to_image", noise(2, 3, 8, 8), {}, r"tensor\[i\]"),
        ("to_image", noise(8, 8), {"into": "png"}, "into"),
    ],
)
def test_mistakes_are_named(function, argument, options, message):
    with pytest.raises(wr.InputError, match=message):
        getattr(wr, function)(argument, **options)


def test_pillow_is_needed_only_for_its_own_images():
    source = """
        import sys, numpy as np, pytest, wgpu_runtime as wr
        tensor = wr.from_image(np.full((2, 2), 7, np.uint8))
        assert wr.to_image(tensor, into="array").max() == 7 and "PIL" not in sys.modules
        sys.modules["PIL"] = None
        with pytest.raises(wr.UnsupportedError, match=r"\\[images\\]"):
            wr.to_image(tensor)
    """
    script(source)
