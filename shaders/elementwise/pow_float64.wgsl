// An optimisation barrier that returns its argument. No compiler can tell that the shift gives 0,
// so none reassociates a sum across the call.
fn settled(x: f64) -> f64 { return bitcast<f64>(bitcast<u64>(x) ^ u64(p.groups_x >> 31u)); }

// The first 26 bits, so that the product of two is exact.
fn head_of(x: f64) -> f64 { return bitcast<f64>(bitcast<u64>(x) & 0xfffffffff8000000lu); }

// log(x) for a finite x above 0, as a short head and the rest. The power multiplies the absolute
// error of its logarithm, so 53 bits are too few.
fn long_log_of(x: f64) -> vec2<f64> {
    let parts = split_f64(x);
    let m = parts.x;
    let s = (m - 1.0) / (m + 1.0);
    let s_head = head_of(s);
    let sum_head = head_of(m + 1.0);
    let sum_rest = m - settled(sum_head - 1.0);
    let s_rest = (settled(settled(m - 1.0) - s_head * sum_head) - s_head * sum_rest) / (m + 1.0);
    let q = s * s;
    var series = f64();
# for n in range(12, 0, -1)
    series = q * (series + {{ 1 / (2 * n + 1) }});
# endfor
    let whole = settled(parts.y * LOG_2_HEAD);
    let small = settled(2.0 * (s_rest + s * series) + parts.y * LOG_2_REST);
    let head = head_of(whole + 2.0 * s_head + small);
    return vec2(head, settled(settled(whole - head) + 2.0 * s_head) + small);
}

fn pow_of_f64(x: f64, y: f64) -> f64 {
    let a = abs(x);
    let is_whole = floor(y) == y;
    let rough = y * log_of_f64(a);
    let logarithm = long_log_of(a);
    let rest = settled(y - head_of(y)) * logarithm.x + y * logarithm.y;
    let is_in_range = (abs(rough) < 746.0) & !is_nan_f64(rough);
    var magnitude = exp_of_sum_f64(
        select(rough, settled(head_of(y) * logarithm.x), is_in_range),
        select(f64(), settled(rest), is_in_range),
    );
    if is_whole && abs(y) < 32.0 && is_in_range && abs(rough) < 700.0 {
        // By squaring, which is exact where the result can be.
        let n = u32(abs(y));
        var square = a;
        magnitude = 1.0;
# for bit in range(5)
        magnitude *= select(f64(1.0), square, (n & {{ 2 ** bit }}u) != 0u);
        square *= square;
# endfor
        magnitude = select(magnitude, 1.0 / magnitude, y < 0.0);
    }
    magnitude = select(magnitude, sqrt(a), y == 0.5);
    magnitude = select(magnitude, f64(1.0), ((a == 1.0) & !is_nan_f64(y)) | (x == 1.0) | (y == 0.0));
    let is_odd = is_whole & (floor(y * 0.5) != y * 0.5);
    let is_undefined = (x < 0.0) & (a < infinity_f64()) & !is_whole;
    return select(select(magnitude, with_sign_of_f64(magnitude, x), is_odd), not_a_number_f64(), is_undefined);
}
