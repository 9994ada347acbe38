{# Attention with an online softmax, in which each thread owns whole queries. All threads read
   the same key at the same time, which on a software adapter is one load and no barrier. #}
# from "common/macros.wgsl" import unravel, offset with context
# include "attention/common.wgsl"

{# If the workgroup is one subgroup, each thread loads a share of a row and passes it on. #}
# set shared = {"k": key_vectors // tile.teams * tile.teams, "v": value_vectors // tile.teams * tile.teams} if is_one_subgroup else {"k": 0, "v": 0}

# macro load_row(name, j, vectors)
        let {{ name }}{{ j }}_at = {{ name }}_base + (key + {{ j }}u) * p.{{ name }}_row;
  # for d in range(vectors) if d >= shared[name] or d % tile.teams == 0
        let {{ name }}{{ j }}_own{{ d }} = load_{{ name }}({{ name }}{{ j }}_at + {{ d }}u{{ " + thread" if d < shared[name] }});
  # endfor
# endmacro

# macro name_vector(name, j, d)
  # set lane = d % tile.teams
        let {{ name }}{{ j }}_{{ d }} = {{ "subgroupBroadcast(%s%d_own%d, %du)" % (name, j, d - lane, lane) if d < shared[name] else "%s%d_own%d" % (name, j, d) }};
# endmacro

{# Adds `count` keys from `key` on to the sums, which fade once for all of them. #}
# macro attend(count)
  # for j in range(count)
{{ load_row("k", j, key_vectors) }}
  # endfor
  # for j in range(count)
    # for d in range(key_vectors)
{{ name_vector("k", j, d) }}
      # for r in range(tile.rows)
        let dot{{ j }}_{{ r }}_{{ d }} = fma(q{{ r }}_{{ d }}, k{{ j }}_{{ d }}, {{ "dot%d_%d_%d" % (j, r, d - 1) if d else "vec4f()" }});
      # endfor
    # endfor
  # endfor
  # for r in range(tile.rows)
        let before{{ r }} = peak{{ r }};
    # for j in range(count)
        let score{{ j }}_{{ r }} = score(dot(dot{{ j }}_{{ r }}_{{ key_vectors - 1 }}, vec4f(1.0)), mask_base, query{{ r }}, key + {{ j }}u);
        peak{{ r }} = select(peak{{ r }}, score{{ j }}_{{ r }}, score{{ j }}_{{ r }} > peak{{ r }});
    # endfor
        let fade{{ r }} = exp(before{{ r }} - peak{{ r }});
        total{{ r }} *= fade{{ r }};
    # for j in range(count)
        let weight{{ j }}_{{ r }} = weight_of(score{{ j }}_{{ r }}, peak{{ r }});
        total{{ r }} += weight{{ j }}_{{ r }};
    # endfor
  # endfor
  # for j in range(count)
{{ load_row("v", j, value_vectors) }}
  # endfor
  # for d in range(value_vectors)
    # for j in range(count)
{{ name_vector("v", j, d) }}
    # endfor
    # for r in range(tile.rows)
        sum{{ r }}_{{ d }} *= fade{{ r }};
        {% for j in range(count) %}sum{{ r }}_{{ d }} = fma(v{{ j }}_{{ d }}, vec4f(weight{{ j }}_{{ r }}), sum{{ r }}_{{ d }}); {% endfor +%}
    # endfor
  # endfor
# endmacro

@compute @workgroup_size({{ tile.teams }})
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_id) local_id: vec3u) {
    let thread = local_id.x;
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
    let block = max(64u, 4u * (keys / 128u + 1u));
    for (var start = 0u; start < keys; start += block) {
      {% for r in range(tile.rows) %}let earlier{{ r }} = peak{{ r }}; {% endfor +%}
      var key = start;
{# The keys of a round share its fading. But a loop of more than about 1,024 multiplications runs
   slower on llvmpipe. #}
# for count in ((4 if key_vectors + value_vectors <= 16 else 2, 1) if tile.rows == 4 else (1,))
      for (; key + {{ count }}u <= min(start + block, keys); key += {{ count }}u) {
{{ attend(count) }}
      }
# endfor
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
