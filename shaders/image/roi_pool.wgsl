{# A thread takes the largest pixel of one bin of one region. #}
# from "common/macros.wgsl" import for_each_item, unravel, offset with context
# include "image/regions.wgsl"
# from "common/real.wgsl" import define_real, w with context
# set item = "vec4f" if operands.x.lanes == 4 else "Real"

# if w
fn quotient(a: u32, b: u32) -> f64 { return f64(a) / f64(b); }
# else
// a / b, rounded as on a CPU, which decides the pixels on the border of a bin. Each step gives a
// bit of the quotient, in whole numbers. Both are below 2^24.
fn quotient(a: u32, b: u32) -> f32 {
    let shift = countLeadingZeros(b) - countLeadingZeros(a);
    var rest = a << (countLeadingZeros(a) - 2u);
    let divisor = b << (countLeadingZeros(b) - 2u);
    var bits = 0u;
    for (var n = 0u; n < 28u; n++) {
        let fits = rest >= divisor;
        bits = 2u * bits + u32(fits);
        rest = 2u * (rest - select(0u, divisor, fits));
    }
    return ldexp(f32(i32(bits | u32(rest != 0u))), bitcast<i32>(shift) - 27);
}
# endif

# call for_each_item()
{{ unravel("i", "shape") }}
  # for axis in order
    let at{{ axis }} = shape_at{{ loop.index0 }};
  # endfor
    let number = load_rois{{ w }}(at0 * p.rois_strides_0);
    if is_nan{{ w }}(number) || number <= -1.0 || number >= Real(p.images) { report_fault(); return; }
    let image = u32(max(number, 0.0)) - p.first_image;
    if image >= p.input_0 { return; }
    let base = image * p.x_strides_0 + at1 * p.x_strides_1;
    let scaled = clamp(box_of(at0, 1u), Real4(-0x1p+22), Real4(0x1p+22));
    let box = trunc(scaled) + sign(scaled) * Real4(abs(scaled - trunc(scaled)) >= Real4(0.5));
    let extent = vec2u(max(box.zw - box.xy + 1.0, Real2(1.0)));
    let bin = Real2(quotient(extent.x, p.bins_1), quotient(extent.y, p.bins_0));
    let size = Real2(Real(p.input_3), Real(p.input_2));
    let own = Real2(Real(at3), Real(at2));
    let start = vec2u(clamp(floor(own * bin) + box.xy, Real2(0.0), size));
    let end = max(vec2u(clamp(ceil((own + 1.0) * bin) + box.xy, Real2(0.0), size)), start);
    if !can_loop(end - start) { return; }
    var result = {{ item }}(select(Real(0.0), -infinity{{ w }}(), all(end > start)));
    for (var y = start.y; y < end.y; y++) {
        for (var x = start.x; x < end.x; x++) { result = larger(result, pixel(base, x, y)); }
    }
    store_y{{ w }}({{ offset("shape", "y_strides") }}, result);
# endcall
