{# Decodes GGUF blocks of `size` elements and `bytes` bytes. A thread makes four elements. #}
# from "common/macros.wgsl" import for_each_item

var<private> block: u32;

fn byte(at: u32) -> u32 { return load_x((block + at) * p.step); }
fn signed_byte(at: u32) -> f32 { return f32(bitcast<i32>(byte(at) << 24u) >> 24u); }
fn pair(at: u32) -> u32 { return byte(at) | (byte(at + 1u) << 8u); }
fn half_at(at: u32) -> f32 { return float16_value(pair(at)); }

// Field j from byte `at` on. Fields fill the lowest bits of `run` bytes, then their next bits.
fn field(at: u32, j: u32, bits: u32, run: u32) -> u32 {
    let per_byte = 8u / bits;
    let source = byte(at + j / (run * per_byte) * run + j % run);
    return (source >> (j / run % per_byte * bits)) & ((1u << bits) - 1u);
}

fn nonlinear(code: u32) -> f32 {
    var levels = array<f32, 16>(-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113);
    return levels[code];
}

// Twice the value of an E2M1 float.
fn doubled_float4(code: u32) -> f32 {
    let magnitude = i32((0xc8643210u >> (code % 8u * 4u)) & 15u);
    return f32(select(magnitude, -magnitude, code >= 8u));
}

# if "codebook" in operands
fn entry(row: u32, j: u32, width: u32) -> f32 { return f32(load_codebook(row * width + j % width)); }
fn word(at: u32) -> u32 { return pair(at) | (pair(at + 2u) << 16u); }
fn sign_in(bits: u32, j: u32) -> f32 { return select(1.0, -1.0, ((bits >> (j % 8u)) & 1u) != 0u); }
// Of eight signs seven are stored, and an even number of them is negative.
fn even_sign_in(bits: u32, j: u32) -> f32 { return sign_in((bits & 127u) | (countOneBits(bits & 127u) << 7u), j); }
fn offset_in(bit: u32) -> f32 { return select(0.125, -0.125, bit != 0u); }
# endif

fn element(j: u32) -> f32 {
# if format in ("q4_0", "q4_1", "q5_0", "q5_1")
  # set head = 2 if format.endswith("0") else 4
  # if format.startswith("q4")
    let code = f32(field({{ head }}u, j, 4u, 16u));
  # else
    let code = f32(field({{ head + 4 }}u, j, 4u, 16u) | (field({{ head }}u, j, 1u, 1u) << 4u));
  # endif
  # if head == 2
    return half_at(0u) * (code - {{ 8 if format == "q4_0" else 16 }}.0);
  # else
    return half_at(0u) * code + half_at(2u);
  # endif
# elif format in ("q8_0", "q8_1")
    return half_at(0u) * signed_byte({{ bytes - size }}u + j);
# elif format == "q8_k"
    return bitcast<f32>(pair(0u) | (pair(2u) << 16u)) * signed_byte(4u + j);
# elif format == "q2_k"
    let scales = byte(j / 16u);
    return half_at(80u) * f32(scales & 15u) * f32(field(16u, j, 2u, 32u)) - half_at(82u) * f32(scales >> 4u);
# elif format == "q3_k"
    let scale = f32(field(96u, j / 16u, 4u, 8u) | (field(104u, j / 16u, 2u, 4u) << 4u)) - 32.0;
    return half_at(108u) * scale * (f32(field(32u, j, 2u, 32u) | (field(0u, j, 1u, 32u) << 2u)) - 4.0);
# elif format in ("q4_k", "q5_k")
    // The 6-bit scales and minima of the last four parts are spread over the bytes of the first.
    let part = j / 32u;
    let early = vec2u(byte(4u + part % 4u), byte(8u + part % 4u));
    let late = byte(12u + part % 4u);
    let both = select(vec2u(late & 15u, late >> 4u) | ((early >> vec2u(6u)) << vec2u(4u)), early & vec2u(63u), part < 4u);
    let code = field({{ bytes - 128 }}u, j, 4u, 32u){{ " | (field(16u, j, 1u, 32u) << 4u)" if format == "q5_k" }};
    return half_at(0u) * f32(both.x) * f32(code) - half_at(2u) * f32(both.y);
# elif format == "q6_k"
    let code = f32(field(0u, j, 4u, 64u) | (field(128u, j, 2u, 32u) << 4u));
    return half_at(208u) * signed_byte(192u + j / 16u) * (code - 32.0);
# elif format == "iq1_s"
    let rest = pair(34u + j / 32u * 2u);
    let row = byte(2u + j / 8u) | (extractBits(rest, j / 8u % 4u * 3u, 3u) << 8u);
    return half_at(0u) * f32(2u * extractBits(rest, 12u, 3u) + 1u) * (entry(row, j, 8u) + offset_in(rest >> 15u));
# elif format == "iq1_m"
    // The block's own scale is spread over the highest bits of the scales of its parts.
    let whole = {% for n in range(4) %}{{ " | " if n }}((byte({{ 49 + 2 * n }}u) >> 4u) << {{ 4 * n }}u){% endfor %};
    let scale = extractBits(pair(48u + j / 64u * 2u), j / 16u % 4u * 3u, 3u);
    let rest = field(32u, j / 8u, 4u, 1u);
    let row = byte(j / 8u) | ((rest & 7u) << 8u);
    return float16_value(whole) * f32(2u * scale + 1u) * (entry(row, j, 8u) + offset_in(rest >> 3u));
# elif format in ("iq2_xxs", "iq3_xxs")
  # if format == "iq2_xxs"
    let rest = word(6u + j / 32u * 8u);
    let value = 0.25 * entry(byte(2u + j / 32u * 8u + j / 8u % 4u), j, 8u);
  # else
    let rest = word(66u + j / 32u * 4u);
    let value = 0.5 * entry(byte(2u + j / 4u), j, 4u);
  # endif
    return half_at(0u) * (0.5 + f32(rest >> 28u)) * value * even_sign_in(rest >> (j / 8u % 4u * 7u), j);
# elif format in ("iq2_xs", "iq2_s")
  # if format == "iq2_xs"
    let code = pair(2u + j / 8u * 2u);
    let value = entry(code & 511u, j, 8u) * even_sign_in(code >> 9u, j);
  # else
    let row = byte(2u + j / 8u) | (field(66u, j / 8u, 2u, 1u) << 8u);
    let value = entry(row, j, 8u) * sign_in(byte(34u + j / 8u), j);
  # endif
    return half_at(0u) * (0.5 + f32(field({{ bytes - 8 }}u, j / 16u, 4u, 1u))) * 0.25 * value;
# elif format == "iq3_s"
    let row = byte(2u + j / 4u) | (field(66u, j / 4u, 1u, 1u) << 8u);
    let scale = 2u * field(106u, j / 32u, 4u, 1u) + 1u;
    return half_at(0u) * f32(scale) * entry(row, j, 4u) * sign_in(byte(74u + j / 8u), j);
# elif format == "iq4_nl"
    return half_at(0u) * nonlinear(field(2u, j, 4u, 16u));
# elif format == "iq4_xs"
    let scale = f32(field(4u, j / 32u, 4u, 1u) | (field(2u, j / 32u, 2u, 1u) << 4u)) - 32.0;
    return half_at(0u) * scale * nonlinear(field(8u, j, 4u, 16u));
# elif format == "tq1_0"
    // A byte is a fraction of 256 whose leading digits in base 3 are the codes.
    let part = select(select(vec3u(240u, 48u, 4u), vec3u(160u, 32u, 16u), j < 240u), vec3u(0u, 0u, 32u), j < 160u);
    var powers = array(1u, 3u, 9u, 27u, 81u);
    let fraction = (byte(part.y + (j - part.x) % part.z) * powers[(j - part.x) / part.z]) & 255u;
    return half_at(52u) * (f32(fraction * 3u / 256u) - 1.0);
# elif format == "tq2_0"
    return half_at(64u) * (f32(field(0u, j, 2u, 32u)) - 1.0);
# elif format == "mxfp4"
    let exponent = byte(0u);
    let scale = select((exponent - 1u) << 23u, 0x200000u << (exponent % 2u), exponent < 2u);
    return bitcast<f32>(scale) * doubled_float4(field(1u, j, 4u, 16u));
# elif format == "nvfp4"
    let bits = byte(j / 16u);
    let normal = bitcast<f32>(((bits & 127u) << 20u) + (119u << 23u));
    let scale = select(normal, f32(bits & 7u) / 1024.0, (bits & 127u) < 8u);
    return select(scale, 0.0, bits == 127u) * doubled_float4(field(4u, j, 4u, 8u));
# elif format == "q1_0"
    return half_at(0u) * (2.0 * f32(field(2u, j, 1u, 1u)) - 1.0);
# elif format == "q2_0"
    return half_at(0u) * (f32(field(2u, j, 2u, 1u)) - 1.0);
# endif
}

# call for_each_item()
    block = i / {{ size // 4 }}u * {{ bytes }}u;
    var values: vec4f;
    // Each value is shifted in, since FXC can write to `values[lane]` only if it unrolls the loop.
    for (var lane = 0u; lane < 4u; lane++) { values = vec4f(values.yzw, element(i % {{ size // 4 }}u * 4u + lane)); }
    store_y(i, values);
# endcall
