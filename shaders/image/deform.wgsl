{# The left operand of a deformable convolution. `shape` is [pixels from `p.first` on, groups, taps,
   channels of a group or vectors of them], and y is row-major in it. #}
# from "common/macros.wgsl" import for_each_item, unravel with context
# from "common/real.wgsl" import define_real, w with context
# set rank = params.kernel
# set lanes = operands.x.lanes
{{ define_real() }}
{% macro at_pixel(name) %}pixel_at0 * p.{{ name }}_strides_0{% for axis in range(rank) %} + pixel_at{{ axis + 1 }} * p.{{ name }}_strides_{{ axis + 2 }}{% endfor %}{% endmacro %}

# call for_each_item()
{{ unravel("i", "shape") }}
{{ unravel("p.first + shape_at0", "pixel") }}
{{ unravel("shape_at2", "kernel") }}
    let channel = (shape_at1 * p.shape_3 + shape_at3) * {{ lanes }}u;
    let tap = channel / p.channels_per_offset * p.shape_2 + shape_at2;
  # for axis in range(rank)
    let start{{ axis }} = pixel_at{{ axis + 1 }} * p.stride_{{ axis }} + kernel_at{{ axis }} * p.dilation_{{ axis }} - p.pad_{{ axis }};
    let shift{{ axis }} = load_offsets{{ w }}({{ at_pixel("offsets") }} + (tap * {{ rank }}u + {{ axis }}u) * p.offsets_strides_1);
    let at{{ axis }} = Real(bitcast<i32>(start{{ axis }})) + clamp(shift{{ axis }}, -0x1p+30, 0x1p+30);
    // Positions before the start wrap around to huge numbers.
    let below{{ axis }} = bitcast<u32>(i32(floor(at{{ axis }})));
    let share{{ axis }} = at{{ axis }} - floor(at{{ axis }});
  # endfor
    let base = pixel_at0 * p.x_strides_0 + channel * p.x_strides_1;
    var sum = {{ "vec4f" if lanes == 4 else "Real" }}(0);
  # for corner in range(2 ** rank)
    {
        var weight = Real(1.0);
        var at = base;
        var is_inside = true;
    # for axis in range(rank)
      # set is_above = corner // 2 ** axis % 2
        weight *= {{ "1.0 - " if not is_above }}share{{ axis }};
        at += (below{{ axis }} + {{ is_above }}u) * p.x_strides_{{ axis + 2 }};
        is_inside &= below{{ axis }} + {{ is_above }}u < p.input_{{ axis }};
    # endfor
        if is_inside { sum += weight * load_x{{ w }}(bitcast<u32>(bitcast<i32>(at) >> {{ lanes // 2 }}u)); }
    }
  # endfor
    store_y{{ w }}(i, sum{% if "mask" in operands %} * load_mask{{ w }}({{ at_pixel("mask") }} + tap * p.mask_strides_1){% endif %});
# endcall
