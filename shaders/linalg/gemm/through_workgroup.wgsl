{# The main loop of gemm.wgsl, over tiles in workgroup memory. Each round's loads are issued a round
   early, so that the arithmetic hides their latency. #}
# set a_loads = (tile.height * tile.depth + threads - 1) // threads
# set b_loads = (tile.depth * span + threads - 1) // threads
    let a_quad = thread % {{ tile.depth }}u;
    let a_row = thread / {{ tile.depth }}u;
    let b_quad = thread / {{ span }}u;
    let b_vector = thread % {{ span }}u;
    let column = column_at(bases.b, first_vector + b_vector);
# for i in range(a_loads)
    let row{{ i }} = row_at(a_base, min(first_row + a_row + {{ i * threads // tile.depth }}u, p.m - 1u));
    var next_a{{ i }} = {{ item }}();
# endfor
# for i in range(b_loads)
    var next_b{{ i }} = {{ mat }}();
# endfor

# macro fetch(start)
    {
        let quad = {{ start }} + a_quad;
        let depth = depth_at(min(quad, quads - 1u));
  # for i in range(a_loads)
        next_a{{ i }} = {{ item }}();
        if quad < quads && a_row + {{ i * threads // tile.depth }}u < {{ tile.height }}u { next_a{{ i }} = {{ as_type(item, "left(row%d, depth)" % i) }}; }
  # endfor
  # for i in range(b_loads)
        let own{{ i }} = b_quad + {{ i * threads // span }}u;
        next_b{{ i }} = {{ mat }}();
        if own{{ i }} < {{ tile.depth }}u && {{ start }} + own{{ i }} < quads { next_b{{ i }} = {{ as_type(mat, "right(column, %s + own%d)" % (start, i)) }}; }
  # endfor
    }
# endmacro

{{ fetch("begin") }}
    for (var start = begin; start < quads; start += {{ tile.depth }}u) {
# for i in range(a_loads)
  # set row = "(a_row + %du)" % (i * threads // tile.depth)
        if {{ row }} < {{ tile.height }}u { scratch[{{ row }} * {{ tile.depth + 1 }}u + a_quad] = next_a{{ i }}; }
# endfor
# for i in range(b_loads)
  # set quad = "(b_quad + %du)" % (i * threads // span)
        if {{ quad }} < {{ tile.depth }}u {
  # for k in range(4)
            scratch[{{ a_size + k * span }}u + {{ quad }} * {{ 4 * span }}u + b_vector] = next_b{{ i }}[{{ k }}];
  # endfor
        }
# endfor
        workgroupBarrier();
{{ fetch("start + %du" % tile.depth) }}
# for step in range(0, tile.depth, tile.slices)
      {
        let quad = slice + {{ step }}u;
  # for j in range(tile.vectors)
        let at{{ j }} = {{ a_size + j * tile.across }}u + quad * {{ 4 * span }}u + x;
        let b{{ j }} = {{ mat }}({% for k in range(4) %}scratch[at{{ j }} + {{ k * span }}u], {% endfor %});
  # endfor
  # for i in range(tile.rows)
        let a{{ i }} = scratch[(y + {{ i * tile.down }}u) * {{ tile.depth + 1 }}u + quad];
{{ multiply_row(i) }}
  # endfor
      }
# endfor
        workgroupBarrier();
    }
