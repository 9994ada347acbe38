{# Decodes the format of ops/quantization/encoding.py from `b`, four columns at a time. `at` is the
   columns' first vector, `p.b_width` the stride between their words, and `p.k` their length. #}
# set per_word = 32 // encoding.bits

struct Block { scale: vec4f, zero: vec4i }

fn block_at(at: u32, block: u32) -> Block {
    let scales = (p.k + {{ per_word - 1 }}u) / {{ per_word }}u;
    let scale = bitcast<vec4f>(load_b(at + (scales + block) * p.b_width));
# if encoding.has_zeros
    let zeros = scales + {{ "(p.k + %du) / %du" % (encoding.block - 1, encoding.block) if encoding.block else "1u" }};
    let word = load_b(at + (zeros + block / 4u) * p.b_width);
    return Block(scale, vec4i((word >> vec4u(block % 4u * 8u)) & vec4u(255u)));
# else
    return Block(scale, vec4i({{ 2 ** (encoding.bits - 1) }}));
# endif
}

// The lowest four codes of each word, less the zero point.
fn centered(words: vec4u, zero: vec4i) -> mat4x4f {
    return mat4x4f(
# for k in range(4)
        vec4f(vec4i((words >> vec4u({{ k * encoding.bits }}u)) & vec4u({{ 2 ** encoding.bits - 1 }}u)) - zero),
# endfor
    );
}

fn decode(at: u32, quad: u32, block: Block) -> mat4x4f {
# if encoding.bits == 4
    let words = load_b(at + quad / 2u * p.b_width) >> vec4u(quad % 2u * 16u);
# else
    let words = load_b(at + quad * p.b_width);
# endif
    let rows = centered(words, block.zero);
    return mat4x4f({% for k in range(4) %}rows[{{ k }}] * block.scale, {% endfor %});
}
