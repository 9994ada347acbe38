{# A team of `team.size` threads works through each of `p.rows` rows. Import `with context`. #}

{# Defines NAME(value, thread): `combine` over the team's values, given to every member. #}
# macro define_total(name, type, combine)
  # if team.size > 1
var<workgroup> {{ name }}_values: array<{{ type }}, {{ team.threads }}>;
  # endif
fn {{ name }}(value: {{ type }}, thread: u32) -> {{ type }} {
  # if team.size > 1
    # set fan = 16 if team.size > 64 else 8
    // Two rounds, each folding a run of values, need fewer barriers than a binary tree.
    let first = thread - thread % {{ team.size }}u;
    workgroupBarrier();
    {{ name }}_values[thread] = value;
    workgroupBarrier();
    if thread - first < {{ fan }}u {
        var part = value;
    # for step in range(fan, team.size, fan)
        part = {{ combine }}(part, {{ name }}_values[thread + {{ step }}u]);
    # endfor
        {{ name }}_values[thread] = part;
    }
    workgroupBarrier();
    var total = {{ name }}_values[first];
    # for step in range(1, fan)
    total = {{ combine }}(total, {{ name }}_values[first + {{ step }}u]);
    # endfor
    return total;
  # else
    return value;
  # endif
}
# endmacro

{# The caller's body gets `row`, `member` and `thread`. Surplus teams must reach the barriers too:
   they get a valid row, with `is_real` false. #}
# macro for_each_row()
@compute @workgroup_size({{ team.threads }})
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let wanted = group_index(group) * {{ team.threads // team.size }}u + thread / {{ team.size }}u;
    let is_real = wanted < p.rows;
    let row = min(wanted, p.rows - 1u);
    let member = thread % {{ team.size }}u;
{{ caller() }}
}
# endmacro
