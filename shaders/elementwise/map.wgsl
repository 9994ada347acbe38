{# y = formula(x0, x1, ...) over strided operands. With no formula, it is the strided copy. #}
# from "common/macros.wgsl" import for_each_item, unravel, offset with context
# import "elementwise/formula.wgsl" as formulas with context
# set lanes = operands.y.lanes
# if formula.lines
{{ formulas.library() }}
# endif
{{ formulas.define("formula", formula) }}

# call for_each_item()
{{ unravel("i", "shape") }}
  # for name, mode in modes
{{ formulas.load_lanes(name, mode, offset("shape", name ~ "_strides"), lanes) }}
  # endfor
    let at = bitcast<u32>(bitcast<i32>({{ offset("shape", "y_strides") }}) >> {{ lanes // 2 }}u);
    store_y(at, {{ formulas.apply(modes, lanes) }});
# endcall
