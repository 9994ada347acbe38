{# Defines `address` and `is_valid` for item `i`, as `Addresses` in ops/index/addresses.py describes. #}
# from "common/macros.wgsl" import unravel, offset with context
{{ unravel("i", "shape") }}
    var address = p.origin + {{ offset("shape", "own_strides") }};
    var is_valid = true;
# for axis in range(params.dims)
    let position{{ axis }} = position_at({{ offset("shape", "index_strides") }} + {{ axis }}u * p.index_step, p.dims_{{ axis }});
    address += position{{ axis }} * p.picked_strides_{{ axis }};
    is_valid &= position{{ axis }} < p.dims_{{ axis }};
# endfor
