{# y[j] = column indices[j] - first of a weight in panels, if this piece of it has that column. #}
# from "common/macros.wgsl" import for_each_item
# include "index/gather/indices.wgsl"
# include "linalg/gemm/columns.wgsl"

# call for_each_item()
    let quads = (p.k + 3u) / 4u;
    let row = i / quads;
    let quad = i - row * quads;
    let position = position_at(row * p.index_stride, p.dim);
    let entry = position - p.first;
    var values = vec4f();
    if position < p.dim {
        if entry >= p.n { return; }
        values = transpose(right(column_at(0u, entry / 4u), quad))[entry % 4u];
    }
  # if operands.y.lanes == 4
    store_y(i, values);
  # else
    # for lane in range(4)
    if 4u * quad + {{ lane }}u < p.k { store_y(row * p.k + 4u * quad + {{ lane }}u, values[{{ lane }}]); }
    # endfor
  # endif
# endcall
