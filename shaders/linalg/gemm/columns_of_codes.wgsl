{# The right operand as a quantised weight in panels. See columns.wgsl for what this defines. #}
# include "quantization/codes.wgsl"

struct Column {
    at: u32,
# if not encoding.block
    whole: Block,
# endif
}

fn column_at(base: u32, vector: u32) -> Column {
    let kept = min(vector, (p.n - 1u) / 4u);
    let at = (base + kept / p.b_width * p.b_steps_0) / 4u + kept % p.b_width;
    return Column(at{{ ", block_at(at, 0u)" if not encoding.block }});
}

# if tile is not defined or tile.arithmetic != "int8"
fn right(column: Column, quad: u32) -> mat4x4f {
# if encoding.block
    return decode(column.at, quad, block_at(column.at, quad / {{ encoding.block // 4 }}u));
# else
    return decode(column.at, quad, column.whole);
# endif
}
# endif
