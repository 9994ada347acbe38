{# Comes before every kernel: its uniforms `p`, its bindings, and typed access to them. #}
struct Params {
# if reports_faults
    fault_code: u32,
# endif
    groups: u32,
    groups_x: u32,
    first_group: u32,
# for name in operands
    {{ name }}_base: u32,
# endfor
# for name, kind in params.items()
  # if kind is string
    {{ name }}: {{ kind }},
  # else
    # for axis in range(kind)
    {{ name }}_{{ axis }}: u32,
    # endfor
  # endif
# endfor
}
@group(0) @binding(0) var<uniform> p: Params;

// Workgroups are numbered along two axes, since one holds only 65,535. The last few can be
// surplus: a kernel must do nothing from `p.groups` on. Long work comes in several dispatches.
fn group_index(group: vec3u) -> u32 { return p.first_group + group.x + group.y * p.groups_x; }

// WGSL has no literal for these, and refuses a constant expression that gives one.
fn from_bits(bits: u32) -> f32 { return bitcast<f32>(bits); }
fn infinity() -> f32 { return from_bits(0x7f800000u); }
fn not_a_number() -> f32 { return from_bits(0x7fc00000u); }
// Compilers fold `x != x` away.
fn is_nan(x: f32) -> bool { return (bitcast<u32>(x) & 0x7fffffffu) > 0x7f800000u; }
const LOWEST = -0x1.fffffep+127f;

# include "common/narrow_floats.wgsl"
# from "common/access.wgsl" import declare
# set bindings = operands.values() | groupby("binding")
# for binding, members in bindings
{{ declare(binding + 1, members, wide_words) }}
# endfor

# if reports_faults
@group(0) @binding({{ bindings | length + 1 }}) var<storage, read_write> fault_word: atomic<u32>;
// Makes the readback of this run's results raise an error that names this layer.
fn report_fault() { atomicMax(&fault_word, p.fault_code); }
# endif
