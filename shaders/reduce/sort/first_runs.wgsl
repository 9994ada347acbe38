{# A thread sorts `run` neighbours of a row in its registers, and stores the first `p.kept`. #}
# from "common/macros.wgsl" import for_each_item, unravel with context
# include "reduce/sort/entries.wgsl"
# set is_wide = operands.entries.lanes == 4

// The key is an unsigned number in the order of the elements. NaNs are the largest, and -0 is 0.
fn entry_at(base: u32, at: u32) -> Entry {
    let x = load_x(base + min(at, p.length - 1u) * p.x_strides_2);
    let bits = {{ "x" if is_wide else "vec2u(0u, x << %du)" % (32 - 8 * operands.x.dtype.itemsize) }};
    var key = bits ^ vec2u(0u, p.sign);
    if p.infinity != 0u {
        let size = (bits.y & 0x7fffffffu) | u32(bits.x != 0u);
        key = select(key, ~bits, (bits.y >= 0x80000000u) & (size != 0u));
        key = select(key, vec2u(0u, 0x80000000u), size == 0u);
        key = select(key, vec2u(0xffffffffu), size > p.infinity);
    }
    key ^= vec2u(p.flip);
    return select(LAST, Entry(at, {{ "key, 0u" if is_wide else "key.y" }}), at < p.length);
}

# call for_each_item()
{{ unravel("i", "shape") }}
    let base = shape_at0 * p.x_strides_0 + shape_at1 * p.x_strides_1;
    let first = shape_at2 * {{ run }}u;
  # for a in range(run)
    let entry{{ a }} = entry_at(base, first + {{ a }}u);
    var rank{{ a }} = 0u;
    # for b in range(a)
    let overtakes{{ a }}_{{ b }} = u32(precedes(entry{{ a }}, entry{{ b }}));
    rank{{ b }} += overtakes{{ a }}_{{ b }};
    rank{{ a }} += 1u - overtakes{{ a }}_{{ b }};
    # endfor
  # endfor
    let start = i / p.shape_2 * p.row + shape_at2 * p.kept;
    let kept = min(p.kept, p.length - first);
  # for a in range(run)
    if rank{{ a }} < kept { store_entries(start + rank{{ a }}, entry{{ a }}); }
  # endfor
# endcall
