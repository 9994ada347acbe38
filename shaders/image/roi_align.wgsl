{# A thread averages, or takes the largest of, the samples of one bin of one region. #}
# from "common/macros.wgsl" import for_each_item, unravel, offset with context
# set from_start_only = true
# include "index/gather/indices.wgsl"
# include "image/regions.wgsl"
# from "common/real.wgsl" import define_real, w with context
# set item = "vec4f" if operands.x.lanes == 4 else "Real"

# call for_each_item()
{{ unravel("i", "shape") }}
  # for axis in order
    let at{{ axis }} = shape_at{{ loop.index0 }};
  # endfor
    let image = position_at(at0 * p.index_stride, p.images) - p.first_image;
    if image >= p.input_0 { return; }
    let base = image * p.x_strides_0 + at1 * p.x_strides_1;
    let size = Real2(Real(p.input_3), Real(p.input_2));
    let bins = Real2(Real(p.bins_1), Real(p.bins_0));
    let box = box_of(at0, 0u) - {{ 0.5 if is_half_pixel else 0.0 }};
    let extent = {{ "box.zw - box.xy" if is_half_pixel else "max(box.zw - box.xy, Real2(1.0))" }};
    let bin = extent / bins;
    // Division is not exact on every adapter, and a whole quotient must not round up.
    var samples = ceil(bin);
    samples -= Real2((samples - 1.0) * bins >= extent);
    samples = select(max(samples, Real2(0.0)), Real2(Real(p.samples)), p.samples != 0u);
    let start = box.xy + Real2(Real(at3), Real(at2)) * bin;
    let step = bin / max(samples, Real2(1.0));
    // Samples far outside the image are zeros, so a box of any size takes bounded work.
    var first = Real2(0.0);
    var counts = samples;
    if p.samples == 0u {
        let spacing = max(step, Real2(1e-30));
        first = clamp(floor((-2.0 - start) / spacing), Real2(0.0), samples);
        counts = clamp(min(ceil((size + 1.0 - start) / spacing), samples) - first, Real2(0.0), 2.0 * size + 16.0);
    }
    let loops = vec2u(select(Real2(0.0), counts, counts > Real2(0.0)));
    if !can_loop(loops) { return; }
  # if is_max
    var result = {{ item }}(select(Real(0.0), -infinity{{ w }}(), all(counts == samples) & all(samples > Real2(0.0))));
  # else
    var result = {{ item }}(0);
  # endif
    for (var row = 0u; row < loops.y; row++) {
        for (var column = 0u; column < loops.x; column++) {
            let at = start + (first + Real2(Real(column), Real(row)) + 0.5) * step;
            var value = {{ item }}(0);
            if all(at >= Real2(-1.0)) & all(at <= size) {
                let inside = clamp(at, Real2(0.0), size - 1.0);
                let low = vec2u(inside);
                let high = min(low + 1u, vec2u(size) - 1u);
                let t = inside - floor(inside);
                let a = (1.0 - t.y) * (1.0 - t.x) * pixel(base, low.x, low.y);
                let b = (1.0 - t.y) * t.x * pixel(base, high.x, low.y);
                let c = t.y * (1.0 - t.x) * pixel(base, low.x, high.y);
                let d = t.y * t.x * pixel(base, high.x, high.y);
                value = {{ "larger(larger(a, b), larger(c, d))" if is_max else "a + b + c + d" }};
            }
            result = {{ "larger(result, value)" if is_max else "result + value" }};
        }
    }
    store_y{{ w }}({{ offset("shape", "y_strides") }}, result{{ " / max(samples.x * samples.y, 1.0)" if not is_max }});
# endcall
