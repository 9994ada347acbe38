{# Makes each `p.height` by `p.width` matrix upper triangular in place, by a team. Column k of `v`,
   which starts as zeros, gets the vector of the reflection I - v v*, or stays zero for none. #}
# from "common/team.wgsl" import define_total, for_each_row with context
# from "linalg/numbers.wgsl" import define_numbers with context
{{ define_numbers() }}

fn plus(a: Number, b: Number) -> Number { return a + b; }
{{ define_total("team_sum", "Number", "plus") }}
{{ define_total("team_largest", "Real", "larger") }}

fn wait_for_team() { {{ "storageBarrier();" if team.size > 1 }} }

# call for_each_row()
    let matrix = row;
    let height = select(0u, p.height, is_real);
    for (var k = 0u; k < p.width; k++) {
        // A member keeps to the same rows throughout this round.
        let first = k + member;
        let head = get_a(matrix, k, k);
        var below = Real(0.0);
        for (var r = first; r < height; r += {{ team.size }}u) {
            below = larger(below, select(largest_part(get_a(matrix, r, k)), Real(0.0), r == k));
        }
        below = team_largest(below, thread);
        let end = select(height, 0u, rank_of(below) == 0u);
        // In units of the largest entry, no square overflows or vanishes.
        let unit = larger(below, largest_part(head));
        var squares = Real(0.0);
        for (var r = first; r < end; r += {{ team.size }}u) { squares += squared(get_a(matrix, r, k) / unit); }
        let norm = sqrt(real(team_sum(number(squares), thread)));
        let scaled = head / largest_part(head);
        let phase = select(scaled / sqrt(squared(scaled)), number(1.0), is_zero(head));
        let size = sqrt(norm * (norm + real(times(head / unit, conj(phase)))));
        wait_for_team();
        for (var r = first; r < end; r += {{ team.size }}u) {
            let shift = select(Number(0.0), phase * norm, r == k);
            put_v(matrix, r, k, (get_a(matrix, r, k) / unit + shift) / size);
            put_a(matrix, r, k, select(Number(0.0), -shift * unit, r == k));
        }
        for (var c = k + 1u; c < p.width; c++) {
            var share = Number(0.0);
            for (var r = first; r < end; r += {{ team.size }}u) {
                share += times(conj(get_v(matrix, r, k)), get_a(matrix, r, c));
            }
            share = team_sum(share, thread);
            for (var r = first; r < end; r += {{ team.size }}u) {
                put_a(matrix, r, c, get_a(matrix, r, c) - times(get_v(matrix, r, k), share));
            }
        }
        wait_for_team();
    }
# endcall
