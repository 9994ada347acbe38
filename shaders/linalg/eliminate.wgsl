{# Factors the columns from `p.first` to `p.end` of each square matrix in place, by a team.
   With `pivots` it is Gaussian elimination with partial pivoting, and else Cholesky's method. #}
# from "common/team.wgsl" import define_total, for_each_row with context
# from "linalg/numbers.wgsl" import define_numbers with context
{{ define_numbers() }}

// A pivot candidate is the rank of its magnitude, and its row.
fn better(a: vec2u, b: vec2u) -> vec2u { return select(a, b, b.x > a.x || (b.x == a.x && b.y < a.y)); }
{{ define_total("team_best", "vec2u", "better") if pivots }}

fn wait_for_team() { {{ "storageBarrier();" if team.size > 1 }} }

# call for_each_row()
    let matrix = row;
    let n = select(0u, p.n, is_real);
    let leads = is_real && member == 0u;
    for (var k = p.first; k < p.end; k++) {
  # if pivots
        var best = vec2u(0u, k);
        for (var r = k + member; r < n; r += {{ team.size }}u) {
            best = better(best, vec2u(rank_of(largest_part(get_a(matrix, r, k))), r));
        }
        best = team_best(best, thread);
        wait_for_team();
        for (var c = member; c < select(n, 0u, best.y == k); c += {{ team.size }}u) {
            let held = get_a(matrix, k, c);
            put_a(matrix, k, c, get_a(matrix, best.y, c));
            // With no order to tell of the swap, a change of sign keeps the determinant.
            put_a(matrix, best.y, c, {{ "held" if "order" in operands else "-held" }});
        }
    # if "order" in operands
        if leads {
            let held = load_order(matrix * n + k);
            store_order(matrix * n + k, load_order(matrix * n + best.y));
            store_order(matrix * n + best.y, held);
        }
    # endif
        wait_for_team();
        // A zero pivot has only zeros below it.
        let pivot = select(get_a(matrix, k, k), number(1.0), best.x == 0u);
  # else
        let diagonal = real(get_a(matrix, k, k));
        if leads && diagonal <= 0.0 { report_fault(); }
        let pivot = number(sqrt(diagonal));
  # endif
        for (var r = k + 1u + member; r < n; r += {{ team.size }}u) {
            put_a(matrix, r, k, over(get_a(matrix, r, k), pivot));
        }
        wait_for_team();
  # if not pivots
        if leads { put_a(matrix, k, k, pivot); }
  # endif
        // With the loops the other way round, FXC takes the barriers for divergent.
        for (var c = k + 1u; c < p.end; c++) {
            let top = {{ "get_a(matrix, k, c)" if pivots else "conj(get_a(matrix, c, k))" }};
            for (var r = k + 1u + member; r < n; r += {{ team.size }}u) {
                put_a(matrix, r, c, get_a(matrix, r, c) - times(get_a(matrix, r, k), top));
            }
        }
        wait_for_team();
    }
# endcall
