{# A team of `team.size` threads works through each of `p.rows` rows. Import `with context`. #}

{# Subgroups need not be runs of threads, so they help only a team that is the whole workgroup. #}
# set by_subgroups = subgroups and team.size == team.threads > 1

{# Defines NAME(value, thread): `combine` over the team's values, given to every member.
   `builtin` is the subgroup function that does the same, if there is one. #}
# macro define_total(name, type, combine, builtin=none)
  # if team.size > 1
var<workgroup> {{ name }}_values: array<{{ type }}, {{ team.threads }}>;
  # endif
fn {{ name }}(value: {{ type }}, thread: u32) -> {{ type }} {
  # if builtin and by_subgroups
    let part = {{ builtin }}(value);
    let is_first = subgroupMin(thread) == thread;
    workgroupBarrier();
    if is_first { {{ name }}_values[own_subgroup] = part; }
    workgroupBarrier();
    var total = {{ name }}_values[0];
    for (var other = 1u; other < subgroup_count; other++) {
        total = {{ combine }}(total, {{ name }}_values[other]);
    }
    return total;
  # elif team.size > 1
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
  # if by_subgroups
var<private> own_subgroup: u32;
var<private> subgroup_count: u32;
  # endif
@compute @workgroup_size({{ team.threads }})
fn main(
    @builtin(workgroup_id) group: vec3u,
    @builtin(local_invocation_id) local_id: vec3u,
  # if by_subgroups
    @builtin(subgroup_id) subgroup: u32,
    @builtin(num_subgroups) count_of_subgroups: u32,
  # endif
) {
    let thread = local_id.x;
  # if by_subgroups
    own_subgroup = subgroup;
    subgroup_count = count_of_subgroups;
  # endif
    let wanted = group_index(group) * {{ team.threads // team.size }}u + thread / {{ team.size }}u;
    let is_real = wanted < p.rows;
    let row = min(wanted, p.rows - 1u);
    let member = thread % {{ team.size }}u;
{{ caller() }}
}
# endmacro
