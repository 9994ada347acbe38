{# Batches of real or complex matrices, for the kernels of ops/linalg/blocks.py. Import `with context`.
   Defines `Number`, its arithmetic, and `get_NAME(matrix, row, column)` and `put_NAME(..., value)`
   for each operand that has `p.NAME_strides`. #}
# from "common/real.wgsl" import define_real, w with context
# macro define_numbers()
{{ define_real() }}

// The top bits of a magnitude, which order as it does. NaN is the largest, and only zero gives 0.
fn rank_of(x: Real) -> u32 {
    return ({{ "as_words(x).y | min(as_words(x).x, 1u)" if w else "bits_of(x)" }}) & 0x7fffffffu;
}
fn larger(a: Real, b: Real) -> Real { return select(a, b, rank_of(b) > rank_of(a)); }
// A GPU's x / x need not be 1, and then equal rows would not cancel.
fn ratio(a: Real, b: Real) -> Real { return select(a / b, Real(1.0), a == b && rank_of(a) < {{ "0x7ff00000u" if w else "0x7f800000u" }}); }

  # if parts == 2
alias Number = vec2<Real>;
fn number(x: Real) -> Number { return Number(x, 0.0); }
fn real(a: Number) -> Real { return a.x; }
fn conj(a: Number) -> Number { return Number(a.x, -a.y); }
fn times(a: Number, b: Number) -> Number { return Number(a.x * b.x - a.y * b.y, a.x * b.y + a.y * b.x); }
fn largest_part(a: Number) -> Real { return larger(abs(a.x), abs(a.y)); }
fn over(a: Number, b: Number) -> Number {
    let unit = b / largest_part(b);
    let top = times(a / largest_part(b), conj(unit));
    let bottom = times(unit, conj(unit)).x;
    return select(top / bottom, number(ratio(largest_part(a), largest_part(b))), all(a == b));
}
  # else
alias Number = Real;
fn number(x: Real) -> Number { return x; }
fn real(a: Number) -> Real { return a; }
fn conj(a: Number) -> Number { return a; }
fn times(a: Number, b: Number) -> Number { return a * b; }
fn largest_part(a: Number) -> Real { return abs(a); }
fn over(a: Number, b: Number) -> Number { return ratio(a, b); }
  # endif
fn squared(a: Number) -> Real { return real(times(a, conj(a))); }
fn is_zero(a: Number) -> bool { return rank_of(largest_part(a)) == 0u; }

  # for name, x in operands.items() if name ~ "_strides" in params
    # set strides = "p." ~ name ~ "_strides"
    # set at = "matrix * %s_0 + row * %s_1 + column * %s_2" % (strides, strides, strides)
fn get_{{ name }}(matrix: u32, row: u32, column: u32) -> Number {
    let at = {{ at }};
    return Number(load_{{ name }}{{ w }}(at){% if parts == 2 %}, load_{{ name }}{{ w }}(at + {{ strides }}_3){% endif %});
}
    # if x.written
fn put_{{ name }}(matrix: u32, row: u32, column: u32, value: Number) {
    let at = {{ at }};
    store_{{ name }}{{ w }}(at, real(value));
      # if parts == 2
    store_{{ name }}{{ w }}(at + {{ strides }}_3, value.y);
      # endif
}
    # endif
  # endfor
# endmacro
