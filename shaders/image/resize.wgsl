{# y is a weighted sum of x over taps along each axis of `axes`. An entry of `table` holds an offset
   into x and a weight. `taps` has each axis's count where it is unrolled, else 0. #}
# from "common/macros.wgsl" import for_each_item, unravel, offset with context
# from "common/real.wgsl" import define_real, w with context
# set lanes = operands.y.lanes
# set item = "vec4<%s>" % operands.y.type if lanes == 4 else operands.y.type
# set sum = "vec4f" if lanes == 4 else "Real"
{{ define_real() }}
# if w
// Here an entry takes two elements of the table.
fn entry_at(i: u32) -> vec3u { return vec3u(load_table(2u * i).x, load_table(2u * i + 1u)); }
# endif
# set entry_at = "entry_at" if w else "load_table"

{# Adds to `sumLEVEL` the taps along the axes from `level` on. #}
# macro add_taps(level, at)
  # set start = "start%d" % level
  # for tap in (range(taps[level]) if taps[level] else ["tap%d" % level])
    # if taps[level]
    { let entry{{ level }} = entry{{ level }}_{{ tap }};
    # else
    for (var {{ tap }} = 0u; {{ tap }} < p.widths_{{ level }}; {{ tap }}++) {
        let entry{{ level }} = {{ entry_at }}({{ start }} + {{ tap }});
    # endif
    # set next = "%s + entry%d.x" % (at, level)
    # if level + 1 < axes | length
        var sum{{ level + 1 }} = {{ sum }}(0);
{{ add_taps(level + 1, next) }}
    # else
        let sum{{ level + 1 }} = {{ sum }}(load_x{{ w }}({{ next }}));
    # endif
        sum{{ level }} += {{ ("as_f64(entry%d.yz)" if w else "bitcast<f32>(entry%d.y)") % level }} * sum{{ level + 1 }};
    }
  # endfor
# endmacro

# call for_each_item()
{{ unravel("i", "shape") }}
    let base = {{ offset("shape", "x_strides") }};
  # for axis in axes
    # set level = loop.index0
    let start{{ level }} = p.starts_{{ level }} + shape_at{{ axis }} * p.widths_{{ level }};
    # for tap in range(taps[level] or 1)
    let entry{{ level }}_{{ tap }} = {{ entry_at }}(start{{ level }} + {{ tap }}u);
    # endfor
  # endfor
  # if is_nearest
    var result = load_x(base{% for axis in axes %} + entry{{ loop.index0 }}_0.x{% endfor %});
  # else
    var sum0 = {{ sum }}(0);
{{ add_taps(0, "base") }}
    # if operands.y.type == "f32"
    var result = sum0;
    # elif operands.y.type == "bool"
    var result = sum0 != {{ sum }}(0);
    # elif w
    var result = as_words(sum0);
    # else
      # set count = 256 ** operands.y.dtype.itemsize
      # set lowest = -count // 2 if operands.y.type == "i32" else 0
    var result = {{ item }}(clamp(round(sum0), {{ sum }}({{ lowest }}), {{ sum }}({{ lowest + count - 1 }})));
    # endif
  # endif
  # if "outside" in params
    // A NaN for a weight marks a position outside the input.
    if false{% for axis in axes %} | (entry{{ loop.index0 }}_0.{{ "z == 0x7ff80000u" if w else "y == 0x7fc00000u" }}){% endfor %} {
    # if operands.y.type == "vec2u"
        result = vec2u(p.outside_0, p.outside_1);
    # elif operands.y.type == "bool"
        result = {{ item }}(p.outside_0 != 0u);
    # else
        result = {{ item }}(bitcast<{{ operands.y.type }}>(p.outside_0));
    # endif
    }
  # endif
    store_y({{ offset("shape", "y_strides") }}, result);
# endcall
