// Replacements for built-ins, which are imprecise near zero and undefined for special values.

// Compilers turn a float comparison and a select into min or max, which hide a NaN.
fn unit_clamp(x: f32) -> f32 { return select(saturate(x), x, is_nan(x)); }
fn relu_of(x: f32) -> f32 { return select(x, 0.0, bitcast<i32>(bits_of(x)) <= -0x800000); }

fn with_sign_of(magnitude: f32, x: f32) -> f32 {
    return bitcast<f32>((bitcast<u32>(magnitude) & 0x7fffffffu) | (bitcast<u32>(x) & 0x80000000u));
}

fn power_of_two(n: i32) -> f32 { return bitcast<f32>((n + 127) << 23u); }

fn exp_of(x: f32) -> f32 {
    // The built-in's error grows with its argument, so powers of two are taken out first.
    let bounded = clamp(x, -104.0, 89.0);
    let k = round(bounded * 1.4426950408889634);
    // The first part of log(2) is short, so its product is exact. `min` changes no value: it keeps
    // compilers from adding the two parts.
    let rest = min(bounded - k * 0.693359375, 1.0) + k * 2.12194440e-4;
    let half = i32(k) >> 1u;
    return select(exp(rest) * power_of_two(half) * power_of_two(i32(k) - half), x, is_nan(x));
}

fn log_of(x: f32) -> f32 {
    // x = m * 2^e with m near 1, and log(m) = 2 atanh((m - 1) / (m + 1)).
    let is_subnormal = bitcast<u32>(x) < 0x800000u;
    let bits = bitcast<i32>(bits_of(select(x, f32(bitcast<i32>(x)), is_subnormal)));
    let e = (bits - 0x3f3504f3) >> 23u;
    let m = bitcast<f32>(bits - (e << 23u));
    let s = (m - 1.0) / (m + 1.0);
    let q = s * s;
    let series = 2.0 + q * (2.0 / 3.0 + q * (2.0 / 5.0 + q * (2.0 / 7.0 + q * (2.0 / 9.0))));
    var y = s * series + f32(e - select(0, 149, is_subnormal)) * 0.6931471805599453;
    y = select(y, x, bits >= 0x7f800000);
    y = select(y, not_a_number(), bits < 0);
    return select(y, -infinity(), (bits << 1u) == 0);
}

fn sigmoid_of(x: f32) -> f32 {
    let e = exp(-abs(x));
    return select(select(1.0, e, x < 0.0) / (1.0 + e), x, is_nan(x));
}

fn tanh_of(x: f32) -> f32 {
    let q = x * x;
    let series = x + x * q * (-1.0 / 3.0 + q * (2.0 / 15.0 + q * (-17.0 / 315.0 + q * (62.0 / 2835.0))));
    let e = exp(-2.0 * abs(x));
    return select(with_sign_of((1.0 - e) / (1.0 + e), x), series, (q < 0.09) | is_nan(x));
}

// Abramowitz and Stegun, formula 7.1.26: within 1.5e-7, for x of 0 or more.
fn erfc_of_positive(x: f32) -> f32 {
    let t = 1.0 / (1.0 + 0.3275911 * x);
    let series = 0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429)));
    return t * series * exp(-x * x);
}

fn erf_of(x: f32) -> f32 {
    let q = x * x;
    let series = 1.0 + q * (-1.0 / 3.0 + q * (1.0 / 10.0 + q * (-1.0 / 42.0 + q * (1.0 / 216.0 - q / 1320.0))));
    let far = with_sign_of(1.0 - erfc_of_positive(abs(x)), x);
    return select(far, 1.1283791670955126 * x * series, (q < 0.25) | is_nan(x));
}

fn gelu_erf(x: f32) -> f32 {
    let tail = 0.5 * erfc_of_positive(abs(x) * 0.7071067811865476);
    return x * select(1.0 - tail, tail, x < 0.0);
}

fn pow_of(x: f32, y: f32) -> f32 {
    let is_whole = (floor(y) == y) & are_ordered(y, y);
    var magnitude = exp_of(y * log_of(abs(x)));
    if is_whole && abs(y) < 32.0 {
        // By squaring, which is exact where the result can be.
        let n = u32(abs(y));
        var square = select(abs(x), 1.0 / abs(x), y < 0.0);
        magnitude = 1.0;
        # for bit in range(5)
        magnitude *= select(1.0, square, (n & {{ 2 ** bit }}u) != 0u);
        square *= square;
        # endfor
    }
    magnitude = select(magnitude, 1.0, (((abs(x) == 1.0) & !is_nan(y)) | (x == 1.0)) & are_ordered(x, x));
    let is_odd = is_whole & (floor(y * 0.5) != y * 0.5);
    let is_undefined = (x < 0.0) & (x >= LOWEST) & !is_whole;
    return select(select(magnitude, with_sign_of(magnitude, x), is_odd), not_a_number(), is_undefined);
}
