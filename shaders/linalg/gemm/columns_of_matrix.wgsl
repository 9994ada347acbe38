{# The right operand as floats: see columns.wgsl. `p.b_steps` are the strides of its last axes. #}
alias Column = {{ "u32" if right in ("panels", "rows") else "vec4u" }};

fn in_vectors(offset: u32) -> u32 { return bitcast<u32>(bitcast<i32>(offset) >> 2u); }

fn column_at(base: u32, vector: u32) -> Column {
    let kept = min(vector, (p.n - 1u) / 4u);
# if right == "panels"
    return in_vectors(base + kept / p.b_width * p.b_steps_0) + kept % p.b_width;
# elif right == "rows"
    return in_vectors(base) + kept;
# else
    let at = base + min(4u * kept + vec4u(0u, 1u, 2u, 3u), vec4u(p.n - 1u)) * p.b_steps_1;
    return bitcast<vec4u>(bitcast<vec4i>(at) >> vec4u({{ operands.b.lanes // 2 }}u));
# endif
}

fn right(column: Column, quad: u32) -> mat4x4f {
# if right == "panels"
    let at = column + 4u * quad * p.b_width;
    return mat4x4f({% for k in range(4) %}load_b(at + {{ k }}u * p.b_width), {% endfor %});
# elif right == "columns"
    return transpose(mat4x4f({% for n in range(4) %}load_b(column[{{ n }}] + quad), {% endfor %}));
# else
  # for k in range(4)
    let step{{ k }} = min(4u * quad + {{ k }}u, p.k - 1u) * p.b_steps_0;
    # if right == "rows"
    let row{{ k }} = load_b(column + in_vectors(step{{ k }}));
    # else
    let row{{ k }} = vec4f({% for n in range(4) %}load_b(column[{{ n }}] + step{{ k }}), {% endfor %});
    # endif
  # endfor
    return mat4x4f({% for k in range(4) %}select(vec4f(), row{{ k }}, 4u * quad + {{ k }}u < p.k), {% endfor %});
# endif
}
