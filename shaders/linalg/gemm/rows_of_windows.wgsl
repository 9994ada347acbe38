{# The left operand of a convolution, never stored: a row for each output pixel, and along K the
   taps of its window, then the channels. See gemm.wgsl for what this must define. #}
# from "common/macros.wgsl" import unravel with context
# set rank = params.kernel
# set lanes = operands.a.lanes

// An offset into the input, and the position that it stands for, which may lie in the padding.
struct Point {
    offset: u32,
# for axis in range(rank)
    at{{ axis }}: u32,
# endfor
}
alias Row = Point;
alias Depth = array<Point, {{ 4 // lanes }}>;

fn row_at(base: u32, m: u32) -> Row {
{{ unravel("m", "pixel") }}
    var row: Row;
    row.offset = base + pixel_at0 * p.a_strides_0;
# for axis in range(rank)
    row.at{{ axis }} = pixel_at{{ axis + 1 }} * p.stride_{{ axis }} - p.pad_{{ axis }};
    row.offset += row.at{{ axis }} * p.a_strides_{{ axis + 2 }};
# endfor
    return row;
}

fn tap_at(k: u32) -> Point {
{{ unravel("k", "tap") }}
    var tap: Point;
    tap.offset = tap_at{{ rank }} * p.a_strides_1;
# for axis in range(rank)
    tap.at{{ axis }} = tap_at{{ axis }} * p.dilation_{{ axis }};
    tap.offset += tap.at{{ axis }} * p.a_strides_{{ axis + 2 }};
# endfor
# if lanes == 1
    // Past the end of K, a tap lies outside the input.
    tap.at0 = select(0x80000000u, tap.at0, k < p.k);
# endif
    return tap;
}

fn depth_at(quad: u32) -> Depth {
    return Depth({% for lane in range(4 // lanes) %}tap_at(4u * quad + {{ lane }}u), {% endfor %});
}

# set item = vec if lanes == 4 else operands.a.type
fn sample(row: Row, tap: Point) -> {{ item }} {
    // Positions before the start have wrapped around to huge numbers.
    let is_inside = true{% for axis in range(rank) %} & (row.at{{ axis }} + tap.at{{ axis }} < p.input_{{ axis }}){% endfor %};
    let at = bitcast<u32>(bitcast<i32>(row.offset + tap.offset) >> {{ lanes // 2 }}u);
    return select({{ "padding" if lanes == 4 else item }}(), load_a(select(0u, at, is_inside)), is_inside);
}

# if vec is defined
fn left(row: Row, depth: Depth) -> {{ vec }} {
    return as_left({{ vec }}({% for lane in range(4 // lanes) %}sample(row, depth[{{ lane }}]), {% endfor %}));
}
# endif
