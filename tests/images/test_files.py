"""Every form that a photo comes in gives the pixels that it shows, and any other file a clear error."""

import base64
import io
import struct

import numpy as np
import pytest
from PIL import Image, ImageOps, PngImagePlugin

import opserve
from tests.support import wait_until
from tests.support.images import SIDE, as_input, blank_png, picture, saved

PICTURE = picture()
GREY = PICTURE.convert("L")
DEEP = Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257)


def vector_of(client, upright):
    """Of pixels that need no decoding, resized here."""
    pixels = np.asarray(upright.convert("RGB").resize((SIDE, SIDE), Image.Resampling.BILINEAR))
    return client.graph("vectors").run({"pixels": pixels[None]})["embedding"][0]


def with_alpha(image):
    image.putalpha(picture(1).convert("L"))
    return image


def turned(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


ANIMATED = {"save_all": True, "append_images": [picture(2)]}
FORMS = {
    **{name: (PICTURE, name, {}) for name in ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")},
    **{f"animated {name}": (PICTURE, name, ANIMATED) for name in ("PNG", "WEBP", "GIF", "TIFF", "AVIF", "MPO")},
    **{f"transparent {name}": (with_alpha(PICTURE.copy()), name, {}) for name in ("PNG", "WEBP", "TIFF", "AVIF")},
    **{f"turned {name}": (PICTURE, name, {"exif": turned(6)}) for name in ("PNG", "WEBP", "TIFF", "AVIF")},
    **{f"orientation {number}": (PICTURE, "JPEG", {"exif": turned(number)}) for number in range(10)},
    **{f"{mode} JPEG": (PICTURE.convert(mode), "JPEG", {}) for mode in ("L", "CMYK")},
    **{f"{mode} PNG": (PICTURE.convert(mode), "PNG", {}) for mode in ("1", "L", "LA", "P")},
    **{f"{name} TIFF": (PICTURE.convert("CMYK"), "TIFF", {"compression": name}) for name in ("tiff_lzw", "jpeg")},
    "palette with transparency": (PICTURE.convert("P"), "PNG", {"transparency": bytes(range(256))}),
    "progressive": (PICTURE, "JPEG", {"progressive": True}),
    "one pixel": (picture(size=(1, 1)), "PNG", {}),
}


@pytest.mark.filterwarnings("ignore:Palette images")
@pytest.mark.parametrize("form", FORMS)
def test_a_file_gives_what_pillow_shows(client, form):
    image, format, options = FORMS[form]
    file = saved(image, format, **options)
    expected = vector_of(client, ImageOps.exif_transpose(Image.open(io.BytesIO(file))))
    np.testing.assert_array_equal(client.embed("vectors", file), expected)
    np.testing.assert_array_equal(client.embed("vectors", Image.open(io.BytesIO(file))), expected)


@pytest.mark.parametrize("size", [(1300, 901), (901, 1300), (700, 1601)])
def test_a_large_photo_gets_the_same_pixels_by_a_quicker_way(client, size):
    photo = picture(size=size)
    for orientation in 1, 3, 6, 7:
        file = saved(photo, exif=turned(orientation), compress_level=0)
        expected = vector_of(client, ImageOps.exif_transpose(Image.open(io.BytesIO(file))))
        np.testing.assert_array_equal(client.embed("vectors", file), expected)


def test_16_bits_of_grey_are_scaled_and_not_clipped(client):
    big_endian = Image.frombytes("I;16B", DEEP.size, (np.asarray(DEEP) & 0xFF00).astype(">u2").tobytes())
    found = client.embed("vectors", [saved(DEEP), saved(DEEP, "TIFF"), saved(big_endian, "TIFF"), DEEP])
    np.testing.assert_array_equal(found, [vector_of(client, GREY)] * 4)


def test_damaged_exif_spoils_no_pixel(client):
    file = saved(PICTURE, exif=b"Exif\0\0 is not what follows")
    np.testing.assert_array_equal(client.embed("vectors", file), vector_of(client, PICTURE))


def test_a_png_may_have_megabytes_of_metadata(client):
    info = PngImagePlugin.PngInfo()
    info.add_itxt("XML:com.adobe.xmp", "<ancestor/>" * 500_000, zip=True)
    np.testing.assert_array_equal(client.embed("vectors", saved(PICTURE, pnginfo=info)), vector_of(client, PICTURE))


def test_base64_may_be_bare_wrapped_unpadded_or_made_for_urls(server, client):
    file = next(data for data in (saved(picture(seed)) for seed in range(20)) if len(data) % 3)
    spellings = base64.encodebytes(file), base64.urlsafe_b64encode(file).rstrip(b"=")
    items = [{"image": f"data:application/octet-stream;name=a.png;base64,{text.decode()}"} for text in spellings]
    items += [{"image": text.decode()} for text in spellings]
    reply = server.http.post("/v1/embeddings", json={"model": "vectors", "input": items}).json()
    found = np.float32([entry["embedding"] for entry in reply["data"]])
    np.testing.assert_array_equal(found, [client.embed("vectors", file)] * 4)


def cut(format):
    whole = saved(picture(size=(200, 150)), format)
    return whole[: len(whole) * 2 // 3]


def huge_gif():
    whole = saved(PICTURE, "GIF")
    return whole[:6] + struct.pack("<HH", 65_535, 65_535) + whole[10:]


BAD_FILES = {
    "empty": (b"", 422, "the file is empty"),
    "text": (b"a photo of a cat", 422, "it is not a JPEG, PNG, WebP, GIF, BMP, TIFF or AVIF file"),
    "SVG": (b'<svg xmlns="http://www.w3.org/2000/svg"><image href="photo.png"/></svg>', 422, "it is not a JPEG"),
    **{name: (saved(PICTURE, name), 422, "it is not a JPEG") for name in ("EPS", "PDF", "ICO", "PPM")},
    "HEIC": (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic" + bytes(50), 422, "it is HEIC"),
    **{f"cut {x}": (cut(x), 422, "cut off or damaged") for x in ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")},
    "floats": (saved(GREY.convert("F"), "TIFF"), 422, "nothing says which value is white"),
    "a billion pixels": (blank_png(40_000, 25_000), 413, "40,000 by 25,000 pixels, but the limit is 30,000,000"),
    "a huge canvas": (huge_gif(), 413, "--max-image-pixels"),
    "a long side": (blank_png(70_000, 1), 413, "a side may have at most 65,535"),
    "a sliver": (blank_png(60_000, 1), 413, "would be resized to 1,440,000 by 24"),
    "over the budget": (blank_png(5000, 5000), 413, "the budget for requests is"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_file_is_named(server, name):
    file, status, words = BAD_FILES[name]
    reply = server.http.post(
        "/v1/embeddings", json={"model": "clip", "input": [as_input(saved(PICTURE)), as_input(file)]}
    )
    error = reply.json()["error"]
    assert (reply.status_code, error["param"]) == (status, "input[1]")
    assert "input[1]" in error["message"] and words in error["message"]


def test_damage_anywhere_gives_a_vector_or_an_error(server, client):
    random = np.random.default_rng(0)
    for format in "JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF":
        for _ in range(15):
            file = np.frombuffer(saved(picture(size=(16, 12)), format), np.uint8).copy()
            file[random.integers(min(len(file), 300), size=2)] = random.integers(256, size=2)
            try:
                assert np.isfinite(client.embed("vectors", file.tobytes())).all()
            except (opserve.Invalid, opserve.TooLarge) as error:
                assert error.where == "input[0]"
    wait_until(lambda: server.metric("opserve_memory_reserved_bytes") == 0)
    assert all(line.startswith("{") for line in server.output().splitlines())


def with_many_scans(count):
    """Each takes a few bytes, and has the decoder walk the whole image again."""
    whole = saved(Image.new("L", (2000, 2000)), "JPEG", progressive=True)
    return whole[:-2] + whole[whole.rindex(b"\xff\xda") : -2] * count + whole[-2:]


def test_a_slow_file_stops_with_its_request(server, client):
    with pytest.raises(opserve.Deadline):
        client.embed("vectors", [with_many_scans(20_000)] * 4, timeout_ms=200)
    assert client.embed("vectors", PICTURE).shape == (32,)


def test_only_coarse_precisions_decode_a_large_jpeg_small(client, folders):
    large = saved(picture(size=(400, 500)), "JPEG", exif=turned(8))
    image = Image.open(io.BytesIO(large))
    image.draft(None, (2 * SIDE, 2 * SIDE))
    small, whole = saved(ImageOps.exif_transpose(image)), saved(ImageOps.exif_transpose(Image.open(io.BytesIO(large))))
    for precision, same in ("int16", whole), ("int8", small):
        client.register("rounded", opserve.from_pretrained(folders["vectors"]), precision=precision)
        np.testing.assert_array_equal(*client.embed("rounded", [large, same]))
