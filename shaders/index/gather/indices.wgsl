{# A negative index counts from the end, unless the constant `from_start_only` is given. #}
// The position that element `i` of `indices` names on an axis of length `dim`.
// One that is out of range reports a fault and comes back as `dim` or more.
fn position_at(i: u32, dim: u32) -> u32 {
    let index = load_indices(i);
    let wrap = {{ "0u" if from_start_only is defined else "dim" }};
# if operands.indices.type == "vec2u"
    let is_negative = index.y == 0xffffffffu && index.x >= 0x80000000u;
    let position = select(select(dim, index.x, index.y == 0u), index.x + wrap, is_negative);
# else
    let position = bitcast<u32>(index) + select(0u, wrap, index < 0);
# endif
    if position >= dim { report_fault(); }
    return position;
}
