{# Running totals, as `Accumulator` in ops/scan.py describes them. Import `with context`. #}
# import "elementwise/formula.wgsl" as formulas with context

{# Defines `Total`, `neutral()`, `combine(a, b)`, and the conversions `to_total` from the WGSL type
   `source` and `from_total` to `result`. #}
# macro define(accumulator, source, result)
  # set type = accumulator.type
alias Total = {{ type }};
  # if accumulator.kind == "scaled_product"
// A float between 1 and 2 in size and a power of two, so that no partial product overflows.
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
  # elif accumulator.kind == "LogAddExp"
fn neutral() -> Total { return -infinity(); }

fn combine(a: f32, b: f32) -> f32 {
    let high = max(a, b);
    // log(1 + e) = 2 atanh(e / (2 + e)), which keeps its precision where e is tiny.
    let e = exp(-abs(a - b));
    let s = e / (2.0 + e);
    let q = s * s;
    let series = {% for n in range(1, 15, 2) %}2.0 / {{ n }}.0 + q * ({% endfor %}2.0 / 15.0{{ ")" * 7 }};
    let is_infinite = (bitcast<u32>(high) << 1u) == 0xff000000u;
    return select(select(high + s * series, high, is_infinite), not_a_number(), is_nan(a) | is_nan(b));
}
  # else
{{ formulas.library() }}
{{ formulas.define("combine", accumulator.code) }}
    # if accumulator.kind in ("Add", "Mul")
fn neutral() -> Total { return Total({{ 1 if accumulator.kind == "Mul" else 0 }}{{ ", 0" if type == "vec2u" }}); }
    # endif
  # endif
  # set is_scaled = accumulator.kind == "scaled_product"
fn to_total(x: {{ source }}) -> Total { return {{ "scaled(x, 0)" if is_scaled and source == "f32" else "Total(x)" }}; }
fn from_total(x: Total) -> {{ result }} { return {{ "unscaled(x)" if is_scaled and result == "f32" else "x" }}; }
# endmacro
