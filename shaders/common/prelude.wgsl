{# Comes before every kernel: its uniforms `p`, its bindings, and typed access to them. #}
# if tile is defined and "float16" in tile
enable f16;
# endif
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
{{ "var<immediate>" if immediates else "@group(0) @binding(0) var<uniform>" }} p: Params;

// Workgroups are numbered along two axes, since one holds only 65,535. The last few can be
// surplus: a kernel must do nothing from `p.groups` on. Long work comes in several dispatches.
fn group_index(group: vec3u) -> u32 { return p.first_group + group.x + group.y * p.groups_x; }

// Metal's compiler and FXC assume that no float is NaN or infinite, and drop the code that makes or
// finds one. So those bits pass through a zero that only the host knows: `groups_x` is below 2^16.
fn opaque(bits: u32) -> u32 { return bits{{ " ^ (0u - (p.groups_x >> 16u))" if fast_math }}; }
fn bits_of(x: f32) -> u32 { return opaque(bitcast<u32>(x)); }
// WGSL has no literal for these, and refuses a constant expression that gives one.
fn from_bits(bits: u32) -> f32 { return bitcast<f32>(opaque(bits)); }
fn infinity() -> f32 { return from_bits(0x7f800000u); }
fn not_a_number() -> f32 { return from_bits(0x7fc00000u); }
// Compilers fold `x != x` away.
fn is_nan(x: f32) -> bool { return (bits_of(x) & 0x7fffffffu) > 0x7f800000u; }
// Fast math may turn `a < b` into `!(a >= b)`, which is true of NaN. A comparison adds this test.
fn are_ordered(a: f32, b: f32) -> bool { return {{ "!(is_nan(a) | is_nan(b))" if fast_math else "true" }}; }
const LOWEST = -0x1.fffffep+127f;

# include "common/narrow_floats.wgsl"
# from "common/access.wgsl" import declare
# set bindings = operands.values() | groupby("binding")
# for binding, members in bindings
{{ declare(binding + 1, members, wide_words, native_halves, on_store is defined) }}
# endfor

{# What `store_y` makes of each result, which it may get as bits. See ops/epilogues.py. #}
# if on_store is defined
  # import "elementwise/formula.wgsl" as formulas with context
{{ formulas.library() }}
{{ formulas.define("on_store", on_store) }}
fn finished(y: {{ operands.y.type }}) -> {{ operands.y.type }} {
    return bitcast<{{ operands.y.type }}>(on_store(bitcast<{{ on_store.type }}>(y), {% for _ in on_store.input_types[1:] %}load_scalar{{ loop.index0 }}(0u), {% endfor %}));
}
# endif

# if reports_faults
@group(0) @binding({{ bindings | length + 1 }}) var<storage, read_write> fault_word: atomic<u32>;
// Makes the readback of this run's results raise an error that names this layer.
fn report_fault() { atomicMax(&fault_word, p.fault_code); }
# endif
