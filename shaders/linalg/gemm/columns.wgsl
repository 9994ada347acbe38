{# Reads the right operand. It defines `column_at(base, vector) -> Column`, and
   `right(column, quad)`, which gives four rows of four columns, with zeros past the end of K. #}
# include "linalg/gemm/columns_of_codes.wgsl" if encoding else "linalg/gemm/columns_of_matrix.wgsl"
