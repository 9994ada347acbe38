{# Attention with an online softmax, in which each thread owns whole queries. All threads read
   the same key at the same time, which on a software adapter is one load and no barrier. #}
# from "common/macros.wgsl" import unravel, offset with context
# include "attention/common.wgsl"

{# If the workgroup is one subgroup, each thread loads a share of the row and passes it on. #}
# macro load_row(name, vectors)
  # set shared = vectors // tile.teams * tile.teams if is_one_subgroup else 0
  # for d in range(0, shared, tile.teams)
        let {{ name }}_own{{ d }} = load_{{ name }}({{ name }}_at + {{ d }}u + thread);
  # endfor
  # for d in range(vectors)
    # set lane = d % tile.teams
        let {{ name }}{{ d }} = {{ "subgroupBroadcast(%s_own%d, %du)" % (name, d - lane, lane) if d < shared else "load_%s(%s_at + %du)" % (name, name, d) }};
  # endfor
# endmacro

@compute @workgroup_size({{ tile.teams }})
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    if group_index(group) >= p.groups { return; }
{{ unravel("group_index(group)", "batch") }}
    let first = batch_at{{ params.batch - 1 }} * {{ tile.height }}u;
    let mask_base = {{ offset("batch", "mask_batch") if "mask" in operands else "0u" }};
    let k_base = {{ offset("batch", "k_batch") }};
    let v_base = {{ offset("batch", "v_batch") }};
# for r in range(tile.rows)
    let query{{ r }} = min(first + thread + {{ r * tile.teams }}u, p.queries - 1u);
    let q_at{{ r }} = {{ offset("batch", "q_batch") }} + query{{ r }} * p.q_row;
    {% for d in range(key_vectors) %}let q{{ r }}_{{ d }} = load_q(q_at{{ r }} + {{ d }}u); {% endfor +%}
    {% for d in range(value_vectors) %}var sum{{ r }}_{{ d }} = vec4f(); {% endfor +%}
    {% for d in range(value_vectors) %}var whole{{ r }}_{{ d }} = vec4f(); {% endfor +%}
    var whole{{ r }} = 0.0;
    var peak{{ r }} = LOWEST;
    var total{{ r }} = 0.0;
# endfor
    let keys = visible_keys(first + {{ tile.height - 1 }}u);
    // Keys are summed in up to 32 blocks. In one long sum, the roundings of equal terms add up.
    let block = max(64u, keys / 32u + 1u);
    for (var start = 0u; start < keys; start += block) {
      {% for r in range(tile.rows) %}let earlier{{ r }} = peak{{ r }}; {% endfor +%}
      for (var key = start; key < min(start + block, keys); key++) {
        let k_at = k_base + key * p.k_row;
        let v_at = v_base + key * p.v_row;
        // Each load is a branch on llvmpipe. With arithmetic between them, this takes twice as long.
{{ load_row("k", key_vectors) }}
# for d in range(key_vectors)
  # for r in range(tile.rows)
        let dot{{ r }}_{{ d }} = fma(q{{ r }}_{{ d }}, k{{ d }}, {{ "dot%d_%d" % (r, d - 1) if d else "vec4f()" }});
  # endfor
# endfor
# for r in range(tile.rows)
        let score{{ r }} = score(dot(dot{{ r }}_{{ key_vectors - 1 }}, vec4f(1.0)), mask_base, query{{ r }}, key);
        let higher{{ r }} = select(peak{{ r }}, score{{ r }}, score{{ r }} > peak{{ r }});
        let fade{{ r }} = exp(peak{{ r }} - higher{{ r }});
        let weight{{ r }} = weight_of(score{{ r }}, higher{{ r }});
        peak{{ r }} = higher{{ r }};
        total{{ r }} = total{{ r }} * fade{{ r }} + weight{{ r }};
# endfor
{{ load_row("v", value_vectors) }}
# for d in range(value_vectors)
  # for r in range(tile.rows)
        sum{{ r }}_{{ d }} = fma(v{{ d }}, vec4f(weight{{ r }}), sum{{ r }}_{{ d }} * fade{{ r }});
  # endfor
# endfor
      }
# for r in range(tile.rows)
        let fade{{ r }} = exp(earlier{{ r }} - peak{{ r }});
        whole{{ r }} = whole{{ r }} * fade{{ r }} + total{{ r }};
        total{{ r }} = 0.0;
  # for d in range(value_vectors)
        whole{{ r }}_{{ d }} = whole{{ r }}_{{ d }} * fade{{ r }} + sum{{ r }}_{{ d }};
        sum{{ r }}_{{ d }} = vec4f();
  # endfor
# endfor
    }
# for r in range(tile.rows)
    if first + thread + {{ r * tile.teams }}u < p.queries {
        let at = {{ offset("batch", "y_batch") }} + query{{ r }} * p.y_row;
        {% for d in range(value_vectors) %}store_y(at + {{ d }}u, normalized(whole{{ r }}_{{ d }}, whole{{ r }})); {% endfor +%}
    }
# endfor
}
