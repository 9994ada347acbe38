{# Both operands for int8 arithmetic, in which a quad is four words of four codes. A comes from
   quantization/runs.wgsl. See gemm.wgsl and columns.wgsl for what this defines. #}
# include "linalg/gemm/columns_of_codes.wgsl"

// Of B, the k-th has word k of four columns, and the scale of column k.
struct Codes { words: vec4u, scale: f32 }
const SIGN_BITS = vec4u(0x80808080u);

fn row_at(base: u32, m: u32) -> u32 { return m * (p.k / 16u); }
fn depth_at(quad: u32) -> u32 { return quad; }

fn left(row: u32, quad: u32) -> Codes {
    return Codes(bitcast<vec4u>(load_a(row + quad)), load_a_scales(row + quad));
}

fn right(column: Column, quad: u32) -> array<Codes, 4> {
    let block = {{ "block_at(column.at, quad / %du)" % (encoding.block // 16) if encoding.block else "column.whole" }};
# set count = encoding.bits // 2
# for k in range(count)
    let word{{ k }} = load_b(column.at + ({{ count }}u * quad + {{ k }}u) * p.b_width);
# endfor
    return array(
# for k in range(4)
  # if encoding.bits == 4
    {# With its top bit set, no byte borrows from the next. #}
        Codes(((((word{{ k // 2 }} >> vec4u({{ k % 2 * 4 }}u)) & vec4u(0x0f0f0f0fu)) | SIGN_BITS) - vec4u(block.zero) * 0x01010101u) ^ SIGN_BITS, block.scale[{{ k }}]),
  # else
        Codes(word{{ k }} ^ SIGN_BITS, block.scale[{{ k }}]),
  # endif
# endfor
    );
}

fn accumulate(sum: vec4f, a: Codes, b: array<Codes, 4>) -> vec4f {
    let dots = vec4i()
# for k in range(4)
        + vec4i({% for n in range(4) %}dot4I8Packed(a.words[{{ k }}], b[{{ k }}].words[{{ n }}]), {% endfor %})
# endfor
    ;
    return sum + vec4f(dots) * (a.scale * vec4f(b[0].scale, b[1].scale, b[2].scale, b[3].scale));
}
