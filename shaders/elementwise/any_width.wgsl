{# Functions shared by f32 and f64, which differ only in the length of their series. #}

{# Horner's form. #}
{% macro polynomial(x, coefficients) -%}
{% for c in coefficients %}{{ c }}{{ " + %s * (" % x if not loop.last }}{% endfor %}{{ ")" * (coefficients | length - 1) }}
{%- endmacro %}

{# 1 + q / 3 + q^2 / 5 + ...: atanh(s) / s where q = s^2, and atan(s) / s where q = -s^2. #}
{% macro odd_reciprocals(q, terms) -%}
{% set coefficients = [] %}{% for n in range(terms) %}{{ coefficients.append(1 / (2 * n + 1)) or "" }}{% endfor %}
{{- polynomial(q, coefficients) }}
{%- endmacro %}

{# The sum of x^n / (first + n * step)!. #}
{% macro factorial_reciprocals(x, first, step, terms) -%}
{% set all = [1.0] %}{% for n in range(1, first + step * terms) %}{{ all.append(all[-1] / n) or "" }}{% endfor %}
{{- polynomial(x, all[first::step]) }}
{%- endmacro %}

{# `w` ends the names of the functions for the type `T`. #}
# macro define_functions(T, w)
  # set is_double = T == "f64"
fn expm1_of{{ w }}(x: {{ T }}) -> {{ T }} {
    let series = x * ({{ factorial_reciprocals("x", 1, 1, 16 if is_double else 8) }});
    return select(exp_of{{ w }}(x) - 1.0, series, abs(x) < 0.5);
}

fn log1p_of{{ w }}(x: {{ T }}) -> {{ T }} {
    let s = x / (2.0 + x);
    let q = s * s;
    let series = (x - x * s) * ({{ odd_reciprocals("q", 14 if is_double else 6) }});
    return select(log_of{{ w }}(1.0 + x), with_sign_of{{ w }}(series, x), abs(x) < 0.4);
}

fn sinh_of{{ w }}(x: {{ T }}) -> {{ T }} {
    let e = expm1_of{{ w }}(abs(x));
    return with_sign_of{{ w }}(select(cosh_of{{ w }}(x), 0.5 * (e + e / (e + 1.0)), abs(x) < 20.0), x);
}

fn cosh_of{{ w }}(x: {{ T }}) -> {{ T }} {
    // exp(x) itself overflows a little before the result does.
    let root = exp_of{{ w }}(0.5 * abs(x));
    return root * (0.5 * root + 0.5 / (root * root * root));
}

fn asinh_of{{ w }}(x: {{ T }}) -> {{ T }} {
    let a = abs(x);
    let is_far = a > 0x1p+28;
    let y = log1p_of{{ w }}(select(a + a * a / (1.0 + sqrt(1.0 + a * a)), a - 1.0, is_far));
    return with_sign_of{{ w }}(select(y, y + 0.6931471805599453, is_far), x);
}

fn acosh_of{{ w }}(x: {{ T }}) -> {{ T }} {
    let t = x - 1.0;
    let is_far = x > 0x1p+28;
    let y = log1p_of{{ w }}(select(t + sqrt(t * (x + 1.0)), t, is_far));
    return select(select(y, y + 0.6931471805599453, is_far), not_a_number{{ w }}(), x < 1.0);
}

fn atanh_of{{ w }}(x: {{ T }}) -> {{ T }} {
    let y = 0.5 * log1p_of{{ w }}(2.0 * abs(x) / (1.0 - abs(x)));
    return with_sign_of{{ w }}(y, x);
}

// The angle of the point (run, rise), where neither is negative.
fn angle_of{{ w }}(rise: {{ T }}, run: {{ T }}) -> {{ T }} {
    var ratio = vec3<{{ T }}>(rise, run, 0.0);
    if rise > 0.41421356 * run { ratio = vec3<{{ T }}>(rise - run, rise + run, 0.7853981633974483); }
    if rise > 2.41421356 * run { ratio = vec3<{{ T }}>(-run, rise, 1.5707963267948966); }
    let s = ratio.x / ratio.y;
    let q = -s * s;
    return ratio.z + s * ({{ odd_reciprocals("q", 21 if is_double else 9) }});
}

fn atan_of{{ w }}(x: {{ T }}) -> {{ T }} { return with_sign_of{{ w }}(angle_of{{ w }}(abs(x), 1.0), x); }

fn asin_of{{ w }}(x: {{ T }}) -> {{ T }} {
    return with_sign_of{{ w }}(angle_of{{ w }}(abs(x), sqrt((1.0 - x) * (1.0 + x))), x);
}

fn acos_of{{ w }}(x: {{ T }}) -> {{ T }} { return 2.0 * angle_of{{ w }}(sqrt(1.0 - x), sqrt(1.0 + x)); }

fn softplus_of{{ w }}(x: {{ T }}) -> {{ T }} {
    return select({{ T }}(), x, x > 0.0) + log1p_of{{ w }}(exp_of{{ w }}(-abs(x)));
}

  # set U, fraction, exponents = ("u64", 52, 2047) if is_double else ("u32", 23, 255)
// The remainder with the sign of x. Long division of the mantissas makes it exact.
fn fmod_of{{ w }}(x: {{ T }}, y: {{ T }}) -> {{ T }} {
    let bits = vec2(bitcast<{{ U }}>(abs(x)), bitcast<{{ U }}>(abs(y))) ^ vec2({{ U }}(opaque(0u)));
    let infinite = {{ U }}({{ exponents }}) << {{ fraction }}u;
    if bits.x >= infinite || bits.y > infinite || bits.y == 0 { return not_a_number{{ w }}(); }
    if bits.x < bits.y { return x; }
    let exponent = max(vec2u(bits >> vec2u({{ fraction }}u)), vec2u(1u)) - 1u;
    let mantissa = bits - (vec2<{{ U }}>(exponent) << vec2u({{ fraction }}u));
    var rest = mantissa.x % mantissa.y;
    for (var left = exponent.x - exponent.y; left > 0u; left -= min(left, 8u)) {
        rest = (rest << min(left, 8u)) % mantissa.y;
    }
    let width = (bitcast<{{ U }}>({{ T }}(rest)) >> {{ fraction }}u) - {{ exponents // 2 }};
    let shift = min({{ fraction }}u - u32(width), exponent.y);
    let magnitude = (rest << shift) + ({{ U }}(exponent.y - shift) << {{ fraction }}u);
    return with_sign_of{{ w }}(bitcast<{{ T }}>(select(magnitude, rest, rest == 0)), x);
}

// The remainder with the sign of y.
fn mod_of{{ w }}(x: {{ T }}, y: {{ T }}) -> {{ T }} {
    let rest = fmod_of{{ w }}(x, y);
    let is_opposite = (rest != 0.0) & ((rest < 0.0) != (y < 0.0));
    return with_sign_of{{ w }}(select(rest, rest + y, is_opposite), y);
}
# endmacro
