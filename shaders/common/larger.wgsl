// Unlike max(), these keep a NaN.
# for lanes, item, bits in ((1, "f32", "u32"), (4, "vec4f", "vec4u"))
fn larger{{ lanes }}(a: {{ item }}, b: {{ item }}) -> {{ item }} {
  # for x in "ab"
    let {{ x }}_is_nan = ((bitcast<{{ bits }}>({{ x }}) ^ {{ bits }}(opaque(0u))) << {{ bits }}(1u)) > {{ bits }}(0xff000000u);
  # endfor
    return select(a, b, ((b > a){{ " & !a_is_nan" if fast_math }}) | b_is_nan);
}
# endfor
