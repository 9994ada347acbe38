{# Each run of 16 values as int8 codes and a scale, for linalg/gemm/scaled_codes.wgsl. #}
# from "common/macros.wgsl" import for_each_item with context

# call for_each_item()
    let at = i / p.runs * p.x_row + i % p.runs * 4u;
    let x = mat4x4f({% for quad in range(4) %}load_x(at + {{ quad }}u), {% endfor %});
    // As bits, NaN is the largest magnitude. It and infinity then spread through the scale.
    var sizes = vec4u();
    for (var quad = 0; quad < 4; quad++) { sizes = max(sizes, bitcast<vec4u>(x[quad]) & vec4u(0x7fffffffu)); }
    let scale = from_bits(max(max(sizes.x, sizes.y), max(sizes.z, sizes.w))) / 127.0;
    let factor = select(1.0 / scale, 0.0, scale < 0x1p-126f);
  {# A mask takes every other 4-bit code of the weight from its word, so these go in that order. #}
  # set halves = ["vec4f(x[0].xz, x[1].xz)", "vec4f(x[0].yw, x[1].yw)", "vec4f(x[2].xz, x[3].xz)", "vec4f(x[2].yw, x[3].yw)"]
    store_y(i, bitcast<vec4i>(vec4u(
  # for quad in range(4)
        pack4xI8(vec4i(round({{ halves[quad] if encoding.bits == 4 else "x[%d]" % quad }} * factor))),
  # endfor
    )));
    store_scales(i, scale);
# endcall
