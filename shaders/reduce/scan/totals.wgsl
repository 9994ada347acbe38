{# Running totals, as `Accumulator` in ops/reduce/scan.py describes them. Import `with context`. #}
# import "elementwise/formula.wgsl" as formulas with context

{# Defines `Total`, `neutral()`, `combine(a, b)`, and the conversions `to_total` from the operand
   `source` and `from_total` for the operand `result`. Either may hold totals already. #}
# macro define(accumulator, source, result)
  # set type = accumulator.type
alias Total = {{ type }};
  # if accumulator.kind == "scaled_product"
// A mantissa of magnitude 1 to 2 and a separate exponent, so that no partial product overflows.
fn scaled(x: f32, exponent: i32) -> Total {
    let bits = bitcast<u32>(x);
    let own = (bits >> 23u) & 0xffu;
    let power = clamp(exponent + i32(own) - 127, -0x3fffff00, 0x3fffff00);
    let normal = vec2u((bits & 0x807fffffu) | 0x3f800000u, bitcast<u32>(power));
    return select(normal, vec2u(bits, 0u), (own == 0u) | (own == 0xffu));
}

fn unscaled(total: Total) -> f32 {
    let power = clamp(bitcast<i32>(total.y), -252, 254);
    return ldexp(ldexp(bitcast<f32>(total.x), power >> 1u), power - (power >> 1u));
}

fn neutral() -> Total { return scaled(1.0, 0); }

fn combine(a: Total, b: Total) -> Total {
    return scaled(bitcast<f32>(a.x) * bitcast<f32>(b.x), bitcast<i32>(a.y + b.y));
}
  # elif accumulator.kind == "scaled_product64"
{{ formulas.require(["float64"]) }}
fn scaled(words: vec2u, exponent: i32) -> Total {
    let own = (words.y >> 20u) & 0x7ffu;
    let is_subnormal = own == 0u;
    // Some drivers take a subnormal for zero, so its digits are read as a whole number.
    let digits = as_words(f64(words.y & 0xfffffu) * power_of_two_f64(32) + f64(words.x));
    let raised = select(words, digits | vec2u(0u, words.y & 0x80000000u), is_subnormal);
    let field = (raised.y >> 20u) & 0x7ffu;
    let power = clamp(exponent + i32(field) - select(1023, 1023 + 1074, is_subnormal), -0x3ffff000, 0x3ffff000);
    let normal = Total(raised.x, (raised.y & 0x800fffffu) | 0x3ff00000u, bitcast<u32>(power), 0u);
    return select(normal, Total(words, 0u, 0u), (field == 0u) | (field == 0x7ffu));
}

fn unscaled(total: Total) -> vec2u {
    let power = clamp(bitcast<i32>(total.z), -2044, 2046);
    let half = as_words(as_f64(total.xy) * power_of_two_f64(power >> 1u));
    return as_words(as_f64(half) * power_of_two_f64(power - (power >> 1u)));
}

fn neutral() -> Total { return Total(0u, 0x3ff00000u, 0u, 0u); }

fn combine(a: Total, b: Total) -> Total {
    return scaled(as_words(as_f64(a.xy) * as_f64(b.xy)), bitcast<i32>(a.z + b.z));
}
  # elif accumulator.kind == "LogAddExp64"
{{ formulas.require(["float64"]) }}
fn neutral() -> Total { return Total(0u, 0xfff00000u); }

fn combine(left: Total, right: Total) -> Total {
    let a = as_f64(left);
    let b = as_f64(right);
    let high = select(left, right, a < b);
    let sum = as_words(as_f64(high) + log1p_of_f64(exp_of_f64(-abs(a - b))));
    let is_infinite = (high.y << 1u) == 0xffe00000u;
    return select(select(sum, high, is_infinite), as_words(not_a_number_f64()), is_nan_f64(a) | is_nan_f64(b));
}
  # elif accumulator.kind == "LogAddExp"
fn neutral() -> Total { return -infinity(); }

fn combine(a: f32, b: f32) -> f32 {
    let high = max(a, b);
    // log(1 + e) = 2 atanh(e / (2 + e)), which keeps its precision where e is tiny.
    let e = exp(-abs(a - b));
    let s = e / (2.0 + e);
    let q = s * s;
    let series = {% for n in range(1, 15, 2) %}2.0 / {{ n }}.0 + q * ({% endfor %}2.0 / 15.0{{ ")" * 7 }};
    let is_infinite = (bits_of(high) << 1u) == 0xff000000u;
    return select(select(high + s * series, high, is_infinite), not_a_number(), is_nan(a) | is_nan(b));
}
  # else
{{ formulas.library() }}
{{ formulas.define("combine", accumulator.code) }}
    # if accumulator.kind in ("Add", "Mul")
fn neutral() -> Total { return Total({{ 1 if accumulator.kind == "Mul" else 0 }}{{ ", 0" if type == "vec2u" }}); }
    # endif
  # endif
  # set is_scaled = accumulator.kind.startswith("scaled")
  # if is_scaled and source.dtype != accumulator.dtype
fn to_total(x: {{ source.type }}) -> Total { return scaled(x, 0); }
  # else
fn to_total(x: {{ "bool" if source.type == "bool" else "Total" }}) -> Total { return Total(x); }
  # endif
  # if is_scaled and result.dtype != accumulator.dtype
fn from_total(x: Total) -> {{ result.type }} { return unscaled(x); }
  # else
fn from_total(x: Total) -> Total { return x; }
  # endif
# endmacro
