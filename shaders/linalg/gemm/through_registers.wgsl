{# The main loop of gemm.wgsl for threads that share nothing. #}
# for i in range(tile.rows)
    let row{{ i }} = row_at(a_base, min(first_row + y + {{ i * tile.down }}u, p.m - 1u));
# endfor
{{ find_columns() }}

{# All loads of a round come first, so that they are in flight together. #}
# macro round(depth)
  # for d in range(depth)
        let depth{{ d }} = depth_at(quad + {{ d * tile.slices }}u);
    # for j in range(tile.vectors)
        let b{{ d }}_{{ j }} = {{ as_type(mat, "right(column%d, quad + %du)" % (j, d * tile.slices)) }};
    # endfor
    # for i in range(tile.rows)
        let own{{ d }}_{{ i }} = left(row{{ i }}, depth{{ d }});
    # endfor
  # endfor
  # for d in range(depth)
      {
        {% for j in range(tile.vectors) %}let b{{ j }} = b{{ d }}_{{ j }}; {% endfor +%}
    # for i in range(tile.rows)
        let a{{ i }} = {{ as_type(item, "own%d_%d" % (d, i)) }};
{{ multiply_row(i) }}
    # endfor
      }
  # endfor
# endmacro
    var quad = begin + slice;
# for depth in ([tile.depth, 1] | unique)
    for (; quad + {{ (depth - 1) * tile.slices }}u < quads; quad += {{ depth * tile.slices }}u) {
{{ prefetch_columns() }}
{{ round(depth) }}
    }
# endfor
