{# y[j] = column indices[j] - first of a quantised weight, if this piece of it has that column. #}
# from "common/macros.wgsl" import for_each_item
# include "index/gather/indices.wgsl"
# include "quantization/codes.wgsl"

# call for_each_item()
    let quads = (p.k + 3u) / 4u;
    let row = i / quads;
    let quad = i - row * quads;
    let position = position_at(row * p.index_stride, p.dim);
    let entry = position - p.first;
    var values = vec4f();
    if position < p.dim {
        if entry >= p.entries { return; }
        let at = entry / 4u / p.b_width * p.panel_step + entry / 4u % p.b_width;
        let block = block_at(at, {{ "quad / %du" % (encoding.block // 4) if encoding.block else "0u" }});
        values = transpose(decode(at, quad, block))[entry % 4u];
    }
  # if operands.y.lanes == 4
    store_y(i, values);
  # else
    # for lane in range(4)
    if 4u * quad + {{ lane }}u < p.k { store_y(row * p.k + 4u * quad + {{ lane }}u, values[{{ lane }}]); }
    # endfor
  # endif
# endcall
