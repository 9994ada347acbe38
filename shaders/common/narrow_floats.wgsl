// The built-in packing functions leave rounding, overflow and subnormals to the driver.
fn float16_value(bits: u32) -> f32 {
    let magnitude = bits & 0x7fffu;
    let normal = (magnitude << 13u) + select(0x38000000u, 0x70000000u, magnitude >= 0x7c00u);
    let value = select(normal, bitcast<u32>(f32(magnitude) * 0x1p-24f), magnitude < 0x400u);
    return bitcast<f32>(value | ((bits & 0x8000u) << 16u));
}

fn float16_bits(value: f32) -> u32 {
    let bits = bits_of(value);
    let magnitude = bits & 0x7fffffffu;
    let rounded = (magnitude - 0x38000000u + 0xfffu + ((magnitude >> 13u) & 1u)) >> 13u;
    let subnormal = u32(round(min(abs(value), 1.0) * 0x1p+24f));
    let finite = select(min(rounded, 0x7c00u), subnormal, magnitude < 0x38800000u);
    return select(finite, 0x7e00u, is_nan(value)) | ((bits >> 16u) & 0x8000u);
}

fn bfloat16_value(bits: u32) -> f32 { return bitcast<f32>(bits << 16u); }

fn bfloat16_bits(value: f32) -> u32 {
    let bits = bitcast<u32>(value);
    return select((bits + 0x7fffu + ((bits >> 16u) & 1u)) >> 16u, 0x7fc0u, is_nan(value));
}
