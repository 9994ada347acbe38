{# For kernels that compute in f64 if an operand is float64, else in f32. Import `with context`.
   `w` ends the name of a function that has a float64 twin, as in `load_x{{ w }}(i)`. #}
# from "elementwise/formula.wgsl" import require with context
# set wide = operands.values() | selectattr("dtype.name", "eq", "float64") | list
# set w = "_f64" if wide else ""

{# Defines `Real` and the twins of loads and stores. #}
# macro define_real()
alias Real = {{ "f64" if wide else "f32" }};
  # if wide
{{ require(["float64"]) }}
    # for x in operands.values() if x in wide or (x.type == "f32" and x.lanes == 1)
fn load_{{ x.name }}_f64(i: u32) -> f64 { return {{ "as_f64" if x in wide else "f64" }}(load_{{ x.name }}(i)); }
      # if x.written
fn store_{{ x.name }}_f64(i: u32, v: f64) { store_{{ x.name }}(i, {{ "as_words" if x in wide else "f32" }}(v)); }
      # endif
    # endfor
  # endif
# endmacro
