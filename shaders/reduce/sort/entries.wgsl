{# An entry is a position in `.x` and a key above it, so no two are equal and the sort is stable. #}
# set is_wide = operands.entries.lanes == 4
alias Entry = {{ "vec4u" if is_wide else "vec2u" }};
const LAST = Entry(0xffffffffu);

fn precedes(a: Entry, b: Entry) -> bool {
    let low = select(a.y < b.y, a.x < b.x, a.y == b.y);
    return {{ "select(a.z < b.z, low, a.z == b.z)" if is_wide else "low" }};
}
