# from "elementwise/any_width.wgsl" import polynomial
# set coefficients = [1.0]
# for n in range(1, 19)
  # set _ = coefficients.append(-coefficients[-1] * (2 * n - 1) / (n * (2 * n + 1)))
# endfor

// Taylor's series, for |x| up to 1.
fn erf_of_small_f64(x: f64) -> f64 {
    let q = x * x;
    return 1.1283791670955126 * x * ({{ polynomial("q", coefficients) }});
}

// For x of 1 or more, erfc(x) = x exp(-x^2) / pi times the integral of exp(-t^2) / (t^2 + x^2).
// The trapezoid rule with a step of 1/2 is within exp(-4 pi^2) of that, once the pole is taken out.
fn erfc_of_large_f64(large: f64) -> f64 {
    let x = min(large, 28.0);
    let q = x * x;
    var sum = f64();
# for k in range(12, 0, -1)
    sum += {{ 2.718281828459045 ** (-k * k / 4) }} / ({{ k * k / 4 }} + q);
# endfor
    let pole = select(f64(), 2.0 / (exp_of_f64(12.566370614359172 * x) - 1.0), x < 6.28);
    return 0.3183098861837907 * x * (sum + 0.5 / q) * exp_of_f64(-q) - pole;
}

fn erf_of_f64(x: f64) -> f64 {
    let far = with_sign_of_f64(1.0 - erfc_of_large_f64(abs(x)), x);
    return select(far, erf_of_small_f64(x), (abs(x) < 1.0) | is_nan_f64(x));
}

fn gelu_erf_f64(x: f64) -> f64 {
    let z = x * 0.7071067811865476;
    let tail = 0.5 * erfc_of_large_f64(abs(z));
    return x * select(select(1.0 - tail, tail, x < 0.0), 0.5 + 0.5 * erf_of_small_f64(z), abs(z) < 1.0);
}
