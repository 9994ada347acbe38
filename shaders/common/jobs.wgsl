{# The entry point of several jobs in one dispatch. Each has the workgroups from its `p.starts` on. #}
@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_id) local_id: vec3u) {
    let thread = local_id.x;
    let index = group_index(group);
# for job in range(jobs) | reverse
    if index >= p.starts_{{ job }} {
        job{{ job }}_main((index - p.starts_{{ job }}) * 64u + thread);
        return;
    }
# endfor
}
