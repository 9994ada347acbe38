{# Attention with an online softmax, in which a team of threads shares a few queries. In a round,
   each member scores four keys; then each adds its share of the round's values to the result.

   Keys, queries and values pass through workgroup memory in stages of `tile.chunk` vectors a row.
   Each stage is loaded while the one before it is worked on, which hides the latency. #}
# from "common/macros.wgsl" import unravel, offset with context
# include "attention/common.wgsl"
# include "common/accumulate.wgsl"
# set chunk = tile.chunk
# set threads = tile.lanes * tile.teams
# set keys_a_round = 4 * tile.lanes
# set key_stages = (key_vectors + chunk - 1) // chunk
# set value_stages = (value_vectors + chunk - 1) // chunk
# set rows_a_load = threads // chunk
# set key_loads = keys_a_round // rows_a_load
# set query_loads = (tile.height + rows_a_load - 1) // rows_a_load
# set shares = tile.lanes // chunk

// The round's keys or values, then the queries. Rows are padded to avoid bank conflicts.
var<workgroup> staged: array<array<vec4f, {{ chunk + 1 }}>, {{ keys_a_round + tile.height }}>;
// For each query and member: its maximum, then its four weights, and at the end its sums.
var<workgroup> mail: array<array<vec4f, {{ tile.lanes }}>, {{ tile.height }}>;

{# Rows and columns past the end repeat the last, and are never used or get no weight. #}
# macro fetch(name, stage, start, vectors)
    {
        let column = min(own_column + {{ stage * chunk }}u, {{ vectors - 1 }}u);
  # for i in range(key_loads)
        next{{ i }} = load_{{ name }}({{ name }}_base + min({{ start }} + own_row + {{ i * rows_a_load }}u, last_key) * p.{{ name }}_row + column);
    # if name == "v"
        // No weight is not enough: 0 × ∞ is NaN.
        next{{ i }} = select(next{{ i }}, vec4f(), {{ start }} + own_row + {{ i * rows_a_load }}u > last_key);
    # endif
  # endfor
  # for i in range(query_loads if name == "k" else 0)
        next_q{{ i }} = load_q(q_base + min(first + own_row + {{ i * rows_a_load }}u, p.queries - 1u) * p.q_row + column);
  # endfor
    }
# endmacro

# macro commit(with_queries)
  # for i in range(key_loads)
        staged[own_row + {{ i * rows_a_load }}u][own_column] = next{{ i }};
  # endfor
  # for i in range(query_loads if with_queries else 0)
        if own_row + {{ i * rows_a_load }}u < {{ tile.height }}u { staged[own_row + {{ keys_a_round + i * rows_a_load }}u][own_column] = next_q{{ i }}; }
  # endfor
# endmacro

@compute @workgroup_size({{ threads }})
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_id) local_id: vec3u) {
    let thread = local_id.x;
    if group_index(group) >= p.groups { return; }
{{ unravel("group_index(group)", "batch") }}
    let first = batch_at{{ params.batch - 1 }} * {{ tile.height }}u;
    let lane = thread % {{ tile.lanes }}u;
    let own_column = thread % {{ chunk }}u;
    let own_row = thread / {{ chunk }}u;
    let mask_base = {{ offset("batch", "mask_batch") if "mask" in operands else "0u" }};
# for name in "qkvy"
    let {{ name }}_base = {{ offset("batch", name ~ "_batch") }};
# endfor
# for r in range(tile.rows)
    let row{{ r }} = thread / {{ tile.lanes }}u + {{ r * tile.teams }}u;
    let query{{ r }} = min(first + row{{ r }}, p.queries - 1u);
    {% for stage in range(value_stages) %}var sum{{ r }}_{{ stage }} = vec4f(); {% endfor +%}
    var peak{{ r }} = LOWEST;
    var total{{ r }} = 0.0;
# endfor
    {% for i in range(key_loads) %}var next{{ i }}: vec4f; {% endfor +%}
    {% for i in range(query_loads) %}var next_q{{ i }}: vec4f; {% endfor +%}
    let keys = visible_keys(first + {{ tile.height - 1 }}u);
    let last_key = max(keys, 1u) - 1u;
{{ fetch("k", 0, "0u", key_vectors) }}
    for (var start = 0u; start < keys; start += {{ keys_a_round }}u) {
        {% for r in range(tile.rows) %}var dots{{ r }} = vec4f(); {% endfor +%}
# for stage in range(key_stages)
        workgroupBarrier();
{{ commit(true) }}
        workgroupBarrier();
{{ fetch("v", 0, "start", value_vectors) if loop.last else fetch("k", stage + 1, "start", key_vectors) }}
        for (var d = 0u; d < {{ [chunk, key_vectors - stage * chunk] | min }}u; d++) {
            let k = transpose(mat4x4f({% for i in range(4) %}staged[lane + {{ i * tile.lanes }}u][d], {% endfor %}));
  # for r in range(tile.rows)
            dots{{ r }} = accumulate(dots{{ r }}, staged[row{{ r }} + {{ keys_a_round }}u][d], k);
  # endfor
        }
# endfor
        let own = start + lane + vec4u(0u, 1u, 2u, 3u) * {{ tile.lanes }}u;
# for r in range(tile.rows)
        let scores{{ r }} = select(
            vec4f(-infinity()),
            vec4f({% for i in range(4) %}score(dots{{ r }}[{{ i }}], mask_base, query{{ r }}, min(own[{{ i }}], last_key)), {% endfor %}),
            own < vec4u(keys));
        mail[row{{ r }}][lane].x = max(max(scores{{ r }}.x, scores{{ r }}.y), max(scores{{ r }}.z, scores{{ r }}.w));
# endfor
        workgroupBarrier();
# for r in range(tile.rows)
        var higher{{ r }} = peak{{ r }};
        {% for i in range(tile.lanes) %}higher{{ r }} = max(higher{{ r }}, mail[row{{ r }}][{{ i }}].x); {% endfor +%}
        let fade{{ r }} = exp(peak{{ r }} - higher{{ r }});
        let weights{{ r }} = vec4f({% for i in range(4) %}weight_of(scores{{ r }}[{{ i }}], higher{{ r }}), {% endfor %});
        peak{{ r }} = higher{{ r }};
        total{{ r }} = total{{ r }} * fade{{ r }} + dot(weights{{ r }}, vec4f(1.0));
        {% for stage in range(value_stages) %}sum{{ r }}_{{ stage }} *= fade{{ r }}; {% endfor +%}
# endfor
# for stage in range(value_stages)
        workgroupBarrier();
{{ commit(false) }}
  # if loop.first
        {% for r in range(tile.rows) %}mail[row{{ r }}][lane] = weights{{ r }}; {% endfor +%}
  # endif
        workgroupBarrier();
{{ fetch("k", 0, "start + %du" % keys_a_round, key_vectors) if loop.last else fetch("v", stage + 1, "start", value_vectors) }}
        // A round is summed apart. In one long sum, the roundings of equal terms add up.
        {% for r in range(tile.rows) %}var part{{ r }}_{{ stage }} = vec4f(); {% endfor +%}
        for (var step = 0u; step < {{ chunk }}u; step++) {
            let i = step * {{ shares }}u + lane / {{ chunk }}u;
            let v = mat4x4f({% for j in range(4) %}staged[i + {{ j * tile.lanes }}u][own_column], {% endfor %});
  # for r in range(tile.rows)
            part{{ r }}_{{ stage }} = accumulate(part{{ r }}_{{ stage }}, mail[row{{ r }}][i], v);
  # endfor
        }
        {% for r in range(tile.rows) %}sum{{ r }}_{{ stage }} += part{{ r }}_{{ stage }}; {% endfor +%}
# endfor
    }
    workgroupBarrier();
    {% for r in range(tile.rows) %}mail[row{{ r }}][lane].x = total{{ r }}; {% endfor +%}
    workgroupBarrier();
# for r in range(tile.rows)
    let whole{{ r }} = 0.0{% for i in range(tile.lanes) %} + mail[row{{ r }}][{{ i }}].x{% endfor %};
# endfor
# for stage in range(value_stages)
    workgroupBarrier();
    {% for r in range(tile.rows) %}mail[row{{ r }}][lane] = sum{{ r }}_{{ stage }}; {% endfor +%}
    workgroupBarrier();
  # for r in range(tile.rows)
    if first + row{{ r }} < p.queries && lane < {{ [chunk, value_vectors - stage * chunk] | min }}u {
        let sum = vec4f(){% for share in range(shares) %} + mail[row{{ r }}][lane + {{ share * chunk }}u]{% endfor %};
        store_y(y_base + query{{ r }} * p.y_row + lane + {{ stage * chunk }}u, normalized(sum, whole{{ r }}));
    }
  # endfor
# endfor
}
