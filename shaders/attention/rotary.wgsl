{# Rotary embedding. A thread has two values of a head: a pair to rotate, or two to pass on. #}
# from "common/macros.wgsl" import for_each_item, unravel with context
# if "integers" in operands
  # include "attention/integers.wgsl"
# endif

# call for_each_item()
{{ unravel("i", "shape") }}
    let pair = shape_at3;
    let x_at = shape_at0 * p.x_strides_0 + shape_at1 * p.x_strides_1 + shape_at2 * p.x_strides_2;
    let y_at = shape_at0 * p.y_strides_0 + shape_at1 * p.y_strides_1 + shape_at2 * p.y_strides_2;
    if pair >= p.pairs {
        store_y(y_at + 2u * pair, load_x(x_at + 2u * pair * p.x_strides_3));
        if 2u * pair + 1u < p.size {
            store_y(y_at + 2u * pair + 1u, load_x(x_at + (2u * pair + 1u) * p.x_strides_3));
        }
        return;
    }
  # if "integers" in operands
    # if sections == "alternating"
    let turn = pair % 3u;
    let section = select(0u, turn, pair / 3u < select(p.sections_1, p.sections_2, turn == 2u));
    # elif sections
    let section = u32(pair >= p.sections_0) + u32(pair >= p.sections_0 + p.sections_1);
    # endif
    let position = integer_at(shape_at0 * p.position_strides_0 + shape_at2 * p.position_strides_1{{ " + section * p.section_stride" if sections }});
    var row = bitcast<u32>(position) + p.first + shape_at2 * p.advance;
    if row >= p.rows {
        report_fault();
        row = 0u;
    }
  # else
    let row = shape_at2;
  # endif
    let cosine = load_cos(shape_at0 * p.cos_strides_0 + row * p.cos_strides_1 + pair * p.cos_strides_2){{ " * p.scale" if sections }};
    let sine = load_sin(shape_at0 * p.sin_strides_0 + row * p.sin_strides_1 + pair * p.sin_strides_2){{ " * p.scale" if sections }};
    let at = {{ "vec2u(2u * pair, 2u * pair + 1u)" if interleaved else "vec2u(pair, pair + p.pairs)" }};
    let real = load_x(x_at + at.x * p.x_strides_3);
    let imaginary = load_x(x_at + at.y * p.x_strides_3);
    store_y(y_at + at.x, real * cosine - imaginary * sine);
    store_y(y_at + at.y, real * sine + imaginary * cosine);
# endcall
