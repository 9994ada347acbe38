{# What the kernels over regions of interest share. Their vectors are (x, y). #}
# set item = "vec4f" if operands.x.lanes == 4 else "f32"

// The box of a region, as (x1, y1, x2, y2), whose numbers start in column `first`.
fn box_of(region: u32, first: u32) -> vec4f {
    let at = region * p.rois_strides_0 + first * p.rois_strides_1;
    return vec4f({% for n in range(4) %}load_rois(at + {{ n }}u * p.rois_strides_1), {% endfor %}) * p.scale;
}

fn pixel(base: u32, x: u32, y: u32) -> {{ item }} {
    return load_x(base + y * p.x_strides_2 + x * p.x_strides_3);
}

// Unlike max(), this keeps a NaN.
fn larger(a: {{ item }}, b: {{ item }}) -> {{ item }} {
    let size = bitcast<{{ "vec4u" if item == "vec4f" else "u32" }}>(b) & {{ "vec4u" if item == "vec4f" else "u32" }}(0x7fffffffu);
    return select(a, b, (b > a) | (size > {{ "vec4u" if item == "vec4f" else "u32" }}(0x7f800000u)));
}

// Whether the driver lets a thread loop over this many columns and rows.
fn can_loop(counts: vec2u) -> bool {
    let fits = p.most_rounds == 0u || (f32(counts.x) + 2.0) * f32(counts.y) < f32(p.most_rounds);
    if !fits { report_fault(); }
    return fits;
}
