{# The body of gemm.wgsl for a K of just `tile.depth` quads, in a workgroup that is one subgroup.
   Each thread keeps its columns of B, and bands of four rows pass by, which pairs of threads load.
   No sum outlives a round of the loop, which on llvmpipe would cost a masked copy. Nor is there a
   branch: what lies beyond an edge computes the last row or vector again, and stores the same. #}
{{ find_columns() }}
# for quad in range(tile.depth)
    let b{{ quad }} = right(column0, {{ quad }}u);
  # if quad is even
    let depth{{ quad }} = depth_at(min({{ quad }}u + x % 2u, {{ tile.depth - 1 }}u));
  # endif
# endfor
    let end = min(first_row + {{ tile.height }}u, p.m);
# call finish_vector("min(first_vector + x, (p.n - 1u) / 4u)")
    for (var band = first_row; band < end; band += 4u) {
        let row = row_at(a_base, min(band + x / 2u, end - 1u));
  # for quad in range(0, tile.depth, 2)
        let loaded{{ quad }} = left(row, depth{{ quad }});
  # endfor
        {% for i in range(4) %}var sum{{ i }} = vec4f(); {% endfor +%}
  # for quad in range(tile.depth)
    # for i in range(4)
        sum{{ i }} = accumulate(sum{{ i }}, subgroupBroadcast(loaded{{ quad // 2 * 2 }}, {{ 2 * i + quad % 2 }}u), b{{ quad }});
    # endfor
  # endfor
  # for i in range(4)
{{ finish("min(band + %du, end - 1u)" % i, "sum%d" % i, is_inside=true) }}
  # endfor
    }
# endcall
