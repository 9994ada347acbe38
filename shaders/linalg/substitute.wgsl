{# Forward substitution in place in `b`, with the lower triangle of `a`. A thread takes a column. #}
# from "common/macros.wgsl" import for_each_item with context
# from "linalg/numbers.wgsl" import define_numbers with context
{{ define_numbers() }}

# call for_each_item()
    let matrix = i / p.columns;
    let column = i % p.columns;
    for (var r = 0u; r < p.n; r++) {
        var rest = get_b(matrix, r, column);
        for (var c = 0u; c < r; c++) {
            rest -= times(get_a(matrix, r, c), get_b(matrix, c, column));
        }
  # if reports_faults
        if is_zero(get_a(matrix, r, r)) { report_fault(); }
        rest = over(rest, get_a(matrix, r, r));
  # endif
        put_b(matrix, r, column, rest);
    }
# endcall
