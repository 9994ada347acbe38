// A position or length from the operand `integers`, as i32. Values beyond 2³⁰ give -2³⁰.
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
