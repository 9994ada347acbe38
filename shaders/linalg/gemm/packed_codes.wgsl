{# Integer products, in which each element along K is a word of four 8-bit codes. Codes are made
   signed as they are loaded, and B has no zero point then. That of A comes off at the end:
   sum((a - zero) b) = sum(a b) - zero sum(b). See columns.wgsl for what this defines.

   llvmpipe has no packed dot product, and takes a broadcast word apart again for each row. So a
   thread that `unpacks` does it once, before the broadcast. Its codes of A are unsigned, since LLVM
   then multiplies and adds in one 16-bit instruction. #}
# set flip = {"uint8": 0, "int8": 128}[left_codes] - (0 if unpacks else 128)
alias Column = u32;
const SIGN_BITS = vec4i(-0x7f7f7f80);

fn column_at(base: u32, vector: u32) -> Column {
    let kept = min(vector, (p.n - 1u) / 4u);
    return (base + kept / p.b_width * p.b_steps_0) / 4u + kept % p.b_width;
}

fn word_of(column: Column, word: u32) -> vec4i { return bitcast<vec4i>(load_b(column + word * p.b_width)); }

fn right(column: Column, quad: u32) -> array<vec4i, 4> {
    return array({% for k in range(4) %}word_of(column, 4u * quad + {{ k }}u) ^ SIGN_BITS, {% endfor %});
}

fn zero_point() -> i32 { return {{ "i32(load_zero(0u))" if "zero" in operands else "0" }}; }
fn padding() -> vec4i { return vec4i((zero_point() & 255) * 0x01010101); }
fn as_left(words: vec4i) -> vec4i { return words{{ " ^ SIGN_BITS" if flip }}; }

fn zero_point_term(column: Column) -> vec4i {
    return (zero_point() + {{ flip }}) * word_of(column, p.k + 1u);
}

# if tile.loop == "pairs"
fn sum_of_bytes(words: vec4u) -> u32 {
    let mask = vec4u(0x00ff00ffu);
    let halves = dot((words & mask) + ((words >> vec4u(8u)) & mask), vec4u(1u));
    return (halves & 0xffffu) + (halves >> 16u);
}
# elif unpacks
fn unpacked(words: vec4i) -> array<vec4i, 4> {
    return array({% for byte in range(4) %}(words >> vec4u({{ 8 * byte }}u)) & vec4i(255), {% endfor %});
}

fn accumulate(sum: vec4i, a: array<vec4i, 4>, b: array<vec4i, 4>) -> vec4i {
    return sum
  # for k in range(4)
        {% for byte in range(4) %}+ a[{{ byte }}][{{ k }}] * ((b[{{ k }}] << vec4u({{ 24 - 8 * byte }}u)) >> vec4u(24u)) {% endfor +%}
  # endfor
    ;
}
# else
fn accumulate(sum: vec4i, a: vec4i, b: array<vec4i, 4>) -> vec4i {
    return sum
# for k in range(4)
        + vec4i({% for n in range(4) %}dot4I8Packed(bitcast<u32>(a[{{ k }}]), bitcast<u32>(b[{{ k }}][{{ n }}])), {% endfor %})
# endfor
    ;
}
# endif
