{# The main loop of gemm.wgsl for 8-bit codes on a CPU that multiplies and adds eight 64-bit words in
   one instruction. As in through_subgroup.wgsl, each thread loads one row of each band. But the codes
   of two bands share a word, 24 bits apart, so that one multiplication serves both.

   Both operands must be unsigned for that. B's codes are stored 128 too high, which comes off at the
   end as 128 times each row's sum. Sixteen quads of products just fit the lower 24 bits. #}
# set bands = range(0, tile.rows, 8)
# for band in bands
    let row{{ band }} = row_at(a_base, min(first_row + x + {{ band }}u, p.m - 1u));
    var row_sum{{ band }} = 0u;
# endfor
{{ find_columns() }}
    for (var start = begin; start < quads; start += 16u) {
# for band in bands[::2]
        {% for i in range(band, band + 8) %}var pair{{ i }} = vec4<u64>(); {% endfor +%}
# endfor
        for (var quad = start; quad < min(start + 16u, quads); quad++) {
{{ prefetch_columns() }}
            let depth = depth_at(quad);
# for word in range(4)
            let words{{ word }} = bitcast<vec4u>(word_of(column0, 4u * quad + {{ word }}u));
            let wide{{ word }} = vec2<u64>(words{{ word }}.xz) | (vec2<u64>(words{{ word }}.yw) << vec2u(32u));
# endfor
# for band in bands
            let loaded{{ band }} = bitcast<vec4u>(left(row{{ band }}, depth));
            row_sum{{ band }} += sum_of_bytes(loaded{{ band }});
# endfor
# for k in range(16)
            let b{{ k }} = (wide{{ k // 4 }}.xxyy >> (vec4u(0u, 32u, 0u, 32u) + {{ k % 4 * 8 }}u)) & vec4<u64>(255);
# endfor
# for band in bands[::2]
  # for k in range(16)
            let a{{ band }}_{{ k }} = ((loaded{{ band }}[{{ k // 4 }}] >> {{ k % 4 * 8 }}u) & 255u) | (loaded{{ band + 8 }}[{{ k // 4 }}] >> {{ k % 4 * 8 }}u << 24u);
  # endfor
  {# Always true. The branches keep LLVM from mixing more sums than it has registers for. #}
  # for lanes in range(8) | batch(4)
            if p.groups_x < {{ 65536 + band + lanes[0] }}u {
    # for k in range(16)
                {% for lane in lanes %}pair{{ band + lane }} += u64(subgroupBroadcast(a{{ band }}_{{ k }}, {{ lane }}u)) * b{{ k }}; {% endfor +%}
    # endfor
            }
  # endfor
# endfor
        }
# for band in bands[::2]
  # for i in range(band, band + 8)
        sum{{ i }}_0 += bitcast<vec4i>(vec4u(pair{{ i }}) & vec4u(0xffffffu));
        sum{{ i + 8 }}_0 += bitcast<vec4i>(vec4u(pair{{ i }} >> vec4u(24u)));
  # endfor
# endfor
    }
# for i in range(tile.rows)
    sum{{ i }}_0 -= bitcast<i32>(128u * subgroupBroadcast(row_sum{{ i // 8 * 8 }}, {{ i % 8 }}u));
# endfor
