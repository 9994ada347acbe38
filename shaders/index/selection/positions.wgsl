{# Lists where `mask` is true. `remaining[i]` counts the true ones from i on. #}
# from "common/macros.wgsl" import for_each_item with context

# call for_each_item()
    if load_mask(i * p.mask_stride) {
        store_y(p.total - u32(load_remaining(i)), i32(i));
    }
# endcall
