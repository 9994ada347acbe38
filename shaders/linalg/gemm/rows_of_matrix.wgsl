{# The left operand as a strided matrix. See gemm.wgsl for what this must define. #}
alias Row = u32;
alias Depth = u32;

fn row_at(base: u32, m: u32) -> Row {
    return bitcast<u32>(bitcast<i32>(base + m * p.a_row) >> {{ operands.a.lanes // 2 }}u);
}

fn depth_at(quad: u32) -> Depth { return quad; }

fn left(row: Row, quad: Depth) -> {{ vec }} {
# if operands.a.lanes == 4
    return as_left(load_a(row + quad));
# else
    let k = 4u * quad + vec4u(0u, 1u, 2u, 3u);
    let at = row + min(k, vec4u(p.k - 1u)) * p.a_step;
    return as_left(select(vec4f(), vec4f(load_a(at.x), load_a(at.y), load_a(at.z), load_a(at.w)), k < vec4u(p.k)));
# endif
}
