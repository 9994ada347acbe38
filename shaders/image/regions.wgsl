{# What the kernels over regions of interest share. Their vectors are (x, y). #}
# from "common/real.wgsl" import define_real, w with context
# set item = "vec4f" if operands.x.lanes == 4 else "Real"
{{ define_real() }}
alias Real2 = vec2<Real>;
alias Real4 = vec4<Real>;

// The box of a region, as (x1, y1, x2, y2), whose numbers start in column `first`.
fn box_of(region: u32, first: u32) -> Real4 {
    let at = region * p.rois_strides_0 + first * p.rois_strides_1;
    return Real4({% for n in range(4) %}load_rois{{ w }}(at + {{ n }}u * p.rois_strides_1), {% endfor %}) * Real(p.scale);
}

fn pixel(base: u32, x: u32, y: u32) -> {{ item }} {
    return load_x{{ w }}(base + y * p.x_strides_2 + x * p.x_strides_3);
}

# include "common/larger.wgsl"
fn larger(a: {{ item }}, b: {{ item }}) -> {{ item }} {
# if w
    return select(a, b, (b > a) | is_nan_f64(b));
# else
    return larger{{ "4" if item == "vec4f" else "1" }}(a, b);
# endif
}

// Whether the driver lets a thread loop over this many columns and rows.
fn can_loop(counts: vec2u) -> bool {
    let fits = p.most_rounds == 0u || (f32(counts.x) + 2.0) * f32(counts.y) < f32(p.most_rounds);
    if !fits { report_fault(); }
    return fits;
}
