{# y[n, point..., row] = theta[n, row] times the point's coordinates, the last axis first, and 1. #}
# from "common/macros.wgsl" import for_each_item, unravel, offset with context
# from "common/real.wgsl" import define_real, w with context
# set rank = params.size
{{ define_real() }}

# call for_each_item()
{{ unravel("i", "shape") }}
    let row = shape_at0 * p.theta_strides_0 + shape_at{{ rank + 1 }} * p.theta_strides_1;
    var sum = Real(0.0);
  # for column in range(rank)
    # set axis = rank - 1 - column
    let twice{{ axis }} = Real(2u * (shape_at{{ axis + 1 }} + p.first_{{ axis }}) + p.margin);
    let range{{ axis }} = Real(max(p.size_{{ axis }} - 1u + p.margin, 1u));
    sum += load_theta{{ w }}(row + {{ column }}u * p.theta_strides_2) * ((twice{{ axis }} - range{{ axis }}) / range{{ axis }});
  # endfor
    store_y{{ w }}({{ offset("shape", "y_strides") }}, sum + load_theta{{ w }}(row + {{ rank }}u * p.theta_strides_2));
# endcall
