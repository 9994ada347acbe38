{# Runs the epilogue on `sum`, the columns from `n` on, and stores the results in the row that starts
   at `row`. Import it `with context`. #}
# import "elementwise/formula.wgsl" as formulas with context

{# Loads an operand of the epilogue for those results, from its row that starts at `row`. #}
# macro load_operand(name, mode, row, n="n")
  # set at = "%s + %s / %du * p.%s_step" % (row, n, columns_per_result, name)
{{ formulas.load_lanes(name, mode, at, 4 // columns_per_result) }}
# endmacro

{% macro operands_of(lane) %}{% for name, mode in modes %}, {{ formulas.lane_of(name, mode, lane) }}{% endfor %}{% endmacro %}

# macro store(row)
  # if columns_per_result == 2
        let at = {{ row }} + n / 2u * p.y_step;
        store_y(at, formula(sum.x, sum.y{{ operands_of(0) }}));
        if n + 2u < p.n { store_y(at + p.y_step, formula(sum.z, sum.w{{ operands_of(1) }})); }
  # else
        let at = {{ row }} + n * p.y_step;
        let result = {{ formulas.apply(modes, 4, "sum") }};
    # if operands.y.lanes == 4
        store_y(at / 4u, result);
    # else
      # for lane in range(4)
        if n + {{ lane }}u < p.n { store_y(at + {{ lane }}u * p.y_step, result[{{ lane }}]); }
      # endfor
    # endif
  # endif
# endmacro
