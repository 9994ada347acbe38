{# Each thread computes a `block` of pixels for one channel, or for four. w is [taps, channels]. #}
# from "common/macros.wgsl" import for_each_item, unravel with context
# set lanes = operands.x.lanes
# include "conv/finish.wgsl"

// Positions before the start have wrapped around to huge numbers.
fn pixel(image: u32, channel: u32, row: u32, column: u32) -> Item {
    let is_inside = (row < p.input_0) & (column < p.input_1);
    let offset = image * p.x_strides_0 + channel * p.x_strides_1 + row * p.x_strides_2 + column * p.x_strides_3;
    let at = bitcast<u32>(bitcast<i32>(offset) >> {{ lanes // 2 }}u);
    return select(Item(0.0), load_x(select(0u, at, is_inside)), is_inside);
}

# call for_each_item()
{{ unravel("i", "shape") }}
    let channel = shape_at3 * {{ lanes }}u;
    let row = shape_at1 * {{ block[0] }}u;
    let column = shape_at2 * {{ block[1] }}u;
    let top = row * {{ stride[0] }}u - p.pad_0;
    let left = column * {{ stride[1] }}u - p.pad_1;
  # for tap in range(kernel[0] * kernel[1])
    let w{{ tap }} = load_w({{ tap }}u * p.shape_3 + shape_at3);
  # endfor
  # set loaded = []
  # for r in range(block[0])
    # for c in range(block[1])
    var sum{{ r }}_{{ c }} = Item(0.0);
      # for tap in range(kernel[0] * kernel[1])
        # set y = r * stride[0] + tap // kernel[1] * dilation[0]
        # set x = c * stride[1] + tap % kernel[1] * dilation[1]
        # if (y, x) not in loaded
          # set _ = loaded.append((y, x))
    let pixel{{ y }}_{{ x }} = pixel(shape_at0, channel, top + {{ y }}u, left + {{ x }}u);
        # endif
    sum{{ r }}_{{ c }} += pixel{{ y }}_{{ x }} * w{{ tap }};
      # endfor
    finish(shape_at0, channel, row + {{ r }}u, column + {{ c }}u, sum{{ r }}_{{ c }});
    # endfor
  # endfor
# endcall
