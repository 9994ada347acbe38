{# The main loop of gemm.wgsl, without barriers. With "subgroup", the workgroup is one subgroup:
   each thread loads its share of the rows, and the others get them by broadcast. #}
# set shared = tile.sharing == "subgroup"
# set own_rows = tile.rows // tile.across if shared else tile.rows
# for i in range(own_rows)
    let row{{ i }} = row_at(a_base, min(first_row + {{ "x + %du" % (i * tile.across) if shared else "y + %du" % (i * tile.down) }}, p.m - 1u));
# endfor
# for j in range(tile.vectors)
    let column{{ j }} = column_at(b_base, first_vector + x + {{ j * tile.across }}u);
# endfor
    for (var quad = slice; quad < quads; quad += {{ tile.slices }}u) {
        let depth = depth_at(quad);
# for j in range(tile.vectors)
        let b{{ j }} = right(column{{ j }}, quad);
# endfor
# for i in range(own_rows)
        let own{{ i }} = left(row{{ i }}, depth);
# endfor
# call(i) multiply()
        {{ "subgroupBroadcast(own%d, %du)" % (i // tile.across, i % tile.across) if shared else "own%d" % i }}
# endcall
    }
