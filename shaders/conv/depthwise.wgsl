{# Each thread moves down `p.rows` rows of a strip that is `width` pixels wide, for one channel or
   four. It adds each pixel to all the windows that it is in, so the sums of the next `open_rows`
   rows are under way together. w is [taps, channels]. #}
# from "common/macros.wgsl" import for_each_item, unravel with context
# set lanes = operands.x.lanes
# from "conv/finish.wgsl" import define_epilogue, load_unchanging, finish with context
{{ define_epilogue() }}
alias Item = {{ "vec4f" if lanes == 4 else "f32" }};

// Positions before the start have wrapped around to huge numbers.
fn pixel(image: u32, channel: u32, row: u32, column: u32) -> Item {
    let is_inside = (row < p.input_0) & (column < p.input_1);
    let offset = image * p.x_strides_0 + channel * p.x_strides_1 + row * p.x_strides_2 + column * p.x_strides_3;
    let at = bitcast<u32>(bitcast<i32>(offset) >> {{ lanes // 2 }}u);
    return select(Item(0.0), load_x(select(0u, at, is_inside)), is_inside);
}

# call for_each_item()
{{ unravel("i", "shape") }}
    let image = shape_at0;
    let channel = shape_at3 * {{ lanes }}u;
    let first_row = shape_at1 * p.rows;
    let first_column = shape_at2 * {{ width }}u;
    let left = first_column * {{ stride[1] }}u - p.pad_1;
    var top = first_row * {{ stride[0] }}u - p.pad_0;
  # set ys = range(0, kernel[0] * dilation[0], dilation[0]) | list
  # set xs = []
  # for c in range(width)
    # for tap in range(kernel[1]) if c * stride[1] + tap * dilation[1] not in xs
      # set _ = xs.append(c * stride[1] + tap * dilation[1])
    # endfor
  # endfor
  # for tap in range(kernel[0] * kernel[1])
    let w{{ tap }} = load_w({{ tap }}u * p.shape_3 + shape_at3);
  # endfor
{{ load_unchanging() }}
  # set open_rows = ys[-1] // stride[0] + 1 if stride[0] % dilation[0] == 0 else 1
  # macro add_row(y)
    # for x in xs
        let pixel{{ y }}_{{ x }} = pixel(image, channel, top + {{ y }}u, left + {{ x }}u);
    # endfor
    # for r in range(open_rows) if y - r * stride[0] in ys
      # for tap in range(kernel[1])
        {% for c in range(width) %}sum{{ r }}_{{ c }} = fma(pixel{{ y }}_{{ c * stride[1] + tap * dilation[1] }}, w{{ ys.index(y - r * stride[0]) * kernel[1] + tap }}, sum{{ r }}_{{ c }}); {% endfor +%}
      # endfor
    # endfor
  # endmacro
  # for r in range(open_rows)
    {% for c in range(width) %}var sum{{ r }}_{{ c }} = Item(0.0); {% endfor +%}
  # endfor
  # for y in ys if y + stride[0] in ys
{{ add_row(y) }}
  # endfor
    for (var down = first_row; down < first_row + p.rows; down++) {
        {% for c in range(width) %}sum{{ open_rows - 1 }}_{{ c }} = Item(0.0); {% endfor +%}
  # for y in ys if y + stride[0] not in ys
{{ add_row(y) }}
  # endfor
  # for c in range(width)
{{ finish("down", "first_column + %du" % c, "sum0_%d" % c) }}
  # endfor
  # for r in range(1, open_rows)
        {% for c in range(width) %}sum{{ r - 1 }}_{{ c }} = sum{{ r }}_{{ c }}; {% endfor +%}
  # endfor
        top += {{ stride[0] }}u;
    }
# endcall
