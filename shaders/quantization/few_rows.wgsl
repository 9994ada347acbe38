{# gemm.wgsl for a few rows and a quantised weight, as in token decoding. The weight is read once, so
   a thread takes `run` codes at a time, uses all of each word, and scales only their sum. #}
# import "elementwise/formula.wgsl" as formulas with context
# from "linalg/gemm/store.wgsl" import load_operand, store with context
# set threads = tile.across * tile.slices
# if formula.lines
{{ formulas.library() }}
# endif
{{ formulas.define("formula", formula) }}
# include "linalg/gemm/columns_of_codes.wgsl"
# include "common/accumulate.wgsl"
# set prefetches = wide_words and tile.slices == 1
# if prefetches
  # include "linalg/gemm/prefetch.wgsl"
# endif
# set words = run * encoding.bits // 32
# if tile.slices > 1
var<workgroup> partial: array<array<vec4f, {{ threads }}>, {{ tile.rows }}>;
# endif

@compute @workgroup_size({{ threads }})
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_id) local_id: vec3u) {
    let thread = local_id.x;
    let index = group_index(group);
    if index >= p.groups { return; }
    let vector = index * {{ tile.across }}u + thread % {{ tile.across }}u;
    let slice = {{ "thread / %du" % tile.across if tile.slices > 1 else "0u" }};
    let column = column_at(0u, vector);
# if prefetches
    let panel = column_at(0u, index * {{ tile.across }}u).at;
    for (var at = 0u; at < p.b_steps_0 / 4u; at += 4u * p.b_width) { prefetch(panel + at); }
# endif
    var sums: array<vec4f, {{ tile.rows }}>;
    for (var run = slice; run < p.k / {{ run }}u; run += {{ tile.slices }}u) {
        let block = {{ "block_at(column.at, run / %du)" % (encoding.block // run) if encoding.block else "column.whole" }};
# for word in range(words)
        let words{{ word }} = load_b(column.at + (run * {{ words }}u + {{ word }}u) * p.b_width);
# endfor
# for m in range(tile.rows)
        let at{{ m }} = bitcast<u32>(bitcast<i32>(min({{ m }}u, p.m - 1u) * p.a_row) >> 2u) + run * {{ run // 4 }}u;
        {% for quad in range(run // 4) %}let a{{ m }}_{{ quad }} = load_a(at{{ m }} + {{ quad }}u); {% endfor +%}
# endfor
# for quad in range(run // 4)
  # set bit = 4 * quad * encoding.bits
        let b{{ quad }} = centered(words{{ bit // 32 }} >> vec4u({{ bit % 32 }}u), block.zero);
# endfor
# for m in range(tile.rows)
        var part{{ m }} = vec4f();
  # for quad in range(run // 4)
        part{{ m }} = accumulate(part{{ m }}, a{{ m }}_{{ quad }}, b{{ quad }});
  # endfor
        sums[{{ m }}] += block.scale * part{{ m }};
# endfor
    }
# if tile.slices > 1
  # for m in range(tile.rows)
    partial[{{ m }}][thread] = sums[{{ m }}];
  # endfor
    workgroupBarrier();
# endif

    let n = 4u * vector{{ " + after_prefetches()" if prefetches }};
    for (var m = slice; m < p.m && n < p.n; m += {{ tile.slices }}u) {
# if tile.slices > 1
        var sum = vec4f();
        for (var other = thread % {{ tile.across }}u; other < {{ threads }}u; other += {{ tile.across }}u) {
            sum += partial[m][other];
        }
# else
        let sum = sums[m];
# endif
# for name, mode in modes
{{ load_operand(name, mode, "m * p.%s_row" % name) }}
# endfor
{{ store("m * p.y_row") }}
    }
}
