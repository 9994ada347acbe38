# from "elementwise/any_width.wgsl" import define_functions
{{ define_functions("f32", "") }}
