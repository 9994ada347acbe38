// An element of the operand `integers`, a position or a length. One beyond 2³⁰ comes back as -2³⁰.
fn integer_at(i: u32) -> i32 {
    let value = load_integers(i);
# if operands.integers.type == "vec2u"
    let low = bitcast<i32>(value.x);
    let fits = bitcast<i32>(value.y) == low >> 31u;
# else
    let low = value;
    let fits = true;
# endif
    return select(-0x40000000, low, fits && low > -0x40000000 && low < 0x40000000);
}
