{# The product of each matrix's diagonal: in `y`, or as `y` times 2 to the power of `exponent`. #}
# from "common/macros.wgsl" import for_each_item with context
# from "common/real.wgsl" import w with context
# from "linalg/numbers.wgsl" import define_numbers with context
# set U, digits, bias = ("u64", 52, 1023) if w else ("u32", 23, 127)
{{ define_numbers() }}

fn power_of_two(n: i32) -> Real { return bitcast<Real>({{ U }}(n + {{ bias }}) << {{ digits }}u); }

// The exponent that brings it near 1.
fn exponent_of(a: Number) -> i32 {
    let biased = i32(rank_of(largest_part(a)) >> {{ digits % 32 }}u);
    return clamp(biased - {{ bias }}, -{{ bias - 1 }}, {{ bias - 1 }});
}

# call for_each_item()
    // The exponent is kept apart, since only the whole product need fit a float.
    var fraction = number(1.0);
    var exponent = 0;
    for (var k = 0u; k < p.n; k++) {
        let entry = get_a(i, k, k);
        fraction = times(fraction, entry * power_of_two(-exponent_of(entry)));
        exponent += exponent_of(entry) + exponent_of(fraction);
        fraction *= power_of_two(-exponent_of(fraction));
    }
  # if "exponent" in operands
    store_exponent{{ w }}(i, Real(exponent));
  # else
    let half = clamp(exponent >> 1u, -{{ bias - 1 }}, {{ bias - 1 }});
    fraction = fraction * power_of_two(half) * power_of_two(half + (exponent & 1));
  # endif
    put_y(i, 0u, 0u, select(fraction, Number(0.0), is_zero(fraction)));
# endcall
