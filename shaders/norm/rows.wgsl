{# What the kernels over dense rows of `p.items` loads share. #}
# from "common/team.wgsl" import define_total with context
# if operands.x.lanes == 4
alias Item = vec4f;
fn sum_of(v: Item) -> f32 { return (v.x + v.y) + (v.z + v.w); }
fn max_of(v: Item) -> f32 { return max(max(v.x, v.y), max(v.z, v.w)); }
fn first_of(v: Item) -> f32 { return v.x; }
fn has_nan(v: Item) -> bool { return is_nan(v.x) | is_nan(v.y) | is_nan(v.z) | is_nan(v.w); }
# else
alias Item = f32;
fn sum_of(v: Item) -> f32 { return v; }
fn max_of(v: Item) -> f32 { return v; }
fn first_of(v: Item) -> f32 { return v; }
fn has_nan(v: Item) -> bool { return is_nan(v); }
# endif
fn add(a: f32, b: f32) -> f32 { return a + b; }
{{ define_total("team_sum", "f32", "add", "subgroupAdd") }}
