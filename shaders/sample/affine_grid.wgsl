{# y[n, point..., row] = theta[n, row] times the point's coordinates, the last axis first, and 1. #}
# from "common/macros.wgsl" import for_each_item, unravel, offset with context
# set rank = params.size

# call for_each_item()
{{ unravel("i", "shape") }}
    let row = shape_at0 * p.theta_strides_0 + shape_at{{ rank + 1 }} * p.theta_strides_1;
    var sum = 0.0;
  # for column in range(rank)
    # set axis = rank - 1 - column
    let twice{{ axis }} = f32(2u * (shape_at{{ axis + 1 }} + p.first_{{ axis }}) + p.margin);
    let range{{ axis }} = f32(max(p.size_{{ axis }} - 1u + p.margin, 1u));
    sum += load_theta(row + {{ column }}u * p.theta_strides_2) * ((twice{{ axis }} - range{{ axis }}) / range{{ axis }});
  # endfor
    store_y({{ offset("shape", "y_strides") }}, sum + load_theta(row + {{ rank }}u * p.theta_strides_2));
# endcall
