{# What both attention kernels share. The last axis of `batch` counts blocks of queries. #}

// The score of one query and key, from their dot product. `base` is that of the mask.
fn score(product: f32, base: u32, query: u32, key: u32) -> f32 {
    var result = product * p.scale;
# if "mask" in operands
    let mask = load_mask(base + query * p.mask_row + key * p.mask_step);
  # if operands.mask.type == "bool"
    result = select({{ "result " if adds_mask }}-infinity(), result, mask);
  # elif operands.mask.type == "i32"
    result = select(-infinity(), result, i32(key) <= mask);
  # else
    result += mask;
  # endif
# endif
# if causal
    result = select(-infinity(), result, i32(key) <= i32(query) + bitcast<i32>(p.causal_offset));
# endif
    return result;
}

// How many keys the queries up to `last_query` can see.
fn visible_keys(last_query: u32) -> u32 {
# if causal
    return u32(clamp(i32(last_query) + 1 + bitcast<i32>(p.causal_offset), 0, i32(p.keys)));
# else
    return p.keys;
# endif
}

// Some drivers' exp(NaN) is not NaN. `peak` starts finite, so this is never ∞ − ∞.
fn weight_of(score: f32, peak: f32) -> f32 { return select(exp(score - peak), score, is_nan(score)); }

fn normalized(sum: vec4f, total: f32) -> vec4f {
    let is_void = (total == 0.0){{ " | is_nan(total)" if zero_if_nan }};
    return select(sum * (1.0 / total), vec4f({{ "" if zero_if_masked else "not_a_number()" }}), is_void);
}
