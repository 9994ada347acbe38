# from "common/macros.wgsl" import for_each_item with context

# call for_each_item()
    store_y(i, (load_y(i) & ~p.mask) | (p.word & p.mask));
# endcall
