{# The main loop of gemm.wgsl for a workgroup that is one subgroup. Of each band of `tile.across` rows,
   each thread loads one, and the others get it by broadcast. A band is loaded while the one before
   it is multiplied, so that the two overlap. A row that is left over is one plain load for all. #}
# set shared = tile.rows // tile.across * tile.across
# for i in range(tile.rows) if i % tile.across == 0 or i >= shared
    let row{{ i }} = row_at(a_base, min(first_row + {{ "x + " if i < shared }}{{ i }}u, p.m - 1u));
# endfor
{{ find_columns() }}
    var next_depth = depth_at(begin);
    var first_band = left(row0, next_depth);
    for (var quad = begin; quad < quads; quad++) {
{{ prefetch_columns() }}
        let depth = next_depth;
        next_depth = depth_at(quad + 1u);
# for j in range(tile.vectors)
        let b{{ j }} = {{ as_type(mat, "right(column%d, quad)" % j) }};
# endfor
        let loaded0 = first_band;
# for i in range(shared, tile.rows)
        let loaded{{ i }} = left(row{{ i }}, depth);
# endfor
# for i in range(tile.rows)
  # set lane = i % tile.across if i < shared else 0
  # if i + tile.across < shared and not lane
        let loaded{{ i + tile.across }} = left(row{{ i + tile.across }}, depth);
  # elif i < shared and not lane
        first_band = left(row0, next_depth);
  # endif
  # if not lane
        let own{{ i }} = {{ "unpacked" if unpacks }}(loaded{{ i }});
  # endif
  # if i >= shared
        let a{{ i }} = {{ as_type(item, "own%d" % i) }};
  # elif unpacks
        let a{{ i }} = array({% for byte in range(4) %}subgroupBroadcast(own{{ i - lane }}[{{ byte }}], {{ lane }}u), {% endfor %});
  # else
        let a{{ i }} = {{ as_type(item, "subgroupBroadcast(own%d, %du)" % (i - lane, lane)) }};
  # endif
{{ multiply_row(i) }}
# endfor
    }
