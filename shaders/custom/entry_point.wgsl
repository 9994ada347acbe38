{# Follows a user's shader, and makes the `call` of its entry point. Its own names start with `own`. #}
# if folded
@group(0) @binding({{ grid_binding }}) var<uniform> {{ own }}grid: vec3<u32>;
# endif
@compute @workgroup_size({{ size }})
fn {{ own }}main({% for name, type in builtins.items() %}@builtin({{ name }}) {{ own }}{{ name }}: {{ type }}, {% endfor %}) {
# if folded
    // The true grid is too long along an axis, so its workgroups are numbered along two.
    let {{ own }}true_num_workgroups = {{ own }}grid;
    let {{ own }}n = {{ own }}workgroup_id.x + {{ own }}workgroup_id.y * {{ own }}num_workgroups.x;
    if {{ own }}n >= {{ own }}grid.x * {{ own }}grid.y * {{ own }}grid.z { return; }
    let {{ own }}row = {{ own }}n / {{ own }}grid.x;
    let {{ own }}true_workgroup_id = vec3({{ own }}n % {{ own }}grid.x, {{ own }}row % {{ own }}grid.y, {{ own }}row / {{ own }}grid.y);
    let {{ own }}true_global_invocation_id = {{ own }}true_workgroup_id * vec3({{ size }}) + {{ own }}local_invocation_id;
# endif
{# wgpu leaves workgroup memory as it finds it. The threads share out each leaf's copies. #}
# for place, type, copies in leaves
    for (var {{ own }}i = {{ own }}local_invocation_index; {{ own }}i < {{ copies }}u; {{ own }}i += {{ threads }}u) {
  # if type.kind == "atomic"
        atomicStore(&{{ place }}, 0);
  # else
        {{ place }} = {{ type.name }}();
  # endif
    }
# endfor
# if leaves
    workgroupBarrier();
# endif
    {{ call }}
}
