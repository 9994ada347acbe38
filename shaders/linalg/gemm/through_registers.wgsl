{# The main loop of gemm.wgsl, without barriers. With "subgroup", the workgroup is one subgroup:
   each thread loads its share of the rows, and the others get them by broadcast. A row that is
   left over is loaded by all, which is one plain load. #}
# set shared = tile.rows // tile.across * tile.across if tile.sharing == "subgroup" else 0
# set own_rows = (range(0, shared, tile.across) | list) + (range(shared, tile.rows) | list)
# for i in own_rows
    let row{{ i }} = row_at(a_base, min(first_row + {{ "x + %du" % i if i < shared else "y + %du" % (i * tile.down) }}, p.m - 1u));
# endfor
# for j in range(tile.vectors)
    let column{{ j }} = column_at(bases.b, first_vector + x + {{ j * tile.across }}u);
  # if prefetches
    let panel{{ j }} = column_at(bases.b, first_vector + {{ j * tile.across }}u);
  # endif
# endfor

{# All loads of a round come first, so that they are in flight together. #}
# macro round(depth)
  # for d in range(depth)
        let depth{{ d }} = depth_at(quad + {{ d * tile.slices }}u);
    # for j in range(tile.vectors)
        let b{{ d }}_{{ j }} = {{ as_type(mat, "right(column%d, quad + %du)" % (j, d * tile.slices)) }};
    # endfor
    # for i in own_rows
        let own{{ d }}_{{ i }} = {{ "unpacked" if unpacks }}(left(row{{ i }}, depth{{ d }}));
    # endfor
  # endfor
  # for d in range(depth)
      {
        {% for j in range(tile.vectors) %}let b{{ j }} = b{{ d }}_{{ j }}; {% endfor +%}
    # call(i) multiply()
      # set broadcast = "subgroupBroadcast(own%d_%d@, %du)" % (d, i - i % tile.across, i % tile.across)
      # if unpacks and i < shared
        array({% for byte in range(4) %}{{ broadcast | replace("@", "[%d]" % byte) }}, {% endfor %})
      # else
        {{ as_type(item, broadcast | replace("@", "") if i < shared else "own%d_%d" % (d, i)) }}
      # endif
    # endcall
      }
  # endfor
# endmacro
    var quad = begin + slice;
# for depth in ([tile.depth, 1] | unique)
    for (; quad + {{ (depth - 1) * tile.slices }}u < quads; quad += {{ depth * tile.slices }}u) {
  # for j in range(tile.vectors) if prefetches
        prefetch(panel{{ j }} + 4u * quad * p.b_width);
  # endfor
{{ round(depth) }}
    }
# endfor
