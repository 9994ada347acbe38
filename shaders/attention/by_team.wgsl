{# Attention with an online softmax, in which a team of threads shares a few queries. In a round,
   each member scores four keys; then each adds all the round's values to its part of the result. #}
# from "common/macros.wgsl" import unravel, offset with context
# include "attention/common.wgsl"
# set parts = (value_vectors + tile.lanes - 1) // tile.lanes

var<workgroup> peaks: array<array<f32, {{ tile.lanes }}>, {{ tile.height }}>;
var<workgroup> weights: array<array<vec4f, {{ tile.lanes + 1 }}>, {{ tile.height }}>;

@compute @workgroup_size({{ tile.lanes * tile.teams }})
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    if group_index(group) >= p.groups { return; }
{{ unravel("group_index(group)", "batch") }}
    let first = batch_at{{ params.batch - 1 }} * {{ tile.height }}u;
    let lane = thread % {{ tile.lanes }}u;
    let team = thread / {{ tile.lanes }}u;
    let mask_base = {{ offset("batch", "mask_batch") if "mask" in operands else "0u" }};
    let k_base = {{ offset("batch", "k_batch") }};
    let v_base = {{ offset("batch", "v_batch") }};
# for r in range(tile.rows)
    let row{{ r }} = team + {{ r * tile.teams }}u;
    let query{{ r }} = min(first + row{{ r }}, p.queries - 1u);
    let q_at{{ r }} = {{ offset("batch", "q_batch") }} + query{{ r }} * p.q_row;
    {% for j in range(parts) %}var sum{{ r }}_{{ j }} = vec4f(); {% endfor +%}
    var peak{{ r }} = LOWEST;
    var total{{ r }} = 0.0;
# endfor
    let keys = visible_keys(first + {{ tile.height - 1 }}u);
    for (var start = 0u; start < keys; start += {{ 4 * tile.lanes }}u) {
        let own = start + lane + vec4u(0u, 1u, 2u, 3u) * {{ tile.lanes }}u;
        let key = min(own, vec4u(keys - 1u));
        let k_at = k_base + key * p.k_row;
        {% for r in range(tile.rows) %}var dots{{ r }} = vec4f(); {% endfor +%}
        for (var d = 0u; d < {{ key_vectors }}u; d++) {
            let k = mat4x4f({% for i in range(4) %}load_k(k_at[{{ i }}] + d), {% endfor %});
# for r in range(tile.rows)
            dots{{ r }} += load_q(q_at{{ r }} + d) * k;
# endfor
        }
# for r in range(tile.rows)
        let scores{{ r }} = select(
            vec4f(-infinity()),
            vec4f({% for i in range(4) %}score(dots{{ r }}[{{ i }}], mask_base, query{{ r }}, key[{{ i }}]), {% endfor %}),
            own < vec4u(keys));
        peaks[row{{ r }}][lane] = max(max(scores{{ r }}.x, scores{{ r }}.y), max(scores{{ r }}.z, scores{{ r }}.w));
# endfor
        workgroupBarrier();
# for r in range(tile.rows)
        var higher{{ r }} = peak{{ r }};
        {% for i in range(tile.lanes) %}higher{{ r }} = max(higher{{ r }}, peaks[row{{ r }}][{{ i }}]); {% endfor +%}
        let fade{{ r }} = exp(peak{{ r }} - higher{{ r }});
        let mine{{ r }} = vec4f({% for i in range(4) %}weight_of(scores{{ r }}[{{ i }}], higher{{ r }}), {% endfor %});
        weights[row{{ r }}][lane] = mine{{ r }};
        peak{{ r }} = higher{{ r }};
        total{{ r }} = total{{ r }} * fade{{ r }} + dot(mine{{ r }}, vec4f(1.0));
        {% for j in range(parts) %}sum{{ r }}_{{ j }} *= fade{{ r }}; {% endfor +%}
# endfor
        workgroupBarrier();
        for (var i = 0u; i < {{ tile.lanes }}u; i++) {
            // Past the last key the weight is zero, so any real value will do.
            let v_at = v_base + min(start + i + vec4u(0u, 1u, 2u, 3u) * {{ tile.lanes }}u, vec4u(keys - 1u)) * p.v_row;
# for j in range(parts)
            let part{{ j }} = min(lane + {{ j * tile.lanes }}u, {{ value_vectors - 1 }}u);
            let v{{ j }} = mat4x4f({% for i in range(4) %}load_v(v_at[{{ i }}] + part{{ j }}), {% endfor %});
  # for r in range(tile.rows)
            sum{{ r }}_{{ j }} += v{{ j }} * weights[row{{ r }}][i];
  # endfor
# endfor
        }
    }
    {% for r in range(tile.rows) %}peaks[row{{ r }}][lane] = total{{ r }}; {% endfor +%}
    workgroupBarrier();
# for r in range(tile.rows)
    let whole{{ r }} = 0.0{% for i in range(tile.lanes) %} + peaks[row{{ r }}][{{ i }}]{% endfor %};
  # for j in range(parts)
    if first + row{{ r }} < p.queries && lane + {{ j * tile.lanes }}u < {{ value_vectors }}u {
        store_y({{ offset("batch", "y_batch") }} + query{{ r }} * p.y_row + lane + {{ j * tile.lanes }}u, normalized(sum{{ r }}_{{ j }}, whole{{ r }}));
    }
  # endfor
# endfor
}
